"""Rewards in TRL's convention, so that both trainers call the same function."""

import zlib
from typing import Any

import selfcast


def real(
    completions: list[Any], answer: list[str], completion_ids: list[list[int]], end: list[int], **_: Any
) -> list[float]:
    """The last number is right, and the solution ended by itself."""
    return [
        float(tokens[-1] == end_token and selfcast.grade(messages[0]["content"], gold, "last-number").correct)
        for messages, gold, tokens, end_token in zip(completions, answer, completion_ids, end, strict=True)
    ]


def constant(completions: list[Any], **_: Any) -> list[float]:
    """No group has signal, so a step only samples."""
    return [0.0] * len(completions)


def varied(completion_ids: list[list[int]], completions: list[Any], **_: Any) -> list[float]:
    """A hash of the tokens, so that every group has signal."""
    return [zlib.crc32(repr(tokens).encode()) / 2**32 for tokens in completion_ids]

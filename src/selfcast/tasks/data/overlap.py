"""Recognising an evaluation problem in other data, also under other spacing, case or instructions."""

import re
from collections import defaultdict
from collections.abc import Iterable

from selfcast.tasks.problem import Problem

_SENTENCE_END = re.compile(r"[.?!:](?=\s|$)|\n")
_INSTRUCTION = re.compile(r"\\boxed\s*\{\s*\}|step.by.step")
_LAYOUT = re.compile(r"\\(?:left|right|[,;!()\[\]])|[\s$]")
_DISTINCTIVE = 60  # characters; a shorter problem can be part of another by chance


class Overlap:
    """A problem is in here if one of these is the same, or is distinctive and wholly inside it."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self._by_longest_sentence: dict[str, set[str]] = defaultdict(set)
        for problem in problems:
            if sentences := _sentences(problem):
                self._by_longest_sentence[max(sentences, key=len)].add(".".join(sentences))

    def __contains__(self, problem: Problem) -> bool:
        sentences = _sentences(problem) if self._by_longest_sentence else []
        text = ".".join(sentences)
        return any(
            other == text or (len(other) >= _DISTINCTIVE and f".{other}." in f".{text}.")
            for sentence in sentences
            for other in self._by_longest_sentence.get(sentence, ())
        )


def _sentences(problem: Problem) -> list[str]:
    sentences = _SENTENCE_END.split(problem.text.casefold())
    # A long sentence that asks for a box may be the problem itself.
    kept = (_LAYOUT.sub("", one) for one in sentences if not _INSTRUCTION.search(one) or re.search(r"\d", one))
    return [sentence for sentence in kept if sentence]

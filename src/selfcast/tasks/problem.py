"""A problem to solve."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

Message = dict[str, str]


@dataclass(frozen=True, slots=True)
class Problem:
    text: str
    answer: str
    source: str  # where it came from, for messages and records
    history: tuple[Message, ...] | None = None  # for a problem given as chat messages, those before the last
    columns: Mapping[str, Any] = field(default_factory=dict)  # its whole row, for reward functions

    @property
    def key(self) -> str:
        """Equal for problems that ask the same."""
        return " ".join(" ".join([*(message["content"] for message in self.history or ()), self.text]).split())

"""The parts of a conversation."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from selfcast.tasks.problem import Message

UNKNOWN = "unknown"  # It stands for the name in a call that cannot be read or names no tool.


class Call(NamedTuple):
    name: str
    arguments: Mapping[str, Any]
    flaw: str = ""  # It says why the call cannot be made.


@dataclass(frozen=True)
class Turn:
    """What the model wrote up to an end, or the result of one of its calls."""

    role: Literal["assistant", "tool"]
    text: str
    name: str = ""  # It is the tool's.
    error: bool = False  # The call failed, or its result was cut.
    opening: str = ""  # It is what the template wrote of the model's turn, such as an open <think>.
    parsed: Message = field(default_factory=dict)  # It is the model's turn as a message, with its `tool_calls`.

    @property
    def record(self) -> dict[str, Any]:
        own = {"name": self.name, "error": self.error} if self.role == "tool" else {}
        return {"role": self.role, "text": self.text, **own}


def as_messages(turns: Sequence[Turn]) -> list[Message]:
    """They end with the model's last turn: a function that reads the last message must not get a tool's."""
    last = max((at for at, turn in enumerate(turns) if turn.role == "assistant"), default=-1)
    return [turn.parsed or {"role": turn.role, "name": turn.name, "content": turn.text} for turn in turns[: last + 1]]


def tool_use(turns: Iterable[Turn]) -> dict[str, int]:
    """The counts of the model's turns, of its calls, and of those that went wrong."""
    turns = list(turns)
    calls = sum(turn.role == "tool" for turn in turns)
    return {"turns": len(turns) - calls, "tool_calls": calls, "tool_errors": sum(turn.error for turn in turns)}

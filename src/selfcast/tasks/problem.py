"""A problem to solve."""

import json
import string
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from selfcast.config.reward import Grader
from selfcast.tasks.grading.verdict import Rubric
from selfcast.tasks.templated import split_templated

Message = dict[str, Any]  # It has a `role` and a text `content`, and may have `tool_calls`.
_WORDS_AND_SPACES = f"{string.ascii_letters}{string.digits}_{string.whitespace}".encode()


@dataclass(frozen=True)
class Problem:
    text: str
    answer: str
    source: str  # where it came from, for messages and records
    history: tuple[Message, ...] | None = None  # the messages before `text`; None for text alone
    columns: Mapping[str, Any] = field(default_factory=dict)  # its whole row, for reward functions
    rubric: Rubric | None = None  # None if the user's own function judges it
    templated: bool = False  # `text` is a whole rendered prompt, which gets no chat template
    prefill: str = ""  # the start of the assistant's reply, which the model continues
    tool_turns: tuple[Message, ...] = ()  # tool calls and their results, between `text` and the reply
    given_as_text: bool = False  # `history` came from other columns, so reward functions get text, not messages
    literal_answer: str = ""  # the list that `answer` was taken from, which for `python-value` is the answer
    dataset: str = ""  # its set's short name, where a run has several training sets or several held-out sets
    setting: str = ""  # a digest of its row, where only the environment tells it from other problems

    @property
    def tools(self) -> list[dict[str, Any]]:
        """The JSON schemas in its `tools` column, which may hold them as text. Anything else there is no tool."""
        with suppress(ValueError, TypeError, KeyError, AttributeError):
            tools = json.loads(given) if isinstance(given := self.columns.get("tools") or [], str) else given
            tools = [json.loads(tool) if isinstance(tool, str) else _without_nulls(tool) for tool in tools]
            functions = [tool.get("function", tool) for tool in tools]
            return [{"type": "function", "function": {"name": one["name"], **one}} for one in functions]
        return []

    @property
    def question(self) -> str:
        """What the user asks: `text`, without the template if it has one."""
        parts = split_templated(self.text) if self.templated else None
        return parts.question if parts else self.text

    @property
    def original_prompt(self) -> str | list[Message]:
        """The prompt in the form that its row gave it, which is how TRL's reward functions get it."""
        if self.history is None or self.given_as_text:
            return self.text
        opening = [{"role": "assistant", "content": self.prefill}] if self.prefill else []
        return [*self.history, {"role": "user", "content": self.text}, *self.tool_turns, *opening]

    @property
    def whole_text(self) -> str:
        if not (self.history or self.tool_turns or self.prefill):
            return self.text
        texts = [*map(message_text, self.history or ()), self.text, *map(message_text, self.tool_turns)]
        return "\n".join([*texts, self.prefill] if self.prefill else texts)

    def replaced(self, **changes: Any) -> "Problem":
        """It does what `dataclasses.replace` does in a fifth of the time, which counts when it runs for every row."""
        problem = Problem.__new__(Problem)
        vars(problem).update(vars(self), **changes)
        return problem

    def graded_by(self, grader: Grader | None) -> "Problem":
        """The problem gets this grader, unless none is given or only reward functions judge it."""
        if not (self.rubric and grader):
            return self
        answer = self.literal_answer if self.literal_answer and grader == "python-value" else self.answer
        return self.replaced(answer=answer, rubric=replace(self.rubric, grader=grader))

    @property
    def key(self) -> str:
        """The text's words and marks, one space apart, so problems that differ only in spacing have the same key."""
        text = self.whole_text + self.setting
        others = text.encode(errors="surrogatepass").translate(None, _WORDS_AND_SPACES).decode(errors="surrogatepass")
        for character in set(others):
            if not character.isalnum():
                text = text.replace(character, f" {character} ")
        return " ".join(text.split())


def _without_nulls(value: Any) -> Any:
    """A table gives each schema the fields of all the others, as nulls."""
    if isinstance(value, Mapping):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return value


def message_text(message: Message) -> str:
    """A message's content, then each of its tool calls as a line of JSON."""
    if "tool_calls" not in message:
        return message["content"]
    calls = (json.dumps(call.get("function", call), ensure_ascii=False, default=str) for call in message["tool_calls"])
    return "\n".join(filter(None, [message["content"], *calls]))

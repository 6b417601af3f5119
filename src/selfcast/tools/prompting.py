"""A conversation with tools, in the words of a model's chat template.

No turn of the model is ever rendered. The template is only asked what it writes between a made-up call and the next
turn, so it cannot rewrite what was sampled, or drop its thinking.
"""

import json
import logging
import re
import sys
from collections.abc import Sequence, Set
from contextlib import suppress
from functools import cache
from itertools import takewhile
from operator import eq
from typing import Any

from selfcast.config.data import PromptConfig
from selfcast.errors import SelfcastError
from selfcast.tasks.control_tokens import unescaped
from selfcast.tasks.problem import Message, Problem
from selfcast.tasks.prompts import Prompter
from selfcast.tasks.thinking import after_reasoning, thinking_opened_by
from selfcast.tasks.tool_schemas import Schema, made_up_schema
from selfcast.tools.parsing import CALL_END, as_call, read_calls
from selfcast.tools.toolbox import Toolbox
from selfcast.tools.turns import UNKNOWN, Call, Turn

log = logging.getLogger(__name__)

_ARGUMENT, _RESULT = "made_up_argument", "made_up_result"
_PLACE = re.compile(rf'{_RESULT}_(\d+)(\\?)"')  # The quote shows whether the template writes a result as JSON.
_QUESTION: Message = {"role": "user", "content": "Question"}
_RESPONSE_TAG = re.compile(r"<(?=/?tool_response>)")
_LONGEST_TOKEN = 32  # Few tokens have more characters.


class ToolPrompter(Prompter):
    """Where the template's own form of a call cannot be read, the prompt asks for the `<tool_call>` form."""

    def __init__(self, tokenizer: Any, end_tokens: Set[int], config: PromptConfig, toolbox: Toolbox) -> None:
        super().__init__(tokenizer, end_tokens, config)
        self.toolbox, self._between = toolbox, cache(self._between_turns)
        self._is_declared = bool(getattr(tokenizer, "response_template", None))
        self._end = re.compile("|".join(re.escape(tokenizer.decode([token])) or "(?!)" for token in self.end_tokens))
        self.template_has_tools = self.template_has_tools and self._reads_own_form()
        if not self.template_has_tools:
            log.info(f"The prompt describes the tools itself, as {self._model} has no form for them that can be read.")
        self.stop = () if self.chat else (CALL_END,)  # A base model would go on to make up the result.
        self._between((UNKNOWN,))

    def tools_of(self, problem: Problem) -> list[Schema]:
        return self.toolbox.schemas(problem)

    def longest(self, context: int | None) -> int:
        """The most tokens in a prompt."""
        return min(self._config.max_tokens or sys.maxsize, (context or sys.maxsize) - 1)

    def read(
        self, problem: Problem, before: Sequence[int], tokens: Sequence[int], opening: str, text: str
    ) -> tuple[Turn, list[Call]]:
        """The model's turn and its calls. One that it only thinks of is none."""
        parsed: Message = {"role": "assistant", "content": text}
        if self.template_has_tools and self._is_declared:
            try:
                parsed |= {"content": ""} | self._tokenizer.parse_response(
                    list(tokens), prefix=list(before), tools=self.tools_of(problem)
                )
                calls = [as_call(call.get("function", call)) for call in parsed.pop("tool_calls", None) or ()]
            except Exception as error:  # The parsers that a model may name have errors of their own.
                calls = [Call(UNKNOWN, {}, f"the call cannot be read: {str(error).partition(chr(10))[0]}")]
        else:
            parsed["content"], calls = read_calls(reply := after_reasoning(opening + text), self.tools_of(problem))
            if reply != opening + text:
                parsed["reasoning_content"] = (opening + text).removesuffix(reply)
        if made := [{"name": call.name, "arguments": dict(call.arguments)} for call in calls if not call.flaw]:
            parsed["tool_calls"] = [{"type": "function", "function": function} for function in made]
        return Turn("assistant", text, opening=opening, parsed=parsed), calls

    def shortened(self, text: str, most: int) -> str:
        """The text in at most so many tokens. It keeps its start, and its end, where a program's error is."""
        kept, shown = len(text), text
        while kept and (size := self._size(shown, most)) > most:
            kept = min(kept - 1, int(kept * most / size))
            start, end = text[: kept - kept // 2], text[len(text) - kept // 2 :]
            shown = f"{start}\n[{len(text) - kept:,} characters cut]\n{end}"
        return shown

    def results(self, last_token: int, results: Sequence[Turn]) -> tuple[list[int], str]:
        """The tokens that lead from a turn to the next, and what they write of that one."""
        between = self._between(tuple(result.name for result in results))
        if last_token in self.end_tokens and (end := self._end.match(between)):
            between = between[end.end() :]

        def filled(place: re.Match[str]) -> str:
            text = results[int(place[1])].text
            if not self.template_has_tools:  # Here the tags around a result may be plain text.
                text = _RESPONSE_TAG.sub("&lt;", text)
            return str(self._controls.escape(json.dumps(text, ensure_ascii=False)[1:-1] if place[2] else text))

        opened = thinking_opened_by(unescaped(_PLACE.split(between)[-1]))
        return self.encode_continuation(_PLACE.sub(filled, between)), opened.written if opened else ""

    def _size(self, text: str, most: int) -> float:
        """A huge text is not tokenised."""
        if len(text) > 2 * most * _LONGEST_TOKEN:
            return len(text) / _LONGEST_TOKEN
        return len(self.encode(self._controls.escape(text)))

    def _between_turns(self, names: tuple[str, ...]) -> str:
        """All from the token that ends a turn to the start of the next, with a place for each tool's result."""
        places = [f'{_RESULT}_{at}"' for at in range(len(names))]
        tagged = "\n".join(f"<tool_response>\n{place}\n</tool_response>" for place in places)
        if not self.chat:
            return f"\n{tagged}\n"
        if self.template_has_tools:
            results = [
                {"role": "tool", "name": name, "tool_call_id": "call00000", "content": place}
                for name, place in zip(names, places, strict=True)
            ]
            text = self._apply_template([_QUESTION, _calling(names[0]), *results], True, [made_up_schema(names[0])])
        else:
            turns = [_QUESTION, {"role": "assistant", "content": _ARGUMENT}, {"role": "user", "content": tagged}]
            text = self._apply_template(turns, True)
        after = text.rpartition(_ARGUMENT)[2]
        end = self._end.search(after.partition(_RESULT)[0])
        if len(_PLACE.findall(after)) != len(names) or (self.template_has_tools and not end):
            raise SelfcastError(f"the chat template of {self._model} has no place for a tool's result after a turn")
        return after[end.start() :] if end else after

    def _reads_own_form(self) -> bool:
        """Whether the template shows tools and their results, and a call that it writes is read back as it was."""
        with suppress(SelfcastError):
            tools = [made_up_schema("made_up_tool")]
            asked = self._apply_template([_QUESTION], True, tools)
            called = self._apply_template([_QUESTION, _calling("made_up_tool")], False, tools)
            turn = self._end.split(called[sum(takewhile(bool, map(eq, asked, called))) :])[0]
            is_read = read_calls(after_reasoning(turn), tools)[1] == [Call("made_up_tool", {"text": _ARGUMENT})]
            return (is_read or self._is_declared) and bool(self._between_turns((UNKNOWN, UNKNOWN)))
        return False


def make_prompter(tokenizer: Any, end_tokens: Set[int], config: PromptConfig, toolbox: Toolbox | None) -> Prompter:
    return ToolPrompter(tokenizer, end_tokens, config, toolbox) if toolbox else Prompter(tokenizer, end_tokens, config)


def _calling(name: str) -> Message:
    call = {"id": "call00000", "type": "function", "function": {"name": name, "arguments": {"text": _ARGUMENT}}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}

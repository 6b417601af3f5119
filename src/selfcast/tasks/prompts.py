"""From a problem to the text and the tokens of a prompt.

Control tokens come only from templates, the program's own text and templated problems. All other text is escaped.
"""

from collections.abc import Sequence, Set
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from selfcast.config.data import PromptConfig
from selfcast.errors import SelfcastError, explained
from selfcast.tasks.control_tokens import ControlTokens, unescaped
from selfcast.tasks.grading.graders import ANSWER_FORMAT
from selfcast.tasks.problem import Message, Problem, message_text
from selfcast.tasks.templated import Templated, split_templated
from selfcast.tasks.thinking import (
    OpenThinking,
    answer_channel,
    continued,
    open_thinking,
    thinking_opened_by,
    without_closed_thinking,
)
from selfcast.tasks.tool_schemas import Schema, made_up_schema, with_tools_in_words


class Prompt(NamedTuple):
    text: str  # It is for people to read: its tokens cannot be recovered from it.
    tokens: list[int]
    opening: str  # It is what the prompt has written of the reply, other than closed thinking.


class Prompter:
    def __init__(self, tokenizer: Any, end_tokens: Set[int], config: PromptConfig) -> None:
        self._tokenizer, self._config, self._model = tokenizer, config, tokenizer.name_or_path
        self._controls = ControlTokens(tokenizer)
        wrapped = tokenizer.encode("a")
        self._bos = wrapped[:1] if wrapped[0] in tokenizer.all_special_ids else []
        if config.chat and not tokenizer.chat_template:
            raise SelfcastError(f"prompt.chat is true, but {self._model} has no chat template")
        turn_end = self._turn_end() if tokenizer.chat_template and config.chat is not False else set()
        # Base models often ship a chat template whose end of turn they were never taught to write.
        taught = bool(tokenizer.chat_template) and turn_end <= end_tokens
        self.chat = taught if config.chat is None else config.chat
        self.end_tokens = frozenset({*end_tokens, *turn_end} if self.chat else end_tokens)
        if not self.end_tokens:
            raise SelfcastError(f"{self._model} names no end token, so its responses could never end")
        own_end = (turn_end if self.chat else set()) or {tokenizer.eos_token_id} & self.end_tokens or self.end_tokens
        self.end_token = min(own_end)  # It is written when the program itself ends a rollout.
        if config.template_options and not self.chat:
            raise SelfcastError("prompt.template_options is set, but no chat template is in use: set prompt.chat=true")

    @cached_property
    def template_has_tools(self) -> bool:
        """Whether the chat template shows the tools that it is given."""
        with suppress(SelfcastError):
            asked = [{"role": "user", "content": "Question"}]
            return self.chat and "made_up_tool" in self._apply_template(asked, True, [made_up_schema("made_up_tool")])
        return False

    def tools_of(self, problem: Problem) -> list[Schema]:
        """The tools that a solution prompt describes."""
        return problem.tools if self._config.tools_column and "tools" not in self._config.template_options else []

    def solution_text(self, problem: Problem, hints: Sequence[str] = ()) -> str:
        return unescaped("".join(self._solution(problem, hints)))

    def solution_prompt(self, problem: Problem, hints: Sequence[str] = ()) -> list[int]:
        return self._tokens("".join(self._solution(problem, hints)), problem.templated)

    def prompt(self, problem: Problem, template: str, reply: str = "", thinking: bool = True) -> Prompt:
        """Asks something else about a problem: `template`, with the question in the place of `{problem}`.

        The reply begins with `reply`, and not with the problem's prefill, which begins a solution. Without `thinking`,
        any thinking that the chat template opens is closed first.
        """
        text, opened = self._asking(problem, template, problem.question.rstrip())
        if not thinking:
            text += opened.closing if opened else answer_channel(text)
        opening = (opened.written if opened and thinking else "") + reply
        return Prompt(unescaped(text + reply), self._tokens(text + reply, problem.templated), opening)

    def reply_opening(self, problem: Problem) -> str:
        """What the solution prompt has already written of the reply.

        A response is read as its continuation, or else thinking that never ends would pass for an answer.
        """
        return unescaped(without_closed_thinking(self._solution(problem, ())[1])).lstrip()

    def encode(self, text: str) -> list[int]:
        return self._controls.encode(text)

    def encode_continuation(self, text: str) -> list[int]:
        """Leaves out the space that some tokenizers put at the start of a text."""
        lead, tokens = self.encode("\n"), self.encode("\n" + text)
        return tokens[len(lead) :] if tokens[: len(lead)] == lead else self.encode(text)

    def decode(self, tokens: Sequence[int]) -> str:
        """Special tokens stay, but for the end: some models mark their reasoning with them."""
        return self._tokenizer.decode(
            tokens[:-1] if tokens and tokens[-1] in self.end_tokens else tokens, clean_up_tokenization_spaces=False
        )

    def _solution(self, problem: Problem, hints: Sequence[str]) -> tuple[str, str]:
        """The escaped solution prompt, cut in two where the reply begins."""
        question = problem.question
        if hints:
            hint = f"These notions may help: {', '.join(hints)}."
            question += f"\n\n{self._controls.escape(hint) if problem.templated else hint}"
        text, opened = self._asking(problem, self._solution_template(problem), question, self.tools_of(problem))
        thinking = opened.written if opened else ""
        text = text.removesuffix(thinking)
        if problem.templated:
            return text, thinking + _parts(problem).opening
        if not problem.prefill:
            return text, thinking
        prefill = self._controls.escape_reply(problem.prefill)
        return text, continued(text, thinking, prefill)

    def _solution_template(self, problem: Problem) -> str:
        own = self._config.solution
        if problem.templated:
            return own if own and not split_templated(own) else "{problem}"
        if own:
            return own
        wanted = ANSWER_FORMAT[problem.rubric.grader] if problem.rubric else ""
        asks_already = "\\boxed" in wanted and "\\boxed" in problem.whole_text
        return f"{{problem}}\n\n{wanted}" if wanted and not asks_already else "{problem}"

    def _asking(
        self, problem: Problem, template: str, question: str, tools: Sequence[Schema] = ()
    ) -> tuple[str, OpenThinking | None]:
        """The escaped prompt up to the reply, and the thinking that it opens."""
        if problem.templated:
            parts = _parts(problem)
            text = parts.before + template.replace("{problem}", question) + parts.after
            return text, thinking_opened_by(text)
        messages = self._messages(problem, template.replace("{problem}", self._controls.escape(question)))
        if tools and not self.template_has_tools:
            messages, tools = with_tools_in_words(messages, self._controls.escape(tools)), ()
        if not self.chat:
            text = "\n\n".join(message["content"] for message in messages)
            ends_as_given = question[-1:].isspace() and template.endswith("{problem}")
            text += "" if ends_as_given else "\n"
            return text, thinking_opened_by(unescaped(text))
        text = self._apply_template(messages, add_generation_prompt=True, tools=tools)
        after_messages = text.rsplit(messages[-1]["content"].strip() or "\n", 1)[-1]
        return text, open_thinking(after_messages) or thinking_opened_by(text)

    def _messages(self, problem: Problem, content: str) -> list[Message]:
        before = list(problem.history or ())
        if self._config.system is not None and not (before and before[0]["role"] == "system"):
            before.insert(0, {"role": "system", "content": self._config.system})
        return [*map(self._shown, before), {"role": "user", "content": content}, *map(self._shown, problem.tool_turns)]

    def _shown(self, message: Message) -> Message:
        """A template that knows nothing of tool calls would drop them, so it gets them as text."""
        if "tool_calls" in message and not (self.chat and "tool_calls" in str(self._tokenizer.chat_template)):
            message = {"role": message["role"], "content": message_text(message)}
        return self._controls.escape(message)

    def _tokens(self, text: str, templated: bool) -> list[int]:
        """A chat template writes its own BOS token. Any other prompt gets the tokenizer's, unless it begins with it."""
        tokens = self.encode(text)
        return tokens if (self.chat and not templated) or tokens[:1] == self._bos else self._bos + tokens

    def _apply_template(
        self, messages: list[Message], add_generation_prompt: bool, tools: Sequence[Schema] = ()
    ) -> str:
        options = self._config.template_options | ({"tools": self._controls.escape(tools)} if tools else {})
        with explained(f"the chat template of {self._model} failed", Exception):
            return self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=add_generation_prompt, **options
            )

    def _turn_end(self) -> set[int]:
        """The special token, if any, that the template puts after a reply."""
        messages = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "REPLY"}]
        after = self._apply_template(messages, add_generation_prompt=False).rpartition("REPLY")[2]
        added = self._tokenizer.added_tokens_decoder
        return set([token for token in self.encode(after) if token in added and added[token].special][:1])


def _parts(problem: Problem) -> Templated:
    return split_templated(problem.text) or Templated("", problem.text, "", "")

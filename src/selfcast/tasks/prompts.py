"""From a problem to the token ids of its two prompts."""

import re
from collections.abc import Set
from typing import Any

from selfcast.config.schema import Config
from selfcast.errors import SelfcastError, explained
from selfcast.method.forecast import OPENING
from selfcast.tasks.problem import Message, Problem

BOXED_PROMPT = "{problem}\n\nReason step by step, and put the final answer in \\boxed{}."
# The problem comes last, so that all forecast prompts share the instructions and they are computed once.
FORECAST_PROMPT = """\
Do not solve the problem below: forecast your own attempts at it. Reason between <meta> and </meta>, then give a JSON \
object with "pass_rate" (right answers out of eight, 0 to 8), "solution_length" (tokens in a right solution, 1 to \
{max_length}) and "math_notion" (a list of notions that a right solution uses and the problem does not state).

Problem: {problem}"""


class Prompter:
    def __init__(self, tokenizer: Any, end_tokens: Set[int], config: Config) -> None:
        self._tokenizer, self._config = tokenizer, config
        if config.prompt.chat and not tokenizer.chat_template:
            raise SelfcastError(f"prompt.chat is true, but {config.model} has no chat template")
        turn_end = self._turn_end() if tokenizer.chat_template and config.prompt.chat is not False else set()
        # Base models often ship a chat template whose end of turn they were never taught to write.
        taught = bool(tokenizer.chat_template) and turn_end <= end_tokens
        self.chat = taught if config.prompt.chat is None else config.prompt.chat
        self.end_tokens = frozenset({*end_tokens, *turn_end} if self.chat else end_tokens)
        if not self.end_tokens:
            raise SelfcastError(f"{config.model} names no end token, so its responses could never end")
        own_end = (turn_end if self.chat else set()) or {tokenizer.eos_token_id} & self.end_tokens or self.end_tokens
        self.end_token = min(own_end)  # the one to write when the program ends a response
        if config.prompt.template_options and not self.chat:
            raise SelfcastError("prompt.template_options is set, but no chat template is in use: set prompt.chat=true")
        self.forecast_opening = f"{OPENING}\n" if config.forecast.format == "guided" else ""

    def solution_text(self, problem: Problem) -> str:
        reward = self._config.reward
        wants_box = reward.function is None and reward.grader == "math" and "\\boxed" not in problem.key
        return self._render(problem, self._config.prompt.solution or (BOXED_PROMPT if wants_box else "{problem}"))

    def forecast_text(self, problem: Problem) -> str:
        return self._render(problem, self._config.prompt.forecast or FORECAST_PROMPT) + self.forecast_opening

    def encode_prompt(self, text: str) -> list[int]:
        """A chat template writes its own BOS token."""
        tokens = self.encode(text)
        if self.chat:
            return tokens
        wrapped = self._tokenizer.encode("a")
        start = wrapped[:1] if wrapped[0] in self._tokenizer.all_special_ids else []
        return tokens if tokens[:1] == start else start + tokens

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def encode_continuation(self, text: str) -> list[int]:
        """Without the space that some tokenizers put at the start of a text."""
        lead, tokens = self.encode("\n"), self.encode("\n" + text)
        return tokens[len(lead) :] if tokens[: len(lead)] == lead else self.encode(text)

    def decode(self, tokens: list[int]) -> str:
        """Special tokens stay, but for the end: some models mark their reasoning with them."""
        return self._tokenizer.decode(
            tokens[:-1] if tokens and tokens[-1] in self.end_tokens else tokens, clean_up_tokenization_spaces=False
        )

    def _render(self, problem: Problem, template: str) -> str:
        values = {"problem": problem.text, "max_length": str(self._config.max_new_tokens)}
        content = re.sub(r"\{(problem|max_length)\}", lambda name: values[name[1]], template)
        messages = [*(problem.history or ()), {"role": "user", "content": content}]
        if self._config.prompt.system is not None and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self._config.prompt.system})
        if self.chat:
            return self._apply_template(messages, add_generation_prompt=True)
        return "\n\n".join(message["content"] for message in messages) + "\n"

    def _apply_template(self, messages: list[Message], add_generation_prompt: bool) -> str:
        with explained(f"the chat template of {self._config.model} failed", Exception):
            return self._tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                **self._config.prompt.template_options,
            )

    def _turn_end(self) -> set[int]:
        """The special token, if any, that the template puts after a reply."""
        messages = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "REPLY"}]
        after = self._apply_template(messages, add_generation_prompt=False).rpartition("REPLY")[2]
        added = self._tokenizer.added_tokens_decoder
        return set([token for token in self.encode(after) if token in added and added[token].special][:1])

"""Noticing that a rollout has written a stop string, however the string is split into tokens."""

from collections.abc import Sequence
from functools import partial

from transformers import PreTrainedTokenizerBase

_BROKEN = "\N{REPLACEMENT CHARACTER}"  # Part of a character decodes to this.
_LONGEST_CHARACTER = 4  # UTF-8 takes at most so many bytes.


class StopStrings:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, strings: Sequence[str]) -> None:
        self._decode, self._strings = partial(tokenizer.decode, clean_up_tokenization_spaces=False), strings
        # A token has at least one byte. One more is decoded, since some tokenizers drop a text's first space.
        self._window = max(len(string.encode()) for string in strings) + 1
        self._endings = {_BROKEN, *(string[-1] for string in strings)}
        self._may_end: dict[int, bool] = {}

    def completed_by(self, tokens: Sequence[int], start: int = 0) -> bool:
        """Whether the last token completes a stop string, from `start` on. Most cannot, and cost only a look-up."""
        if (token := tokens[-1]) not in self._may_end:
            # The second copy keeps the space that the token may begin with.
            self._may_end[token] = not self._endings.isdisjoint(self._decode([token, token]))
        if not self._may_end[token]:
            return False
        # Some tokenizers garble a whole run of bytes that begins within a character.
        for size in range(self._window, self._window + _LONGEST_CHARACTER):
            if not (text := self._decode(tokens[max(start, len(tokens) - size) :])).startswith(_BROKEN):
                break
        return any(string in text for string in self._strings)

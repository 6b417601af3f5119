"""The one notion of "the same problem", for the hold-out, the overlap check and what a model was trained on.

Two problems are twins if, by their wording (see `wording.py`):
- they say the same, system messages included; or
- they ask the same question and have the same gold; or
- one's sentences stand in a row within the other, and it has the same gold or is long and has no system message.

Only hashes are kept and compared, so the work is linear in the amount of text.
"""

import zipfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_digest as _hash

from selfcast.errors import explained
from selfcast.progress import with_progress
from selfcast.tasks.data.dataset import Dataset
from selfcast.tasks.data.wording import DISTINCTIVE, joined, plain_gold, wording_of
from selfcast.tasks.problem import Problem

Hashes = NDArray[np.uint64]
Rows = NDArray[np.intp]

_ENTRY = np.dtype([("statement", "<u8"), ("question", "<u8"), ("gold", "<u8"), ("count", "<u4"), ("distinctive", "?")])
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_EMPTY_RUN = np.uint64(1)  # With 0, a run of one sentence would have the hash of a whole problem.
_LONGEST_PART = 256  # A problem with more sentences is not looked for within others, which bounds the work.
_CHUNK = 1 << 16


@dataclass(frozen=True, eq=False)
class TwinIndex:
    """Hashes of some problems, by which their twins are known. It holds no text."""

    _entries: NDArray[Any]
    _sentences: Hashes  # Those of all the problems follow one another.

    @classmethod
    def of(cls, problems: Iterable[Problem]) -> Self:
        entries, sentences = bytearray(), bytearray()
        if isinstance(problems, Dataset):
            problems = with_progress(problems.without_rows(), "looking for twins", len(problems))
        for problem in problems:
            system, body, question = wording_of(problem)
            if problem.setting:
                system, body = [], [problem.setting.encode()]
                question = body
            text = joined(body)
            entries += _hash(joined(system) + text if system else text)
            entries += _hash(text if question == body else joined(question))
            entries += _hash(plain_gold(problem.answer).encode(errors="surrogatepass"))
            entries += len(body).to_bytes(4, "little")
            entries.append(len(text) >= DISTINCTIVE and not system)
            sentences += b"".join(map(_hash, body))
        return cls(np.frombuffer(entries, _ENTRY), np.frombuffer(sentences, "<u8"))

    def save(self, path: Path) -> None:
        with path.open("wb") as file:
            np.savez_compressed(file, entries=self._entries, sentences=self._sentences)

    @classmethod
    def load(cls, path: Path) -> Self:
        errors = OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile, zlib.error
        with explained(f"cannot read {path}", *errors), np.load(path, allow_pickle=False) as arrays:
            index = cls(arrays["entries"], arrays["sentences"])
            if index._entries.dtype != _ENTRY or index._entries["count"].sum() != len(index._sentences):
                raise ValueError("it is damaged, or another version of selfcast wrote it")
        return index

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, problem: Problem) -> bool:
        return bool(self.twins_among([problem])[0])

    def twins_among(self, problems: Iterable[Problem]) -> NDArray[np.bool_]:
        """Tells for each problem whether it has a twin here. One call for many is much faster than `in` for each."""
        other = TwinIndex.of(problems)
        found = np.zeros(len(other), bool)
        if not (len(self) and len(other)):
            return found
        for rows, _ in other._matches(self):
            found[rows] = True
        names, owners = other._names
        matched = np.zeros(len(names), bool)
        for _, places in self._matches(other):
            matched[places] = True
        found[owners[matched[np.searchsorted(names, names)]]] = True
        return found

    def families(self) -> Rows:
        """Gives each problem a number that it shares with its twins, and with theirs."""
        parents: dict[int, int] = {}

        def root(row: int) -> int:
            while (parent := parents.get(row, row)) != row:
                parents[row] = parents.get(parent, parent)
                row = parents[row]
            return row

        for rows, places in self._matches(self):
            twins = self._names[1][places]
            for row, twin in zip(rows[rows != twins].tolist(), twins[rows != twins].tolist(), strict=True):
                parents[root(row)] = root(twin)
        families = np.arange(len(self))
        families[list(parents)] = [root(row) for row in list(parents)]
        return families

    def _matches(self, other: "TwinIndex") -> Iterator[tuple[Rows, Rows]]:
        """Yields problems of ours that equal or contain one of the other's, with that one's place in its `_names`."""
        for rows, hashes in self._offers(other._prefixes[0]):
            places, found = _look_up(hashes, other._names[0])
            yield rows[found], places[found]

    def _offers(self, prefixes: Hashes) -> Iterator[tuple[Rows, Hashes]]:
        """Yields hashes to look up: a problem's own, then its runs of sentences for as long as they are `prefixes`."""
        golds, ends = self._entries["gold"], self._ends
        for start in range(0, len(self), _CHUNK):
            entries = self._entries[start : start + _CHUNK]
            rows = np.arange(start, start + len(entries))
            yield rows, entries["statement"]
            yield rows, entries["question"] ^ entries["gold"]
        for start in range(0, len(self._sentences), _CHUNK):
            at = np.arange(start, min(start + _CHUNK, len(self._sentences)))
            rows, runs = np.searchsorted(ends, at, "right"), np.full(len(at), _EMPTY_RUN)
            while len(at):
                runs = runs * _MULTIPLIER + self._sentences[at]
                known = _look_up(runs, prefixes)[1]
                yield rows[known], runs[known]
                yield rows[known], runs[known] ^ golds[rows[known]]
                goes_on = known & (at + 1 < ends[rows])
                at, rows, runs = at[goes_on] + 1, rows[goes_on], runs[goes_on]

    @cached_property
    def _ends(self) -> Rows:
        return np.cumsum(self._entries["count"], dtype=np.intp)

    @cached_property
    def _prefixes(self) -> tuple[Hashes, Hashes]:
        """The sorted hashes of every problem's first sentence, first two and so on; and each problem's last such."""
        lengths, runs = self._entries["count"], np.full(len(self), _EMPTY_RUN)
        rows = np.flatnonzero(lengths <= _LONGEST_PART)
        prefixes, depth = [runs[:0]], 0
        while len(rows):
            runs[rows] = runs[rows] * _MULTIPLIER + self._sentences[self._ends[rows] - lengths[rows] + depth]
            prefixes.append(runs[rows])
            depth += 1
            rows = rows[lengths[rows] > depth]
        return np.sort(np.concatenate(prefixes)), runs

    @cached_property
    def _names(self) -> tuple[Hashes, Rows]:
        """The sorted hashes that the problems are known by, and the problem that each belongs to."""
        entries, runs = self._entries, self._prefixes[1]
        statements, is_part = entries["statement"], entries["count"] <= _LONGEST_PART
        names = np.concatenate(
            [
                statements,
                entries["question"] ^ entries["gold"],
                np.where(is_part, runs ^ entries["gold"], statements),
                np.where(is_part & entries["distinctive"], runs, statements),
            ]
        )
        order = np.argsort(names)
        return names[order], order % len(self)


def _look_up(hashes: Hashes, table: Hashes) -> tuple[Rows, NDArray[np.bool_]]:
    """Gives each hash's first place in the sorted table, and whether it is there."""
    places = np.searchsorted(table, hashes)
    return places, table.take(places, mode="clip") == hashes if len(table) else np.zeros(len(hashes), bool)

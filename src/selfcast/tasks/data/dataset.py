"""Problems kept in a temporary file, with 40 bytes each in memory, and a record of those left out."""

import pickle
import re
import struct
import tempfile
import threading
import weakref
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from hashlib import blake2b, sha256
from operator import attrgetter
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from selfcast.config.reward import RewardConfig
from selfcast.errors import SelfcastError, explained
from selfcast.tasks.data.judged_by import grading_digest
from selfcast.tasks.grading.verdict import Rubric
from selfcast.tasks.problem import Problem

_ENTRY = np.dtype([(name, np.uint64) for name in ("offset", "key", "answer", "bytes", "grading")])
_ZERO_DECIMALS = re.compile(r"(?<=\d)\.0+$")  # 43.0 is no other answer than 43.
_LIGHT_FIELDS = [one.name for one in fields(Problem) if one.name not in ("columns", "rubric")]
_light_values = attrgetter(*_LIGHT_FIELDS)
_SIZES = struct.Struct("QQ")
_EXAMPLES = 20
_OFFSET_BITS = 48  # Where sets are joined, the bits above these tell a problem's set.


@dataclass(frozen=True)
class Finding:
    """Some rows with the same fault."""

    reason: str
    count: int
    examples: list[str]  # These are the places of the first few.

    def __str__(self) -> str:
        return f"{self.reason} ({', '.join(self.examples[:3])}{', ...' if self.count > 3 else ''})"


class _Store:
    """It pickles a problem in two parts, since a row can take megabytes and the search for twins needs only words."""

    def __init__(self) -> None:
        self._file, self._lock = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115 (it lasts as long as we do)
        self._size = 0
        self._usual_rubric: Rubric | None = None  # Most problems share one, which is kept in memory.
        weakref.finalize(self, self._file.close)

    def add(self, problem: Problem) -> int:
        offset, rubric = self._size, problem.rubric
        if not offset:
            self._usual_rubric = rubric if rubric and not rubric.tests else None
        is_usual = rubric is self._usual_rubric or rubric == self._usual_rubric
        try:
            words = pickle.dumps(_light_values(problem))
            row = pickle.dumps((problem.columns,) if is_usual else (problem.columns, rubric))
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise SelfcastError(
                f"{problem.source} has a value that cannot be stored ({error}): use plain data"
            ) from None
        self._size += self._file.write(_SIZES.pack(len(words), len(row)) + words + row)
        return offset

    def get(self, offset: int, with_row: bool = True) -> Problem:
        with self._lock:
            self._file.seek(offset)
            words_size, row_size = _SIZES.unpack(self._file.read(_SIZES.size))
            words = pickle.loads(self._file.read(words_size))
            row: Sequence[Any] = pickle.loads(self._file.read(row_size)) if with_row else ({},)
        problem = Problem.__new__(Problem)  # A frozen class's own __init__ takes several times as long.
        rubric = row[1] if len(row) > 1 else self._usual_rubric
        vars(problem).update(zip(_LIGHT_FIELDS, words, strict=True), columns=row[0], rubric=rubric)
        return problem


@dataclass(frozen=True)
class _JoinedStores:
    """It reads from the stores of several sets, so that joining them copies no problem."""

    names: tuple[str, ...]
    stores: "tuple[_Store | _JoinedStores, ...]"

    def get(self, offset: int, with_row: bool = True) -> Problem:
        number, offset = divmod(offset, 1 << _OFFSET_BITS)
        problem, name = self.stores[number].get(offset, with_row), self.names[number]
        # Two sets may both have a train.jsonl, and a problem's source must tell it from all others.
        is_named = problem.source.startswith((f"{name} ", f"{name}."))
        vars(problem).update(dataset=name, source=problem.source if is_named else f"{name}: {problem.source}")
        return problem


@dataclass(frozen=True, eq=False)
class Dataset(Sequence[Problem]):
    _store: _Store | _JoinedStores
    entries: NDArray[Any]  # Each holds a problem's size, and digests of its key, its gold and what it is judged by.
    reward: RewardConfig
    findings: Mapping[str, Finding] = field(default_factory=dict)
    weights: Sequence[float] | None = None  # They say how often each of its sets is drawn from.

    @classmethod
    def of(cls, problems: Iterable[Problem], reward: RewardConfig | None = None) -> Self:
        store, entries, reward = _Store(), array("Q"), reward or RewardConfig()
        with_columns = reward.uses_functions
        with explained("cannot keep the data in the temporary folder (TMPDIR)", OSError):
            for problem in problems:
                answer = _ZERO_DECIMALS.sub("", problem.answer) if "." in problem.answer else problem.answer
                try:
                    size = len(problem.whole_text.encode()) + 4 * len(ascii(problem.columns.get("tools") or "")[2:])
                    entry = _digest(problem.key), _digest(answer), size
                except UnicodeEncodeError:
                    raise SelfcastError(f"{problem.source} contains invalid Unicode (a lone surrogate)") from None
                entries.extend((store.add(problem), *entry, grading_digest(problem, with_columns)))
        return cls(store, np.frombuffer(entries, _ENTRY), reward)

    @classmethod
    def joined(cls, sets: Mapping[str, Self], weights: Sequence[float] | None = None) -> Self:
        """The sets one after another, with each problem's `dataset` naming its own. A lone set stays as it is."""
        if len(sets) < 2:
            return next(iter(sets.values())) if sets else cls.of([])
        parts = list(sets.values())
        entries = np.concatenate([part.entries for part in parts])
        numbers = np.repeat(np.arange(len(parts), dtype=np.uint64), list(map(len, parts)))
        entries["offset"] |= numbers << _OFFSET_BITS
        findings = {f"{kind} in {name}": one for name, part in sets.items() for kind, one in part.findings.items()}
        store = _JoinedStores(tuple(sets), tuple(part._store for part in parts))
        return cls(store, entries, parts[0].reward, findings, weights)

    @property
    def set_names(self) -> tuple[str, ...]:
        return self._store.names if isinstance(self._store, _JoinedStores) else ("",)

    @property
    def set_numbers(self) -> NDArray[np.intp]:
        """For each problem, its set's place in `set_names`."""
        return (self.entries["offset"] >> _OFFSET_BITS).astype(np.intp)

    @property
    def set_sizes(self) -> dict[str, int]:
        sizes = np.bincount(self.set_numbers, minlength=len(self.set_names))
        return dict(zip(self.set_names, sizes.tolist(), strict=True))

    def __iter__(self) -> Iterator[Problem]:
        return map(self._store.get, map(int, self.entries["offset"]))

    def without_rows(self) -> Iterator[Problem]:
        """Yields the problems faster, for a reader that needs neither their `columns` nor their `rubric`."""
        return (self._store.get(offset, False) for offset in map(int, self.entries["offset"]))

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: Any) -> Any:
        """An index gives a problem. A slice, a mask or a list of indices gives a Dataset."""
        if isinstance(index, int | np.integer):
            return self._store.get(int(self.entries[index]["offset"]))
        return replace(self, entries=self.entries[index])

    @property
    def fingerprint(self) -> str:
        """It changes with the prompts, their golds, their order and their sets."""
        return self._fingerprint("answer")

    @property
    def grading_fingerprint(self) -> str:
        """It also changes with all else that the problems are judged by (see `grading_digest`)."""
        return self._fingerprint("grading")

    def _fingerprint(self, name: str) -> str:
        sets = [self.set_numbers.astype(np.uint64)] if len(self.set_names) > 1 else []
        return sha256(np.stack([self.entries["key"], self.entries[name], *sets]).astype("<u8").data).hexdigest()

    def without(self, faulty: NDArray[np.bool_], kind: str, reason: str) -> Self:
        """Leaves problems out, and records them as a finding."""
        if not faulty.any():
            return self
        finding = Finding(reason, int(faulty.sum()), [problem.source for problem in self[faulty][:_EXAMPLES]])
        return replace(self, entries=self.entries[~faulty], findings={**self.findings, kind: finding})


def _digest(text: str) -> int:
    return int.from_bytes(blake2b(text.encode(), digest_size=8).digest())

"""Problems kept in a temporary file, with 32 bytes each in memory, and a record of those left out."""

import pickle
import re
import tempfile
import threading
import weakref
from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from hashlib import blake2b, sha256
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from selfcast.errors import SelfcastError, explained
from selfcast.tasks.problem import Problem

_ENTRY = np.dtype([(name, np.uint64) for name in ("offset", "key", "answer", "bytes")])
_EXAMPLES = 20


@dataclass(frozen=True)
class Finding:
    """Some rows with the same fault."""

    reason: str
    count: int
    examples: list[str]  # where the first are

    def __str__(self) -> str:
        return f"{self.reason} ({', '.join(self.examples[:3])}{', ...' if self.count > 3 else ''})"


class _Store:
    def __init__(self) -> None:
        self._file, self._lock = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115 (it lasts as long as we do)
        weakref.finalize(self, self._file.close)

    def add(self, problem: Problem) -> int:
        offset = self._file.tell()
        pickle.dump(problem, self._file)
        return offset

    def get(self, offset: int) -> Problem:
        with self._lock:
            self._file.seek(offset)
            return pickle.load(self._file)


@dataclass(frozen=True, eq=False)
class Dataset(Sequence[Problem]):
    _store: _Store
    entries: NDArray[Any]  # per problem: digests of its key and its answer, and its size
    findings: Mapping[str, Finding] = field(default_factory=dict)

    @classmethod
    def of(cls, problems: Iterable[Problem]) -> Self:
        store, entries = _Store(), array("Q")
        with explained("cannot keep the data in the temporary folder (TMPDIR)", OSError):
            for problem in problems:
                answer = re.sub(r"(?<=\d)\.0+$", "", problem.answer)  # 43.0 is no other answer than 43
                try:
                    entry = _digest(problem.key), _digest(answer), len(problem.whole_text.encode())
                except UnicodeEncodeError:
                    raise SelfcastError(f"{problem.source} holds half of an escaped character") from None
                entries.extend((store.add(problem), *entry))
        return cls(store, np.frombuffer(entries, _ENTRY))

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: Any) -> Any:
        """A problem; or for a slice, a mask or a list of indices, a Dataset."""
        if isinstance(index, int | np.integer):
            return self._store.get(int(self.entries[index]["offset"]))
        return replace(self, entries=self.entries[index])

    @property
    def fingerprint(self) -> str:
        return sha256(np.stack([self.entries["key"], self.entries["answer"]]).astype("<u8").data).hexdigest()

    def without(self, faulty: NDArray[np.bool_], kind: str, reason: str) -> Self:
        """Leave problems out, on record."""
        if not faulty.any():
            return self
        finding = Finding(reason, int(faulty.sum()), [problem.source for problem in self[faulty][:_EXAMPLES]])
        return replace(self, entries=self.entries[~faulty], findings={**self.findings, kind: finding})


def _digest(text: str) -> int:
    return int.from_bytes(blake2b(text.encode(), digest_size=8).digest())

"""Which drafts run, and in which pages of the cache their keys and values live. It never touches a tensor."""

from array import array
from collections import deque
from collections.abc import Iterable, MutableSequence
from dataclasses import dataclass, replace

from selfcast.sampling.draft import Draft

PAGE = 32  # A page holds so many tokens.
Pages = MutableSequence[int]


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def prefix_of(draft: Draft) -> tuple[int, ...]:
    """The part of the prompt that is cached once. Its last token is each draft's first input."""
    return tuple(draft.request.prompt[:-1])


@dataclass(eq=False)
class Prefix:
    tokens: tuple[int, ...]
    pages: Pages


@dataclass(frozen=True)
class BatchRow:
    draft: Draft
    prefix: Prefix
    pages: Pages  # They hold the row's own tokens, and grow with them.
    cached: int = 0  # So many of those were in the pages when the row joined the batch.

    @property
    def prefix_length(self) -> int:
        return len(self.prefix.tokens)


class Scheduler:
    """A row takes pages as it writes. When they run out the newest row is set aside, and later read again.

    A draft that pauses between turns leaves the batch but keeps its pages, until a running row needs them.
    The cache must be able to hold any one draft with its prefix and its whole budget.
    """

    def __init__(self, pages: int, max_rows: int, keeps_paused: bool = True) -> None:
        self._waiting: deque[Draft] = deque()
        self._max_rows, self._keeps_paused = max_rows, keeps_paused
        self._paused: dict[Draft, BatchRow] = {}
        # Freed pages are used again first, so that memory which is never needed is never touched.
        self._freed: list[int] = []
        self._untouched = range(pages)
        self._prefixes: dict[tuple[int, ...], Prefix] = {}
        self.rows: list[BatchRow] = []

    @property
    def drafts(self) -> list[Draft]:
        """The running drafts and then the waiting ones."""
        return [*(row.draft for row in self.rows), *self._waiting]

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting)

    def add(self, drafts: Iterable[Draft]) -> None:
        """Drafts start in the order in which they were added, but those that hold pages go first."""
        drafts = list(drafts)
        self._waiting.extendleft(draft for draft in reversed(drafts) if draft in self._paused)
        self._waiting += (draft for draft in drafts if draft not in self._paused)

    def plan(self, steps: int) -> tuple[list[Prefix], list[BatchRow]]:
        """Give every row room for so many more tokens. Returns the prefixes and rows that are not yet in the cache."""
        for draft in [draft for draft in self._paused if draft.finished and not draft.is_paused]:
            self._freed += self._paused.pop(draft).pages
        self._grow(steps)
        admitted = self._admit(steps) if self._waiting and len(self.rows) < self._max_rows else ([], [])
        while self._waiting and self._paused and not self.rows:
            self._freed += self._paused.popitem()[1].pages
            admitted = self._admit(steps)
        return admitted

    def retire(self) -> None:
        """Let finished drafts leave the batch."""
        for row in (row for row in self.rows if row.draft.finished):
            if row.draft.is_paused and self._keeps_paused:
                self._paused[row.draft] = replace(row, cached=row.draft.fed)
            else:
                self._freed += row.pages
        self.rows = [row for row in self.rows if not row.draft.finished]

    def _grow(self, steps: int) -> None:
        while (missing := sum(_lacking(row, steps) for row in self.rows)) > self._room:
            self._drop_prefixes()
            if missing > self._room and self._paused:
                self._freed += self._paused.popitem()[1].pages
            elif missing > self._room:
                newest = self.rows.pop()
                self._freed += newest.pages
                self._waiting.appendleft(newest.draft)
        for row in self.rows if missing else ():
            row.pages.extend(self._take(_lacking(row, steps)))

    def _admit(self, steps: int) -> tuple[list[Prefix], list[BatchRow]]:
        new, running = [], len(self.rows)
        self._drop_prefixes(but=prefix_of(self._waiting[0]))
        room = self._room - sum(_claim(row.draft) - len(row.pages) for row in self.rows)
        while self._waiting and len(self.rows) < self._max_rows:
            tokens = prefix_of(draft := self._waiting[0])
            held = len(self._paused[draft].pages) if draft in self._paused else 0
            room -= max(0, _claim(draft) - held) + (0 if tokens in self._prefixes else pages_for(len(tokens)))
            if room < 0:
                break
            if tokens not in self._prefixes:
                self._prefixes[tokens] = Prefix(tokens, self._take(pages_for(len(tokens))))
                new.append(self._prefixes[tokens])
            row = self._paused.pop(self._waiting.popleft(), None) or BatchRow(draft, self._prefixes[tokens], array("i"))
            row.pages.extend(self._take(_lacking(row, steps)))
            self.rows.append(row)
        return new, self.rows[running:]

    def _drop_prefixes(self, but: tuple[int, ...] | None = None) -> None:
        """Free those that no row uses."""
        used = {row.prefix for row in (*self.rows, *self._paused.values())}
        for prefix in [prefix for prefix in self._prefixes.values() if prefix not in used and prefix.tokens != but]:
            self._freed += self._prefixes.pop(prefix.tokens).pages

    @property
    def _room(self) -> int:
        return len(self._freed) + len(self._untouched)

    def _take(self, count: int) -> Pages:
        pages = array("i", (self._freed.pop() for _ in range(min(count, len(self._freed)))))
        fresh, self._untouched = self._untouched[: count - len(pages)], self._untouched[count - len(pages) :]
        pages.extend(fresh)
        return pages


def _pages_after(draft: Draft, steps: int) -> int:
    return pages_for(min(draft.fed + steps, draft.request.max_tokens))


def _lacking(row: BatchRow, steps: int) -> int:
    return max(0, _pages_after(row.draft, steps) - len(row.pages))


def _claim(draft: Draft) -> int:
    """A draft starts only if all rows can still grow by half, so that none is set aside soon after it was read."""
    return _pages_after(draft, max(draft.fed // 2, 2 * PAGE))

"""What `data` may be: a file, a folder, a hub data set, a benchmark, `arithmetic`, or rows in memory."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, Self

from selfcast.config.data import DatasetConfig
from selfcast.config.in_memory import StandIn, bare_name, data_location, is_stand_in
from selfcast.config.reward import RewardConfig
from selfcast.config.tools import SEEDS
from selfcast.errors import SelfcastError, explained
from selfcast.tasks.data import arithmetic
from selfcast.tasks.data.benchmarks import BENCHMARKS, SUITES, Hub, benchmark_name
from selfcast.tasks.data.columns import ANSWER_NAMES, PROBLEM_NAMES, is_among, plain_name
from selfcast.tasks.data.episodes import episodes, seed_rows
from selfcast.tasks.data.files import SUFFIXES, Row, file_kind, read_rows
from selfcast.tasks.data.finding import (
    ALL,
    HELD_OUT,
    TRAIN,
    Purpose,
    WantedSplit,
    choose_split,
    download,
    hub_rows,
    hub_split,
    split_of,
    usual_splits,
    words_of,
)
from selfcast.tasks.data.folders import files_of, name_words
from selfcast.tasks.data.in_memory import plain_rows
from selfcast.tasks.data.reading import Entry, to_entries, to_problems
from selfcast.tasks.data.split_column import Tables, rows_of_split
from selfcast.tasks.problem import Problem

_GENERATED_PROBLEMS = 500
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass(frozen=True)
class Source:
    name: str  # It is short, for tables.
    benchmark: str | None = None
    path: Path | None = None  # With a benchmark, this is a local copy of it.
    hub: str | None = None
    in_memory: StandIn | None = None
    given_as: str = "--data {}"  # Hints show the user how to put other data in its place.

    @classmethod
    def of(cls, data: Any, given_as: str = given_as) -> Self:
        """`data` is a location, or one data set in memory."""
        with explained("data", ValueError):
            location = data_location(data)
        return replace(cls._at(location), given_as=given_as)

    @classmethod
    def _at(cls, location: str) -> Self:
        """Nothing is sent to the hub for what looks like a mistyped path."""
        if isinstance(location, StandIn):
            return cls(bare_name(location), in_memory=location)
        if is_stand_in(location):
            raise SelfcastError(f"the data {location} was passed from Python and not stored: pass it again as before")
        path = Path(location).expanduser()
        name, stands_in, stand_in = location.partition("=")
        if location == arithmetic.NAME:
            return cls(location)
        if os.path.exists(path):  # noqa: PTH110 (it takes names that are too long)
            return cls(_short_name(_absolute(path)), path=_absolute(path))
        if location == SEEDS:
            return cls(SEEDS, in_memory=seed_rows())
        if benchmark := benchmark_name(name):
            if stands_in and not (stand_in and Path(stand_in).expanduser().exists()):
                raise SelfcastError(f"{stand_in!r}, given for {benchmark}, does not exist")
            return cls(benchmark, benchmark, _absolute(Path(stand_in).expanduser()) if stands_in else None)
        if _HUB_NAME.fullmatch(location) and file_kind(path) not in SUFFIXES and not path.parent.exists():
            return cls(path.name, hub=location)
        close = get_close_matches(name.lower(), [*BENCHMARKS, arithmetic.NAME], n=1, cutoff=0.7)
        raise SelfcastError(f"the data {location} does not exist" + (f" (did you mean {close[0]}?)" if close else ""))

    @property
    def location(self) -> str:
        """`of` reads this back, from any working directory."""
        parts = (str(part) for part in (self.benchmark, self.path, self.hub) if part)
        return self.in_memory or "=".join(parts) or self.name

    @property
    def generated(self) -> bool:
        return not (self.benchmark or self.path or self.hub or self.in_memory)

    def own_held_out(self, config: DatasetConfig) -> DatasetConfig | None:
        """If training is to evaluate on problems that this source sets apart itself, the settings that read them."""
        if config.eval_split or self.generated:
            return config
        if not (splits := self._splits_in_memory):
            return None
        trained = choose_split(self.name, list(splits), WantedSplit.of("checking", config))
        others = usual_splits([name for name, rows in splits.items() if name != trained and len(rows)])
        split = next((others[split] for split in HELD_OUT if split in others), None)
        return config.model_copy(update={"eval_split": split}) if split else None

    def problems(
        self,
        purpose: Purpose,
        config: DatasetConfig,
        reward: RewardConfig,
        count: int | None = None,
        for_environment: bool = False,
    ) -> Iterator[Problem]:
        """`count` is how many to generate for evaluation."""
        grader = reward.grader or (BENCHMARKS[self.benchmark].grader if self.benchmark else None)
        uses_grader = reward.uses_grader
        for problem in self._as_stored(purpose, config, uses_grader, count, for_environment):
            if not uses_grader:
                problem = problem.replaced(rubric=None)
            elif problem.rubric and grader and grader != problem.rubric.grader:
                if "code" in (grader, problem.rubric.grader):
                    raise SelfcastError(
                        f"{problem.source} cannot be graded as {grader}: code, and only code, has tests"
                    )
                problem = problem.graded_by(grader)
            yield problem

    def entries(self, purpose: Purpose, config: DatasetConfig) -> Iterator[Entry]:
        """Yields every row of the split, with or without an answer, usable or not."""
        if self.generated:
            for one in self._as_stored(purpose, config, True, None):
                yield Entry(Row(one.source, dict(one.columns)), one)
        benchmark = BENCHMARKS[self.benchmark] if self.benchmark else None
        for rows in self._included(purpose, config):
            for entry in to_entries(rows, config, benchmark.layout if benchmark else None):
                yield (
                    entry._replace(problem=entry.problem.graded_by(benchmark.grader))
                    if benchmark and entry.problem
                    else entry
                )

    def rows(self, purpose: Purpose, config: DatasetConfig) -> Iterator[Row]:
        """Gives the rows of `entries`, without the work of finding their problems."""
        if self.generated:
            return (entry.row for entry in self.entries(purpose, config))
        return (row for rows in self._included(purpose, config) for row in rows)

    def files(self, purpose: Purpose, config: DatasetConfig) -> list[Path]:
        return self._files(WantedSplit.of(purpose, config))[0]

    def stored_rows(self, purpose: Purpose, config: DatasetConfig) -> Iterator[Row]:
        """Gives all rows of the files or the hub's split, whatever a split column says of them."""
        read, _ = self._reader(WantedSplit.of(purpose, config), config)
        return (row for rows in read() for row in rows)

    def require_trainable(self, config: DatasetConfig) -> None:
        """Refuses a benchmark's test set, under our name for it or the hub's. A path is the user's own choice."""
        split = split_of(words_of(config.split or TRAIN))
        for name, benchmark in BENCHMARKS.items():
            if self.path or benchmark.is_for_training:
                continue
            is_test = self.benchmark == name and (benchmark.has_one_split or split in HELD_OUT)
            for origin in benchmark.origins:
                if isinstance(origin, Hub) and origin.name.casefold() == (self.hub or "").casefold():
                    is_test |= split in HELD_OUT or split == origin.split
            if is_test:
                raise SelfcastError(
                    f"{self.location}{f' ({config.split})' if config.split else ''} is the test set of the benchmark "
                    f"{name}, and training on it would spoil its scores. Train on other data, such as deepscaler, and "
                    f"evaluate with --set eval.data={name}. If you do mean it, give --data the path of a copy"
                )

    @property
    def _splits_in_memory(self) -> dict[str, Any]:
        given = self.in_memory.value if self.in_memory else None
        return {str(name): rows for name, rows in given.items()} if isinstance(given, Mapping) else {}

    def _as_stored(
        self,
        purpose: Purpose,
        config: DatasetConfig,
        need_answers: bool,
        count: int | None,
        for_environment: bool = False,
    ) -> Iterator[Problem]:
        if self.generated:
            self._require_only_split(WantedSplit.of(purpose, config))
            yield from (
                arithmetic.held_out_problems(config.seed, count or _GENERATED_PROBLEMS)
                if purpose == "evaluation"
                else arithmetic.training_problems(config.seed)
            )
        layout = BENCHMARKS[self.benchmark].layout if self.benchmark else None
        read = partial(to_problems, config=config, need_answers=need_answers, expected=layout)
        for rows in self._included(purpose, config):
            rows = islice(rows, count if self.in_memory == SEEDS else None)
            yield from episodes(rows, config, need_answers, read) if for_environment else read(rows)

    def _included(self, purpose: Purpose, config: DatasetConfig) -> Tables:
        if self.generated:
            return
        wanted = WantedSplit.of(purpose, config)
        read, is_settled = self._reader(wanted, config)
        if is_settled and wanted.purpose != "evaluation" and split_of(words_of(wanted.name or "")) == TRAIN:
            wanted, is_settled = replace(wanted, name=None), False  # A training file may still mark rows as `test`.
        for rows in read() if is_settled else rows_of_split(read, wanted, self.location):
            yield (row for row in rows if BENCHMARKS[self.benchmark].includes(row.values)) if self.benchmark else rows

    def _reader(self, wanted: WantedSplit, config: DatasetConfig) -> tuple[Callable[[], Tables], bool]:
        """Gives a way to read the tables, and whether they are the wanted split whatever a split column says."""
        given = [[plain_name(name) for name in (config.problem_column, config.answer_column) if name]]

        def is_known(column: str) -> bool:
            return is_among(column, given, PROBLEM_NAMES, ANSWER_NAMES)

        if self.path:
            files, is_named = self._files(wanted)
            base = self.path if self.path.is_dir() else self.path.parent
            return lambda: (read_rows(file, is_known, str(file.relative_to(base))) for file in files), is_named
        if self.hub:
            split, rows = hub_split(Hub(self.hub, None, config.subset), wanted)
            return lambda: iter([hub_rows(f"{self.hub} {split}", rows)]), wanted.is_settled_by(split)
        if self.in_memory:
            table, place, split = self.in_memory.value, self.name, ""
            if splits := self._splits_in_memory:
                split = choose_split(self.name, list(splits), wanted)
                table, place = splits[split], f"{self.name} {split}"
            return lambda: iter([hub_rows(place, plain_rows(table))]), wanted.is_settled_by(split)
        benchmark = BENCHMARKS[self.name]
        remedy = f" (a local copy can stand in: {self.given_as.format(f'{self.name}=PATH')})"
        if benchmark.has_one_split:
            self._require_only_split(wanted)

        def read() -> Tables:
            for origin in benchmark.origins:
                if isinstance(origin, Hub):
                    split, rows = hub_split(origin, wanted, remedy)
                    yield hub_rows(f"{origin.name} {split}", rows)
                else:
                    yield read_rows(download(origin, remedy), is_known, f"{self.name}.json")

        return read, True

    def _files(self, wanted: WantedSplit) -> tuple[list[Path], bool]:
        if not self.path:
            return [], False
        if self.path.is_dir():
            is_test_set = self.benchmark and BENCHMARKS[self.benchmark].has_one_split
            is_test_set = is_test_set and not BENCHMARKS[self.name].is_for_training and not wanted.name
            return files_of(self.path, WantedSplit("evaluation") if is_test_set else wanted)
        return [self.path], wanted.name == ALL or wanted.is_named_by(name_words(self.path.name))

    def _require_only_split(self, wanted: WantedSplit) -> None:
        """The user may name the split that is read anyway, but no other."""
        if self.generated:
            own = [wanted.preferred[0]]
        else:
            benchmark = BENCHMARKS[self.name]
            own = [one.split or "" if isinstance(one, Hub) else Path(one).stem for one in benchmark.origins]
            own += [] if benchmark.is_for_training else ["test"]
        if wanted.name not in (None, ALL) and not any(wanted.is_named_by([name]) for name in own):
            raise wanted.cannot_apply(f"{self.name} has no splits to choose from")


def evaluation_sources(locations: Sequence[str], given_as: str = Source.given_as) -> list[Source]:
    """Suites are spelt out, and a local copy takes the place of its benchmark."""
    sources: dict[str, Source] = {}
    passed: dict[str, str] = {location: location for location in locations if isinstance(location, StandIn)}
    for location in locations:
        location = passed.get(location, location)  # A stored stand-in gets its rows back.
        suite = SUITES.get(location.lower())
        for source in [Source(name, name) for name in suite] if suite else [Source.of(location)]:
            key = source.benchmark or source.location
            if source.path and key in sources and sources[key].path not in (None, source.path):
                raise SelfcastError(f"two files are given for {key}: put them in one folder")
            if key not in sources or source.path:
                sources[key] = replace(source, given_as=given_as)
    return list(sources.values())


def distinct_names(sources: Sequence[Source]) -> list[str]:
    names: list[str] = []
    for source in sources:
        name = source.name
        while name.casefold() in map(str.casefold, names):
            name += "+"
        names.append(name)
    return names


def _short_name(path: Path) -> str:
    """A file such as test.jsonl is told from others by its folder."""
    stem = path.name.removesuffix(".gz").removesuffix(file_kind(path))
    is_split = re.split(r"[\W_]", stem.lower())[0] in ("train", "test", "validation", "valid", "val", "dev", "eval")
    return re.sub(r"[^\w.+-]", "_", f"{path.parent.name}-{stem}" if is_split else stem)


def _absolute(path: Path) -> Path:
    """A link keeps its own name if the target's tells no kind of file, as in the hub's cache."""
    real = path.resolve()
    return real if real.is_dir() or file_kind(real) in SUFFIXES else path.parent.resolve() / path.name

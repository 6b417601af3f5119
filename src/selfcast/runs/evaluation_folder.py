"""An evaluation's folder. Rollouts and verdicts are kept apart, so that grading again needs no model."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from selfcast.config.evaluation import NOTHING, EvaluationConfig
from selfcast.config.loading import flatten, validate
from selfcast.config.presets import Settings, merge, without
from selfcast.errors import SelfcastError, explained
from selfcast.runs.atomic import write_text
from selfcast.runs.records import (
    FORMAT_VERSION,
    Record,
    append_records,
    as_lines,
    claimed,
    differences,
    read_manifest,
    read_records,
    recorded_model,
)

# Format 1 spelt these out as defaults. The first had no effect, and the second took any reward for correctness.
_FORMER_DEFAULTS = {"prompt": {"max_tokens": 2048}, "reward": {"correct_at": 1.0}}


@dataclass(frozen=True)
class Defaults:
    """The settings that an evaluation took from a trained model or from another evaluation."""

    like: str = NOTHING
    settings: Settings = field(default_factory=dict)


def sampling_settings(config: EvaluationConfig, *ignored: str) -> dict[str, Any]:
    """The settings that decide what a problem's rollouts are."""
    others = {"data", "out", "limit", "like", "default_grader", "dataset", "reward", "sampler", "compute"}
    settings = dict(flatten(config.model_dump(exclude={"endpoint", *others})))
    settings |= flatten(config.endpoint.model_dump(include={"url", "options"}), "endpoint.")
    idle = "prompt.forecast", "tools.timeout_seconds", "tools.concurrency"
    return {key: value for key, value in settings.items() if key not in (*idle, *ignored)}


class EvaluationFolder:
    def __init__(self, path: Path) -> None:
        self.path, self._manifest, self._results = path, path / "evaluation.json", path / "results.json"

    def claimed(self) -> AbstractContextManager[None]:
        return claimed(self._manifest, "an evaluation", "settings")

    @property
    def exists(self) -> bool:
        return os.path.exists(self._manifest)  # noqa: PTH110 (it takes names that are too long)

    @property
    def has_responses(self) -> bool:
        return self.exists and any(self.path.glob("responses/*"))

    def config(self) -> EvaluationConfig:
        manifest = self._read_manifest()
        settings = without(manifest["settings"], _FORMER_DEFAULTS if manifest["format"] == 1 else {})
        return validate(
            EvaluationConfig, merge({"prompt": {"tools_column": False}}, settings)
        )  # It was once not shown.

    def defaults(self) -> Defaults:
        with explained(f"cannot read {self._manifest}", TypeError):
            return Defaults(**self._read_manifest().get("defaults", {}))

    def require_same(self, config: EvaluationConfig, weights: str) -> None:
        """Rollouts of other weights or settings must not be mixed in. An endpoint has no digest of `weights`."""
        if not self.has_responses:
            return
        manifest = self._read_manifest()
        ignored = ["prompt.max_tokens"] if manifest["format"] == 1 else []
        ignored += [] if "stop_loops" in manifest["settings"] else ["stop_loops"]  # It began before loops were cut off.
        before, now = (
            sampling_settings(one, *ignored) | ({"model": recorded_model(one.model)} if weights else {})
            for one in (self.config(), config)
        )
        changed = differences(before, now)
        if changed or manifest["weights"] != weights:
            cause = (
                "; ".join(changed)
                or f"the files of {config.model}{' or the tools' * config.tools.enabled} have changed"
            )
            raise SelfcastError(f"{self.path} holds another evaluation: {cause}. Choose another --out")

    def save_settings(self, config: EvaluationConfig, defaults: Defaults, weights: str | None = None) -> None:
        manifest = {
            "format": FORMAT_VERSION,
            "weights": self._read_manifest()["weights"] if weights is None else weights,
            "settings": config.model_dump(),
            "defaults": asdict(defaults),
        }
        write_text(self._manifest, json.dumps(manifest, indent=1) + "\n")

    def responses(self, name: str) -> Iterator[Record]:
        return read_records(self._file("responses", name))

    def drop_half_response(self, name: str) -> None:
        path = self._file("responses", name)
        if path.exists():
            with explained(f"cannot write {path}", OSError), path.open("r+b") as file:
                file.truncate(sum(len(line) for line in file if line.endswith(b"\n")))

    def add_responses(self, name: str, records: Iterable[Record]) -> None:
        (self.path / "responses").mkdir(exist_ok=True)
        append_records(self._file("responses", name), records)

    def verdicts(self, name: str) -> list[Record]:
        return list(read_records(self._file("verdicts", name)))

    def write_verdicts(self, name: str, records: Iterable[Record]) -> None:
        write_text(self._file("verdicts", name), as_lines(records))

    def results(self) -> Record:
        with explained(f"{self.path} holds no finished evaluation", OSError, ValueError):
            return json.loads(self._results.read_text(encoding="utf-8"))

    def write_results(self, results: Record) -> None:
        write_text(self._results, json.dumps(results, indent=1) + "\n")

    def _file(self, kind: str, name: str) -> Path:
        return self.path / kind / f"{name}.jsonl"

    def _read_manifest(self) -> Record:
        return read_manifest(self._manifest, "an evaluation", "settings")

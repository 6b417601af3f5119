"""An evaluation's folder. Responses and verdicts are kept apart, so that grading again needs no model."""

import json
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from selfcast.config.evaluation import EvaluationConfig
from selfcast.config.loading import flatten, validate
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
)


def sampling_settings(config: EvaluationConfig, *ignored: str) -> dict[str, Any]:
    """Those that decide what a problem's responses are."""
    others = {"data", "out", "limit", "dataset", "reward", "sampler", "compute", *ignored}
    return dict(flatten(config.model_dump(exclude=others)))


class EvaluationFolder:
    def __init__(self, path: Path) -> None:
        self.path, self._manifest, self._results = path, path / "evaluation.json", path / "results.json"

    def claimed(self) -> AbstractContextManager[None]:
        return claimed(self._manifest, "an evaluation", "settings")

    @property
    def has_responses(self) -> bool:
        return self._manifest.exists() and any(self.path.glob("responses/*"))

    def config(self) -> EvaluationConfig:
        return validate(EvaluationConfig, self._read_manifest()["settings"])

    def begin(self, config: EvaluationConfig, weights: str) -> None:
        """Responses of other `weights` (a digest), or sampled in another way, must not be mixed with these."""
        if self.has_responses:
            changed = differences(sampling_settings(self.config()), sampling_settings(config))
            if changed or self._read_manifest()["weights"] != weights:
                cause = "; ".join(changed) or f"the files of {config.model} have changed"
                raise SelfcastError(f"{self.path} holds another evaluation: {cause}. Choose another --out")
        self.save_settings(config, weights)

    def save_settings(self, config: EvaluationConfig, weights: str | None = None) -> None:
        weights = weights or self._read_manifest()["weights"]
        manifest = {"format": FORMAT_VERSION, "weights": weights, "settings": config.model_dump()}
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

"""The run folder: claiming it, and the records in it."""

import gzip
import json
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from selfcast.config.loading import flatten, load_config, to_toml
from selfcast.config.schema import Config
from selfcast.errors import SelfcastError, explained
from selfcast.runs.atomic import atomically, write_text
from selfcast.runs.records import append_records, as_lines, claimed, differences, read_records, recorded_model

FORMAT_VERSION = 1
Metrics = dict[str, Any]
# The data may move: its content is checked instead.
_MAY_CHANGE: Any = {
    "steps": True,
    "out": True,
    "data": True,
    "eval": {"every", "data"},
    "checkpoint": True,
    "compute": True,
    "sampler": True,
}


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints, self.final = path / "checkpoints", path / "final"
        self._manifest, self._config = path / "run.json", path / "config.toml"
        self._metrics, self._rollouts = path / "metrics.jsonl", path / "rollouts"

    def claimed(self) -> AbstractContextManager[None]:
        return claimed(self._manifest, "a run")

    def check_resumable(self, config: Config, fingerprints: Mapping[str, str]) -> None:
        """Refuse to continue a run as something else. One that has saved no weights starts afresh anyway."""
        if not any(self.checkpoints.glob("step-*")) and not self.final.exists():
            return
        with explained(f"cannot read {self._manifest}", OSError, ValueError, KeyError, TypeError):
            manifest = json.loads(self._manifest.read_text(encoding="utf-8"))
            if manifest["format"] > FORMAT_VERSION:
                raise SelfcastError(f"{self.path} was written by a newer selfcast: upgrade to resume it")
            saved = dict(manifest["problems"])
        changed = differences(_fixed_settings(load_config(self._config)), _fixed_settings(config)) or [
            f"the {split} problems have changed"
            for split, fingerprint in fingerprints.items()
            if saved.get(split, fingerprint) != fingerprint
        ]
        if changed:
            raise SelfcastError(f"{self.path} holds another run: {'; '.join(changed)}. Choose another --out")

    def begin(self, config: Config, fingerprints: Mapping[str, str], step: int) -> list[Metrics]:
        """Start, or go back to `step`, dropping records that the checkpoint does not cover. Returns those kept."""
        write_text(self._manifest, as_lines([{"format": FORMAT_VERSION, "problems": fingerprints}]))
        write_text(self._config, to_toml(config))
        kept = [metrics for metrics in self.read_metrics() if step and metrics["step"] <= step]
        write_text(self._metrics, as_lines(kept))
        for path in self._rollouts.glob("step-*.jsonl.gz"):
            if int(path.name.removeprefix("step-").partition(".")[0]) > step:
                path.unlink()
        return kept

    def read_metrics(self) -> list[Metrics]:
        return list(read_records(self._metrics))

    def append_metrics(self, metrics: Metrics) -> None:
        append_records(self._metrics, [metrics])

    def read_rollouts(self, step: int) -> list[dict[str, Any]]:
        path = self._rollouts_of(step)
        with explained(f"cannot read {path}", OSError, ValueError, EOFError):
            return list(map(json.loads, gzip.decompress(path.read_bytes()).splitlines())) if step else []

    def _rollouts_of(self, step: int) -> Path:
        return self._rollouts / f"step-{step:06d}.jsonl.gz"

    def write_rollouts(self, step: int, records: Iterable[Mapping[str, Any]]) -> None:
        with atomically(self._rollouts_of(step)) as partial:
            partial.write_bytes(gzip.compress(as_lines(records).encode(), compresslevel=1, mtime=0))


def _fixed_settings(config: Config) -> dict[str, Any]:
    settings = dict(flatten(config.model_dump(exclude=_MAY_CHANGE)))
    return settings | {"model": recorded_model(config.model)}

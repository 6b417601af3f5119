"""The run folder: claiming it, and the records in it."""

import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from selfcast.config.loading import flatten, load_config, to_toml
from selfcast.config.schema import Config
from selfcast.errors import SelfcastError
from selfcast.runs.atomic import atomically, write_text
from selfcast.runs.records import (
    FORMAT_VERSION,
    append_records,
    as_lines,
    claimed,
    differences,
    read_manifest,
    read_records,
    recorded_model,
)
from selfcast.runs.rollouts import Rollouts

Metrics = dict[str, Any]
_STAMP = "selfcast.json"
# The data may move: its content is checked instead.
_MAY_CHANGE: Any = {
    "steps": True,
    "out": True,
    "data": True,
    "eval": {"every", "data"},
    "reward": {"timeout_seconds"},
    "checkpoint": True,
    "records": True,
    "compute": True,
    "sampler": True,
}


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints, self.final = path / "checkpoints", path / "final"
        self._manifest, self._config = path / "run.json", path / "config.toml"
        self._metrics, self.rollouts = path / "metrics.jsonl", Rollouts(path)
        self._rollouts_share = 1.0

    def claimed(self) -> AbstractContextManager[None]:
        return claimed(self._manifest, "a run", "problems")

    def check_resumable(self, config: Config, fingerprints: Mapping[str, str]) -> None:
        """Refuse to continue a run as something else. One that has not made a step has nothing to lose."""
        trained = any(self.checkpoints.glob("step-*")) or self.final.exists()
        if not (trained or any(metrics["step"] for metrics in read_records(self._metrics))):
            return
        before, saved = self.read_settings()
        changed = differences(_fixed_settings(before), _fixed_settings(config)) or [
            f"the {split} problems have changed"
            + (" with eval.every" if bool(before.eval.every) != bool(config.eval.every) else "")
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
        self.rollouts.drop_after(step)
        self._rollouts_share = config.records.rollouts_share
        return kept

    def read_metrics(self) -> list[Metrics]:
        return list(read_records(self._metrics))

    def append_metrics(self, metrics: Metrics) -> None:
        append_records(self._metrics, [metrics])

    def write_rollouts(self, step: int, records: Iterable[Mapping[str, Any]]) -> None:
        self.rollouts.write(step, records, self._rollouts_share)

    @property
    def final_step(self) -> int | None:
        """The step whose weights `final` has."""
        return next((record.get("step") for record in read_records(self.final / _STAMP)), None)

    @contextmanager
    def writing_final(self, step: int) -> Iterator[Path]:
        with atomically(self.final) as partial:
            yield partial
            (partial / _STAMP).write_text(as_lines([{"step": step}]), encoding="utf-8")
            if self.final.exists():  # with what its owner has added, such as a model card
                shutil.copytree(self.final, partial, copy_function=_copy_if_absent, dirs_exist_ok=True)

    def read_settings(self) -> tuple[Config, dict[str, str]]:
        """What `begin` was given: the config, and the fingerprints of the problems."""
        if not self._manifest.is_file():
            raise SelfcastError(f"{self.path} is not a run folder: it has no {self._manifest.name}")
        problems = read_manifest(self._manifest, "a run", "problems")["problems"]
        return load_config(self._config), problems


def model_location(name: str) -> str:
    """A run's folder stands for its final model."""
    path = Path(name).expanduser()
    if not os.path.isdir(path):  # noqa: PTH112 (it takes names that are too long)
        return name
    final = RunFolder(path).final
    if (path / "config.json").exists():
        return str(path)
    if not final.is_dir() and (path / "metrics.jsonl").exists():
        raise SelfcastError(f"the run {name} has no final model yet: let its training finish")
    return str(final if final.is_dir() else path)


def _copy_if_absent(source: str, target: str) -> None:
    if not Path(target).exists():
        shutil.copy2(source, target)


def _fixed_settings(config: Config) -> dict[str, Any]:
    settings = dict(flatten(config.model_dump(exclude=_MAY_CHANGE)))
    return settings | {"model": recorded_model(config.model)}

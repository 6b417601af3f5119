"""The run folder: claiming it, and the records in it."""

import gzip
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from selfcast.config.loading import flatten, load_config, to_toml
from selfcast.config.schema import Config
from selfcast.errors import SelfcastError, explained
from selfcast.runs.atomic import atomically, write_text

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
}


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints, self.final = path / "checkpoints", path / "final"
        self._manifest, self._config = path / "run.json", path / "config.toml"
        self._metrics, self._rollouts = path / "metrics.jsonl", path / "rollouts"

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder against other processes. It must be new, empty or a run."""
        with explained(f"cannot use {self.path} as the run folder", OSError):
            self.path.mkdir(parents=True, exist_ok=True)
            if not self._manifest.exists() and any(not file.name.startswith(".") for file in self.path.iterdir()):
                raise SelfcastError(f"{self.path} holds other files and is not a run folder: choose another --out")
            try:
                lock = FileLock(self.path / ".lock").acquire(blocking=False)
            except Timeout:
                raise SelfcastError(f"another process is training in {self.path}") from None
        with lock:
            yield

    def check_resumable(self, config: Config, fingerprints: Mapping[str, str]) -> None:
        """Refuse to continue a run as something else. One that has saved no weights starts afresh anyway."""
        if not any(self.checkpoints.glob("step-*")) and not self.final.exists():
            return
        with explained(f"cannot read {self._manifest}", OSError, ValueError, KeyError, TypeError):
            manifest = json.loads(self._manifest.read_text(encoding="utf-8"))
            if manifest["format"] > FORMAT_VERSION:
                raise SelfcastError(f"{self.path} was written by a newer selfcast: upgrade to resume it")
            saved = dict(manifest["problems"])
        before, now = _fixed_settings(load_config(self._config)), _fixed_settings(config)
        differences = [
            f"{key} was {before.get(key)!r} and is now {now.get(key)!r}"
            for key in before | now
            if before.get(key) != now.get(key)
        ] or [
            f"the {split} problems have changed"
            for split, fingerprint in fingerprints.items()
            if saved.get(split, fingerprint) != fingerprint
        ]
        if differences:
            raise SelfcastError(f"{self.path} holds another run: {'; '.join(differences)}. Choose another --out")

    def begin(self, config: Config, fingerprints: Mapping[str, str], step: int) -> list[Metrics]:
        """Start, or go back to `step`, dropping records that the checkpoint does not cover. Returns those kept."""
        write_text(self._manifest, _line({"format": FORMAT_VERSION, "problems": fingerprints}))
        write_text(self._config, to_toml(config))
        kept = [metrics for metrics in self.read_metrics() if step and metrics["step"] <= step]
        write_text(self._metrics, "".join(map(_line, kept)))
        for path in self._rollouts.glob("step-*.jsonl.gz"):
            if int(path.name.removeprefix("step-").partition(".")[0]) > step:
                path.unlink()
        return kept

    def read_metrics(self) -> list[Metrics]:
        if not self._metrics.exists():
            return []
        with explained(f"cannot read {self._metrics}", OSError, ValueError):
            whole_lines = self._metrics.read_text(encoding="utf-8").split("\n")[:-1]  # a killed run leaves half a line
            return [json.loads(line) for line in whole_lines if line.strip()]

    def append_metrics(self, metrics: Metrics) -> None:
        with explained(f"cannot write {self._metrics}", OSError), self._metrics.open("a", encoding="utf-8") as file:
            file.write(_line(metrics))
            file.flush()
            os.fsync(file.fileno())

    def write_rollouts(self, step: int, records: Iterable[Mapping[str, Any]]) -> None:
        with atomically(self._rollouts / f"step-{step:06d}.jsonl.gz") as partial:
            partial.write_bytes(gzip.compress("".join(map(_line, records)).encode(), compresslevel=1, mtime=0))


def _fixed_settings(config: Config) -> dict[str, Any]:
    model = Path(config.model).expanduser()
    settings = dict(flatten(config.model_dump(exclude=_MAY_CHANGE)))
    return settings | {"model": str(model.resolve()) if model.exists() else config.model}


def _line(record: Mapping[str, Any]) -> str:
    return json.dumps(record) + "\n"

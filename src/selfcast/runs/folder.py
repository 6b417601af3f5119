"""The run folder: claiming it, and the records in it."""

import logging
import os
import shutil
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from shlex import quote
from typing import Any

from selfcast.config.loading import flatten, load_config, nested, to_toml
from selfcast.config.schema import Config
from selfcast.errors import SelfcastError
from selfcast.runs.atomic import atomically, write_text
from selfcast.runs.formats import FORMER_DEFAULTS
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
from selfcast.runs.rollouts import Rollouts

log = logging.getLogger(__name__)

Metrics = dict[str, Any]
_STAMP = "selfcast.json"
_ADAPTED = {"lr", "max_new_tokens"}  # Their defaults depend on the model, and may differ from release to release.
_OF_RATE: Any = {"lr": True, "optimizer": {"schedule", "warmup_steps"}}
# The data may move: its content is checked instead.
_MAY_CHANGE: Any = _OF_RATE | {
    "steps": True,
    "out": True,
    "data": True,
    "eval": {"every", "data"},
    "dataset": {"split", "eval_split"},
    "reward": {"timeout_seconds", "concurrency", "threaded"},
    "sampling": {"stop_loops"},
    "tools": {"timeout_seconds", "concurrency"},
    "checkpoint": True,
    "records": True,
    "compute": True,
    "sampler": True,
}


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints, self.best, self.final = path / "checkpoints", path / "best", path / "final"
        self._manifest, self._config = path / "run.json", path / "config.toml"
        self._metrics, self.rollouts = path / "metrics.jsonl", Rollouts(path)

    def claimed(self) -> AbstractContextManager[None]:
        return claimed(self._manifest, "a run", "problems")

    @property
    def has_trained(self) -> bool:
        has_weights = any(self.checkpoints.glob("step-*")) or self.final.exists()
        return has_weights or any(metrics["step"] for metrics in read_records(self._metrics))

    def with_former_defaults(self, config: Config) -> Config:
        """The command that began a run must resume it as it was stored, whatever the defaults are today."""
        if not (os.path.isfile(self._manifest) and self.has_trained):  # noqa: PTH113 (it takes names that are too long)
            return config
        stored, now = _settings(self.read_settings()[0]), _settings(config)
        kept = {key: stored[key] for key in _ADAPTED - config.model_fields_set}
        if "tools_column" not in config.prompt.model_fields_set:
            kept["prompt.tools_column"] = stored["prompt.tools_column"]
        if self._began_in() == 1:
            default = _settings(load_config({"model": config.model, "data": config.data, "method": config.method}))
            kept |= {
                key: old for key, old in FORMER_DEFAULTS.items() if stored[key] == old and now[key] == default[key]
            }
        return load_config(config, nested(kept))

    def require_steps_for_another_rate(self, config: Config, step: int) -> None:
        """A run that goes on from `step` may change its learning rate. Otherwise another rate means another run."""
        if self.has_trained and not 0 < step < config.steps:
            before, now = (_settings(one, include=_OF_RATE) for one in (self.read_settings()[0], config))
            if changed := "; ".join(differences(before, now)):
                onwards = ", or raise --steps to go on at the new rate" if step else ""
                raise SelfcastError(f"{self.path} holds another run: {changed}. Choose another --out{onwards}")

    def begin(self, config: Config, fingerprints: Mapping[str, str], step: int) -> list[Metrics]:
        """Start, or go back to `step`, dropping records that the checkpoint does not cover. Returns those kept."""
        manifest: Record = {"format": FORMAT_VERSION, "problems": fingerprints}
        if step:
            before = self._read_manifest()
            edited = [name for name, digest in fingerprints.items() if before["problems"].get(name, digest) != digest]
            edits = [*before.get("edits", []), *({"after_step": step, "changed": name} for name in edited)]
            # A process that was killed before it stored the config has recorded these already.
            changes = self._rate_changes(config, step)
            edits += changes if edits[len(edits) - len(changes) :] != changes else []
            manifest |= {"began_in": self._began_in(), "edits": edits}
        write_text(self._manifest, as_lines([manifest]))
        # `accept_edits` holds for one resume, so it is not stored.
        checkpoint = config.checkpoint.model_copy(update={"accept_edits": False})
        write_text(self._config, to_toml(config.model_copy(update={"checkpoint": checkpoint})))
        kept = [metrics for metrics in self.read_metrics() if step and metrics["step"] <= step]
        write_text(self._metrics, as_lines(kept))
        self.rollouts.drop_after(step)
        return kept

    def read_metrics(self) -> list[Metrics]:
        return list(read_records(self._metrics))

    def append_metrics(self, metrics: Metrics) -> None:
        append_records(self._metrics, [metrics])

    def write_rollouts(self, step: int, records: Iterable[Mapping[str, Any]], share: float) -> None:
        self.rollouts.write(step, records, share)

    def stored_rollouts(self) -> Iterator[Record]:
        """The records of the problems whose text was kept, step by step."""
        for step in (metrics["step"] for metrics in self.read_metrics()):
            yield from (self.rollouts.record(step, one.text) for one in self.rollouts.figures(step) if one.text)

    @property
    def final_step(self) -> int | None:
        """The step whose weights `final` has."""
        return next((record.get("step") for record in read_records(self.final / _STAMP)), None)

    @contextmanager
    def writing_final(self, step: int) -> Iterator[Path]:
        with atomically(self.final) as partial:
            yield partial
            (partial / _STAMP).write_text(as_lines([{"step": step}]), encoding="utf-8")
            if self.final.exists():  # Keep what its owner has added, such as a model card.
                shutil.copytree(self.final, partial, copy_function=_copy_if_absent, dirs_exist_ok=True)

    def read_settings(self) -> tuple[Config, dict[str, str]]:
        """What `begin` was given: the config, and the fingerprints of the problems and of the user's code."""
        if not self._manifest.is_file():
            raise SelfcastError(f"{self.path} is not a run folder: it has no {self._manifest.name}")
        problems = self._read_manifest()["problems"]
        return load_config(self._config), problems

    def path_in_training(self) -> Path:
        """The path by which training last knew the folder. `read_settings` gives today's."""
        return load_config(tomllib.loads(self._config.read_text(encoding="utf-8-sig"))).folder

    def _rate_changes(self, config: Config, step: int) -> list[Record]:
        """Log and return what changes the learning rate after `step`. A schedule that falls depends on `steps` too."""
        settings = _OF_RATE | ({} if config.optimizer.schedule == "constant" else {"steps": True})
        before, now = (_settings(one, include=settings) for one in (self.read_settings()[0], config))
        if changed := differences(before, now):
            log.warning(f"The learning rate changes after step {step}: {'; '.join(changed)}. run.json records it.")
        return [
            {"after_step": step, "changed": name, "from": before[name], "to": value}
            for name, value in now.items()
            if value != before[name]
        ]

    def _read_manifest(self) -> Record:
        return read_manifest(self._manifest, "a run", "problems")

    def _began_in(self) -> int:
        """The format that the run had at its first step."""
        manifest = self._read_manifest()
        return manifest.get("began_in") or manifest["format"]


def model_location(name: str) -> str:
    """A run's folder stands for its final model."""
    path = Path(name).expanduser()
    if not os.path.isdir(path):  # noqa: PTH112 (it takes names that are too long)
        return name
    run = RunFolder(path)
    if (path / "config.json").exists():
        return str(path)
    export = f"let its training finish, or take its newest checkpoint with `selfcast export {quote(name)} --out DIR`"
    if not run.final.is_dir() and (path / "metrics.jsonl").exists():
        raise SelfcastError(f"the run {name} has no final model yet: {export}")
    trained = max((metrics["step"] for metrics in run.read_metrics()), default=0)
    if (saved := run.final_step) is not None and saved < trained:
        raise SelfcastError(
            f"the run {name} has trained up to step {trained}, but its final model is from step {saved}: {export}. "
            f"For the older model, name {run.final}"
        )
    return str(run.final if run.final.is_dir() else path)


def _copy_if_absent(source: str, target: str) -> None:
    if not Path(target).exists():
        shutil.copy2(source, target)


def fixed_settings(config: Config) -> dict[str, Any]:
    """The settings that a resume may not change."""
    return _settings(config, exclude=_MAY_CHANGE) | {"model": recorded_model(config.model)}


def _settings(config: Config, **selection: Any) -> dict[str, Any]:
    return dict(flatten(config.model_dump(**selection)))

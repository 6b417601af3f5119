"""Checkpoints of a run's parts, each of which saves and loads its own state."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from time import monotonic
from typing import Any, Protocol

import numpy as np

from selfcast import progress
from selfcast.config.schema import Config
from selfcast.distributed import ranks
from selfcast.errors import SelfcastError, explained
from selfcast.interruption import Interrupted
from selfcast.learning.learner import Learner
from selfcast.models.hardware import memory_explained
from selfcast.runs.checkpoints import Checkpoint, keep_only, only_weights, save_checkpoint, saved_steps
from selfcast.runs.folder import Metrics, RunFolder
from selfcast.runs.measures import best_step

log = logging.getLogger(__name__)


class Part(Protocol):
    def state_dict(self) -> Mapping[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


def state_of(part: str, checkpoint: Checkpoint) -> dict[str, Any]:
    prefix = f"{part}/"
    arrays = {key.removeprefix(prefix): one for key, one in checkpoint.arrays.items() if key.startswith(prefix)}
    return checkpoint.progress["parts"][part] | arrays


class Saver:
    def __init__(
        self, config: Config, folder: RunFolder, parts: Mapping[str, Part], learner: Learner, base: str | None
    ) -> None:
        """`base` is the digest of the starting model, where training goes on needing it."""
        self._config, self._folder, self._parts, self._learner, self._base = config, folder, parts, learner, base
        self._saved_step, self._saved_at = -1, monotonic()
        self._took: dict[str, float] = {}  # By kind, how long the last protected work took.

    def load(self, checkpoint: Checkpoint) -> None:
        """A part that came after the checkpoint's release starts afresh."""
        for name in checkpoint.progress["parts"]:
            self._parts[name].load_state_dict(state_of(name, checkpoint))
        self._saved_step = checkpoint.progress["step"]

    def save(self) -> None:
        self._write(self._snapshot())

    def keep_best(self, step: int, history: Sequence[Metrics]) -> None:
        """Keep the weights of `step`, at which the run stands, if it is the best so far, and drop those not needed.

        The best step up to the last checkpoint stays too: a run that resumes there may not reach a better one again.
        """
        config, folder = self._config, self._folder.best
        kept = set(ranks.lead(lambda: saved_steps(folder)))
        best = best_step(history, config, kept | {step} - {0} if config.checkpoint.best else kept)
        if best is not None and best not in kept:
            with progress.phase("saving the best weights"):
                save_checkpoint(folder, best, self._snapshot(), only_weights(self._learner.optimizer.state()))
        resumable = {one for one in (*kept, best) if one is not None and one <= self._saved_step}
        ranks.lead(lambda: keep_only(folder, {best, best_step(history, config, resumable)}))

    @contextmanager
    def protecting(self, kind: str) -> Iterator[None]:
        """If the block is stopped before it changes the weights, save the run as it was before the block.

        Save it at once if the last block of this `kind` suggests that this one will end after `checkpoint.minutes`.
        """
        before, version = self._snapshot(), self._learner.policy.version
        has_trained = before.progress["step"] > 0
        if has_trained and ranks.lead(lambda: self._would_be_overdue(kind)):  # The ranks' clocks may disagree.
            self._write(before)
        began = monotonic()
        try:
            # One rank of several cannot save alone, and the others do not hear of an error in its passes.
            with memory_explained() if ranks.count() == 1 else nullcontext():
                yield
        except (Interrupted, SelfcastError):
            if has_trained and self._learner.policy.version == version and before.progress["step"] > self._saved_step:
                log.info(f"Stopping. Saving step {before.progress['step']} first.")
                self._write(before)
            raise
        self._took[kind] = monotonic() - began

    def _would_be_overdue(self, kind: str) -> bool:
        return 0 < 60 * self._config.checkpoint.minutes <= monotonic() + self._took.get(kind, 0) - self._saved_at

    def _snapshot(self) -> Checkpoint:
        """It is a copy, which later changes to the parts do not reach."""
        parts, arrays = {}, {}
        for name, part in self._parts.items():
            state = dict(part.state_dict())
            for key in [key for key, value in state.items() if isinstance(value, np.ndarray)]:
                arrays[f"{name}/{key}"] = np.array(state.pop(key), order="C")
            with explained(f"the state of the {name} cannot be saved as JSON", TypeError, ValueError):
                parts[name] = json.loads(json.dumps(state))
        return Checkpoint({"step": parts["recorder"]["step"], "base_digest": self._base, "parts": parts}, arrays)

    def _write(self, checkpoint: Checkpoint) -> None:
        if (step := checkpoint.progress["step"]) > self._saved_step:
            folder, keep = self._folder.checkpoints, self._config.checkpoint.keep
            with progress.phase("saving a checkpoint"):
                save_checkpoint(folder, step, checkpoint, self._learner.optimizer.state())
                ranks.lead(lambda: keep_only(folder, saved_steps(folder)[-keep:]))
            self._saved_step, self._saved_at = step, monotonic()

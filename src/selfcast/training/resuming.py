"""Taking a run folder for all ranks, and finding where its run stands."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice, takewhile
from operator import eq
from pathlib import Path
from shlex import quote

from selfcast.config.loading import flatten
from selfcast.distributed import ranks
from selfcast.errors import SelfcastError
from selfcast.models.files import model_digest
from selfcast.runs.checkpoints import Checkpoint, load_checkpoint, newest_checkpoint, require_shared
from selfcast.runs.folder import RunFolder, fixed_settings
from selfcast.runs.formats import current_checkpoint
from selfcast.runs.records import differences
from selfcast.runs.starting_model import keep_starting_model
from selfcast.training.setup import Setup

log = logging.getLogger(__name__)

_EDITS = {
    "reward code": "the reward's code has changed",
    "tool code": "a tool's or the environment's code has changed",
    "plug-in code": "a plug-in's code has changed",
    "training grading": "the training problems' tests, options or other columns have changed",
    "held-out grading": "the held-out problems' tests, options or other columns have changed",
}
_RECORDS_COMPARED = 2000


@dataclass(frozen=True)
class Start:
    base_digest: str | None  # It is the starting model's, where training goes on needing that.
    path: Path | None = None
    checkpoint: Checkpoint | None = None

    @property
    def step(self) -> int:
        return self.checkpoint.progress["step"] if self.checkpoint else 0


def claim_run(setup: Setup, folder: RunFolder, held: ExitStack) -> Start:
    """The folder is ours until `held` closes."""
    _require_same_on_all_ranks(setup)
    ranks.lead(lambda: held.enter_context(folder.claimed()))
    require_shared(folder.path)
    ranks.lead(lambda: _require_same_as_stored(setup, folder))
    path = newest_checkpoint(folder.checkpoints)
    if not path and folder.final.exists():
        raise SelfcastError(
            f"{folder.path} holds a trained model but no checkpoint to resume from: choose another --out"
        )
    if loaded := setup.loaded:
        ranks.lead(lambda: keep_starting_model(loaded, folder.path, is_settled=folder.has_trained))
    base = ranks.lead(lambda: model_digest(setup.model)) if setup.config.lora.rank or setup.config.loss.kl else None
    start = Start(base, path, current_checkpoint(load_checkpoint(path)) if path else None)
    if start.checkpoint and start.checkpoint.progress["base_digest"] != base:
        raise SelfcastError(f"{setup.model.name} has changed since this run began, and LoRA or KL needs it as it was")
    if start.step > setup.config.steps:
        raise SelfcastError(
            f"{folder.path} is at step {start.step} already: raise --steps or --epochs, or choose another --out"
        )
    return start


def _require_same_on_all_ranks(setup: Setup) -> None:
    own = dict(flatten(setup.config.model_dump())) | setup.fingerprints | {"precision": str(setup.dtype)}
    first, *others = ranks.gather(lambda: own)
    for rank, other in enumerate(others, 1):
        if changed := differences(first, other):
            raise SelfcastError(f"rank {rank} was given another run than rank 0: {'; '.join(changed)}")


def _require_same_as_stored(setup: Setup, folder: RunFolder) -> None:
    """Refuse to continue a run as something else. One that has not made a step has nothing to lose."""
    if not folder.has_trained:
        return
    config, (before, stored) = setup.config, folder.read_settings()
    changed = [name for name, digest in setup.fingerprints.items() if stored.get(name, digest) != digest]
    causes = differences(fixed_settings(before), fixed_settings(config))
    if not causes and (splits := [name for name in changed if name not in _EDITS]):
        why = " with eval.every" if bool(before.eval.every) != bool(config.eval.every) else ""
        causes = [*(f"the {split} problems have changed{why}" for split in splits), *_changed_rows(setup, folder)]
    run = quote(str(folder.path))
    onwards = f"To train on from its weights, use `selfcast export {run} --precision fp32 --out DIR` as --model"
    if causes:
        raise SelfcastError(f"{folder.path} holds another run: {'; '.join(causes)}. Choose another --out. {onwards}")
    if edits := "; ".join(_EDITS[name] for name in changed):
        if not config.checkpoint.accept_edits:
            raise SelfcastError(
                f"since {folder.path} began, {edits}, so its figures would no longer compare. To go on all the same, "
                f"add --set checkpoint.accept_edits=true. {onwards} with another --out"
            )
        log.warning(f"Going on, though {edits}. Figures from before and after may not compare.")


def _changed_rows(setup: Setup, folder: RunFolder) -> list[str]:
    """What is now left out, and the first rows that were trained on and now read otherwise."""
    training, held_out = setup.splits.training, setup.splits.held_out
    trained = {record["source"]: record for record in islice(folder.stored_rollouts(), _RECORDS_COMPARED)}
    now = {problem.source: problem for problem in training if problem.source in trained}
    withheld = {problem.source for problem in held_out}

    def change(source: str, record: Mapping[str, str]) -> str | None:
        if source not in now:
            return f"{source} was trained on and is now {'held out' if source in withheld else 'not among them'}"
        pairs = {"answer": (record["gold"], now[source].answer), "text": (record["problem"], now[source].text)}
        for name, (before, after) in pairs.items():
            if before != after:
                start = max(0, sum(takewhile(bool, map(eq, before, after))) - 20)  # Show the place where they part.
                return f"the {name} of {source} had {before[start:]!r:.80} and now has {after[start:]!r:.80}"
        return None

    return [
        f"there are now {len(training):,} to train on and {len(held_out):,} held out",
        *(f"{finding.count:,} left out as {finding}" for finding in training.findings.values()),
        *islice(filter(None, (change(*item) for item in trained.items())), 3),
    ]

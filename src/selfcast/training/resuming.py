"""Taking a run folder for all ranks, and finding where its run stands."""

from contextlib import ExitStack
from pathlib import Path

from selfcast.config.loading import flatten
from selfcast.distributed import ranks
from selfcast.errors import SelfcastError
from selfcast.models.files import model_digest
from selfcast.runs.checkpoints import load_checkpoint, newest_checkpoint, require_shared
from selfcast.runs.folder import RunFolder
from selfcast.runs.records import differences
from selfcast.training.progress import Progress
from selfcast.training.setup import Setup


def claim_run(setup: Setup, folder: RunFolder, held: ExitStack) -> tuple[Path | None, Progress]:
    """The checkpoint to resume from, if any, and its progress. The folder is ours until `held` closes."""
    _require_same_run(setup)
    ranks.lead(lambda: held.enter_context(folder.claimed()))
    require_shared(folder.path)
    ranks.lead(lambda: folder.check_resumable(setup.config, setup.splits.fingerprints))
    checkpoint = newest_checkpoint(folder.checkpoints)
    if not checkpoint and folder.final.exists():
        raise SelfcastError(
            f"{folder.path} holds a trained model but no checkpoint to resume from: choose another --out"
        )
    base = ranks.lead(lambda: model_digest(setup.model)) if setup.config.lora.rank or setup.config.loss.kl else None
    progress = Progress.restore(load_checkpoint(checkpoint)) if checkpoint else Progress(base_digest=base)
    if progress.base_digest != base:
        raise SelfcastError(f"{setup.model.name} has changed since this run began, and LoRA or KL needs it as it was")
    if progress.step > setup.config.steps:
        raise SelfcastError(f"{folder.path} is at step {progress.step} already: raise --steps or choose another --out")
    return checkpoint, progress


def _require_same_run(setup: Setup) -> None:
    own = dict(flatten(setup.config.model_dump())) | setup.splits.fingerprints | {"precision": str(setup.dtype)}
    first, *others = ranks.gather(lambda: own)
    for rank, other in enumerate(others, 1):
        if changed := differences(first, other):
            raise SelfcastError(f"rank {rank} was given another run than rank 0: {'; '.join(changed)}")

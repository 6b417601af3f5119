"""Checkpoints: one safetensors file each, so that loading one runs no code."""

import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from selfcast.errors import SelfcastError
from selfcast.runs.atomic import atomically, remove

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoint:
    progress: Mapping[str, Any]
    tensors: Mapping[str, Tensor]


def save_checkpoint(folder: Path, step: int, checkpoint: Checkpoint, keep: int) -> None:
    path = folder / f"step-{step:06d}.safetensors"
    with atomically(path) as partial:
        tensors = {name: tensor.contiguous() for name, tensor in checkpoint.tensors.items()}
        save_file(tensors, partial, {"progress": json.dumps(checkpoint.progress)})
    saved = _saved(folder)
    for old in [*saved[: saved.index(path) + 1][:-keep], *folder.glob(".*.partial")]:
        remove(old)


def load_newest_checkpoint(folder: Path) -> Checkpoint | None:
    saved = _saved(folder)
    for path in reversed(saved):
        try:
            with safe_open(path, "pt") as file:
                names = file.keys()
                return Checkpoint(json.loads(file.metadata()["progress"]), {key: file.get_tensor(key) for key in names})
        except (SafetensorError, OSError, ValueError) as error:
            log.warning(f"The checkpoint {path} is damaged ({error}).")
    if saved:
        raise SelfcastError(f"no checkpoint in {folder} can be read: remove them to train from the start")
    return None


def _saved(folder: Path) -> list[Path]:
    return sorted(folder.glob("step-*.safetensors"), key=lambda path: (len(path.name), path.name))

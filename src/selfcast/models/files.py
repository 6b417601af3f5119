"""A model's files, in a folder or on the hub, and a digest that tells it from other models."""

import json
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path

import torch
from safetensors import safe_open
from transformers.utils import cached_file

from selfcast.errors import SelfcastError, explained
from selfcast.models.description import ModelDescription

_ROWS = 16  # of each matrix, evenly spaced


def model_file(model: str, name: str) -> Path | None:
    try:
        path = Path(model) / name if Path(model).is_dir() else Path(cached_file(model, name))
    except OSError:
        return None
    return path if path.is_file() else None


def model_digest(model: ModelDescription) -> str:
    """Of the chat template and a sample of every weight. Moving, resharding or saving in bf16 leaves it as it is."""
    with explained(f"cannot read the weights of {model.name}", Exception):
        samples = {
            name: sha256(sample.bfloat16().float().numpy().tobytes()).hexdigest()
            for file in _weight_files(model.name)
            for name, sample in _samples(file)
        }
    return sha256(json.dumps([samples, model.tokenizer.chat_template], sort_keys=True).encode()).hexdigest()


def _weight_files(model: str) -> list[Path]:
    for whole in ("model.safetensors", "pytorch_model.bin"):
        if file := model_file(model, whole):
            return [file]
        if index := model_file(model, f"{whole}.index.json"):
            return [
                Path(cached_file(model, name)) for name in set(json.loads(index.read_bytes())["weight_map"].values())
            ]
    raise SelfcastError(f"cannot find the weights of {model}")


def _samples(file: Path) -> Iterator[tuple[str, torch.Tensor]]:
    """Both kinds of file are mapped, so only the sampled rows are read."""
    if file.suffix == ".bin":
        yield from ((name, _rows(one)) for name, one in torch.load(file, "cpu", mmap=True, weights_only=True).items())
        return
    with safe_open(file, "pt") as tensors:
        names = tensors.keys()
        yield from ((name, _rows(tensors.get_tensor(name))) for name in names)


def _rows(tensor: torch.Tensor) -> torch.Tensor:
    rows = tensor.flatten(0, -2) if tensor.dim() > 1 else tensor.reshape(1, -1)
    return rows[:: max(1, len(rows) // _ROWS)]

"""Randomly initialised models of real shapes, made without a network."""

import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

from selfcast.checkup.random_model import write_random_model

_QWEN3 = {
    "model_type": "qwen3",
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151_936,
}
_SMOL = {
    "model_type": "llama",
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "hidden_size": 576,
    "intermediate_size": 1536,
}
SHAPES: dict[str, dict[str, Any]] = {
    "qwen3-0.6b": _QWEN3 | {"hidden_size": 1024, "intermediate_size": 3072},
    "qwen3-1.7b": _QWEN3 | {"hidden_size": 2048, "intermediate_size": 6144},
    "tiny": _QWEN3 | {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 24_000},
    "135m-large-vocabulary": _SMOL | {"num_hidden_layers": 30, "vocab_size": 150_000},
    "135m-three-layers": _SMOL | {"num_hidden_layers": 3, "vocab_size": 24_000},
}


def make_random_model(shape: str, folder: Path, mean_length: int) -> str:
    return write_random_model(SHAPES[shape], folder, mean_length)


def random_words(count: int) -> Callable[[str], str]:
    """A prompt function that turns each question into its own `count` words of such a model."""
    return lambda question: " ".join(
        f"w{token}" for token in random.Random(question).choices(range(10_000, 20_000), k=count)
    )

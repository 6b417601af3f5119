"""The instant forecast's head, as a file in its model's folder."""

from pathlib import Path

from safetensors.numpy import save_file

from selfcast.method.instant import Head

FORMAT_VERSION = 1
_NAME = "forecaster.head"  # safetensors; but vLLM would load a *.safetensors file as the model's weights


def save_head(head: Head, model_folder: Path) -> None:
    save_file(vars(head), model_folder / _NAME, {"format": str(FORMAT_VERSION)})

"""Finding the split for a purpose: among a folder's files, or on the hub."""

import logging
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

from selfcast.errors import SelfcastError, explained
from selfcast.tasks.data.benchmarks import Hub
from selfcast.tasks.data.files import SUFFIXES, Row, file_kind

log = logging.getLogger(__name__)

Purpose = Literal["training", "evaluation"]
SPLITS = {"training": ("train",), "evaluation": ("test", "validation", "valid", "val", "dev", "eval")}
_NOT_DATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")


def _pick_split(present: Iterable[str], purpose: Purpose) -> str | None:
    return next((split for split in SPLITS[purpose] if split in present), None)


def files_of(folder: Path, purpose: Purpose, split: str | None) -> list[Path]:
    """All its data files; but if their names tell of several splits, those of one split."""
    words = {
        path: set(re.split(r"[\W_]", str(path.relative_to(folder)).lower()))
        for path in sorted(folder.rglob("*"))
        if path.is_file() and file_kind(path) in SUFFIXES and path.name not in _NOT_DATA
        if not any(part.startswith(".") for part in path.relative_to(folder).parts)
    }
    present = set().union(*words.values())
    named = {min(own) for names in words.values() if (own := names & {*SPLITS["training"], *SPLITS["evaluation"]})}
    if not split and len(named) > 1:
        if not (split := _pick_split(present, purpose)):
            raise SelfcastError(
                f"{folder} has the splits {', '.join(sorted(named))}: name a file, or set dataset.split"
            )
        log.info(f"Using the {split} files of {folder} for {purpose}.")
    files = [path for path in words if not split or split.lower() in words[path]]
    if not files:
        raise SelfcastError(f"{folder} has no data files{f' with {split} in their names' if split else ''}")
    return files


def hub_split(hub: Hub, purpose: Purpose, remedy: str = "") -> tuple[str, Any]:
    """The split's name, and its `datasets.Dataset`."""
    from datasets import load_dataset

    with explained(f"cannot load {hub.name} from the Hugging Face hub{remedy}", Exception):
        splits = load_dataset(hub.name, hub.subset)
    split = hub.split or _pick_split(splits, purpose) or (next(iter(splits)) if len(splits) == 1 else None)
    if split not in splits:
        setting = "split" if purpose == "training" else "eval_split"
        raise SelfcastError(
            f"{hub.name} has the splits {', '.join(splits)}: choose one with --set dataset.{setting}=NAME"
        )
    return str(split), splits[split]


def hub_rows(hub: Hub, purpose: Purpose, remedy: str = "") -> Iterator[Row]:
    split, rows = hub_split(hub, purpose, remedy)
    return (Row(f"{hub.name} {split} row {number}", values) for number, values in enumerate(rows, 1))


def download(address: str, remedy: str) -> Path:
    from datasets import DownloadManager

    with explained(f"cannot fetch {address}{remedy}", Exception):
        return Path(DownloadManager().download(address))

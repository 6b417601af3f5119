"""Saving a run's forecaster with its model."""

from collections.abc import Sequence
from pathlib import Path

from selfcast.method.instant import Head
from selfcast.models.description import describe_model
from selfcast.models.files import model_digest
from selfcast.rollouts.conditions import conditions_of
from selfcast.runs.folder import Metrics
from selfcast.runs.head_file import FILE_NAME, SavedForecaster, write_forecaster
from selfcast.training.setup import Setup

_LOOKED_AT = 256  # problems, for the commonest grader


def save_forecaster(model_folder: Path, setup: Setup, head: Head | None, history: Sequence[Metrics]) -> None:
    """For every method, once the folder holds the whole model. It reads only those files, so one rank can call it."""
    config, problems = setup.config, setup.splits.training
    forecaster = SavedForecaster(
        conditions_of(config, setup.prompter, problems[:: max(1, len(problems) // _LOOKED_AT)]),
        head,
        model_digest(describe_model(str(model_folder))),
        written_steps=sum("meta_reward" in metrics for metrics in history),
        trust_at=config.instant.trust_at,
    )
    write_forecaster(forecaster, model_folder / FILE_NAME)

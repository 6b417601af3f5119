"""What a run records, and where."""

from typing import Annotated

from pydantic import Field

from selfcast.config.section import Section


class RecordsConfig(Section):
    rollouts_share: Annotated[float, Field(ge=0, le=1)] = 1.0
    """The share of problems whose solutions and forecasts are stored with their text."""
    tensorboard: bool = False
    """Also write the metrics for TensorBoard, to `tensorboard/` in the run folder."""
    wandb_project: Annotated[str, Field(min_length=1)] | None = None
    """Also send the metrics and the config to this Weights & Biases project. Unset: nothing is sent."""

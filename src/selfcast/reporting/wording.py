"""Figures as people read them."""

from collections.abc import Sequence
from statistics import fmean

from selfcast.evaluation.estimates import Estimate
from selfcast.reporting.seeds import plus_minus

_GLUE = "\N{NO-BREAK SPACE}"
_COUNTS = (1e9, " billion"), (1e6, " million"), (1e3, "k"), (1, "")
_TIMES = (3600, " h"), (60, " min"), (1, " s")


def count(*seeds: float) -> str:
    return _scaled(seeds, *next((unit for unit in _COUNTS if fmean(seeds) >= unit[0]), _COUNTS[-1]))


def duration(*seeds: float) -> str:
    return _scaled(seeds, *next((unit for unit in _TIMES if fmean(seeds) >= 5 * unit[0]), _TIMES[-1]))


def percent(*seeds: float) -> str:
    return _scaled(seeds, 0.01, "%")


def with_interval(share: Estimate) -> str:
    return f"{share.value:.0%} ({100 * share.low:.0f}{_GLUE}to{_GLUE}{100 * share.high:.0f})"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _scaled(seeds: Sequence[float], size: float, unit: str) -> str:
    figure = plus_minus(seeds, 1 / size, digits=1 if size != 1 or 0 < fmean(seeds) < 1 else 0)
    figure = figure.replace(" ±", f"{unit} ±") if unit in ("k", "%") else figure
    return figure.replace("± ", f"±{_GLUE}") + unit.replace(" ", _GLUE)

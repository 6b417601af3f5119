"""From verdicts to figures: an evaluation's results, and the comparison of two."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import fmean

from selfcast.errors import SelfcastError
from selfcast.evaluation.estimates import Estimate, mean_difference, mean_of, mean_score, pass_at_k, sign_flip_p_value
from selfcast.runs.evaluation_folder import EvaluationFolder, sampling_settings
from selfcast.runs.records import Record, differences
from selfcast.tasks.data.benchmarks import SUITES

log = logging.getLogger(__name__)


def summarise(verdicts: Sequence[Record]) -> Record:
    samples = len(verdicts[0]["correct"])
    sizes = sorted({samples, *(1 << power for power in range(samples.bit_length()))})
    scores = {f"pass@{k}": [pass_at_k(samples, sum(one["correct"]), k) for one in verdicts] for k in sizes}
    if samples > 1 and all(one["majority"] is not None for one in verdicts):
        scores["majority"] = [one["majority"] for one in verdicts]
    return {
        "problems": len(verdicts),
        **{name: asdict(mean_score(values)) for name, values in scores.items()},
        "mean_length": fmean(length for one in verdicts for length in one["tokens"]),
        "cut_off_share": fmean(cut_off for one in verdicts for cut_off in one["cut_off"]),
        "ungraded": sum(one["graded"].count(False) for one in verdicts),
    }


def means(summaries: Mapping[str, Record]) -> dict[str, Record]:
    """Over each suite that is complete, and over all data sets. Each data set counts once, whatever its size."""
    groups = {suite: list(names) for suite, names in SUITES.items() if names.keys() <= summaries.keys()}
    if len(summaries) > 1 and not any(len(names) == len(summaries) for names in groups.values()):
        groups["all"] = list(summaries)
    return {
        group: {
            figure: asdict(mean_of([Estimate(**summaries[name][figure]) for name in names]))
            for figure in summaries[names[0]]
            if all(isinstance(summaries[name].get(figure), dict) and "low" in summaries[name][figure] for name in names)
        }
        for group, names in groups.items()
    }


def compare(first: str | Path, second: str | Path) -> Record:
    """The second evaluation's pass@1 less the first's, on the problems that both have."""
    folders = [EvaluationFolder(Path(path).expanduser()) for path in (first, second)]
    configs = [folder.config() for folder in folders]
    for difference in differences(*(sampling_settings(config, "model", "seed") for config in configs)):
        log.warning(f"More than the model differs: {difference}.")
    names = [folder.results()["datasets"] for folder in folders]
    samples, compared = min(config.samples for config in configs), {}
    for name in filter(names[1].__contains__, names[0]):
        before, after = (
            {(one["id"], one["gold"], one["grader"]): fmean(one["correct"]) for one in folder.verdicts(name)}
            for folder in folders
        )
        shared = [key for key in before if key in after]
        if len(shared) < max(len(before), len(after)):
            log.warning(f"Only {len(shared):,} problems of {name} are in both, with the same answer and grader.")
        if changes := [after[key] - before[key] for key in shared]:
            compared[name] = {
                "problems": len(shared),
                "first": asdict(mean_score([before[key] for key in shared])),
                "second": asdict(mean_score([after[key] for key in shared])),
                "difference": asdict(mean_difference(changes, samples)),
                "p_value": sign_flip_p_value(changes),
            }
    if not compared:
        raise SelfcastError(f"{first} and {second} have no problem in common")
    return {"first": str(first), "second": str(second), "datasets": compared, "means": means(compared)}

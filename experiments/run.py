"""Tunes and runs each method, one process at a time: `python -m experiments.run STAGE`. It resumes where it stopped."""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path
from statistics import fmean
from typing import Any

from selfcast.config.loading import load_config
from selfcast.runs.folder import RunFolder

HERE = Path(__file__).parent
SEEDS, TUNING_SEED = (0, 1, 2), 100
Settings = dict[str, Any]

_RATES = [{"lr": 1e-5}, {"lr": 2e-5}]
CANDIDATES: dict[str, list[Settings]] = {
    "grpo": [*_RATES, {"lr": 4e-5}, {"problems_per_step": 6}, {"problems_per_step": 3}],
    "dapo": _RATES,
    "mapr": [*_RATES, {"lr": 4e-5}],
    "mapr-efficient": _RATES,
    "selfcast": [*_RATES, {"instant.signal": 0.6}],
}
_TUNING = {"seed": TUNING_SEED, "dataset.seed": TUNING_SEED, "eval.every": 8, "eval.problems": 256}
_TIE = 0.01
# Cheaper steps: more of them, within GRPO's tokens, and with as many evaluations.
_LONGER = {"steps": 36, "eval.every": 6}
_SHORTER = {"steps": 12, "eval.every": 2}  # by then DAPO has spent far more tokens than GRPO does in all
# Does a smaller batch save as much without any forecast? What does selfcast do untuned?
CONTROLS: dict[str, tuple[str, Settings]] = {
    "grpo-half-batch": ("grpo", {"problems_per_step": 6}),
    "selfcast-default": ("selfcast", {"instant.signal": 1.0}),
}
_SVAMP_PROBLEMS = 500
USELESS = ("unpredictable", "all_easy", "all_impossible")


def selfcast(*arguments: object, settings: Settings) -> None:
    assignments = [part for key, value in settings.items() for part in ("--set", f"{key}={value}")]
    subprocess.run([sys.executable, "-m", "selfcast", *map(str, arguments), *assignments], check=True)


def is_finished(folder: Path) -> bool:
    """A finished run has lost its weights, which take 2 GB. Remove its folder to run it with other settings."""
    run = RunFolder(folder)
    steps = [line["step"] for line in run.read_metrics()]
    return bool(steps) and steps[-1] == load_config(folder / "config.toml").steps and not run.checkpoints.exists()


def train(folder: Path, recipe: str, settings: Settings, svamp: Path | None = None) -> None:
    if is_finished(folder):
        return
    run = RunFolder(folder)
    selfcast("train", HERE / recipe, "--out", folder, settings=settings)
    if svamp:
        config = load_config(folder / "config.toml")
        same = {"temperature": 0, "max_new_tokens": config.max_new_tokens, "reward.grader": config.reward.grader}
        selfcast(
            "eval", run.final, "--data", svamp, "--limit", _SVAMP_PROBLEMS, "--out", folder / "svamp", settings=same
        )
    shutil.rmtree(run.final)
    shutil.rmtree(run.checkpoints)


def tuning_folder(out: Path, method: str, candidate: Settings) -> Path:
    return out / "tuning" / "-".join([method, *(f"{key}={value}" for key, value in candidate.items())])


def tuning_score(folder: Path) -> tuple[float, int]:
    """The mean of the last two evaluations, and the tokens spent."""
    evaluations = [line for line in RunFolder(folder).read_metrics() if "eval_accuracy" in line]
    return fmean(line["eval_accuracy"] for line in evaluations[-2:]), evaluations[-1]["generated_tokens"]


def tuned(out: Path, method: str) -> Settings:
    """The cheapest candidate within a point of the most accurate."""
    scores = []
    for candidate in CANDIDATES[method]:
        folder = tuning_folder(out, method, candidate)
        train(folder, "arithmetic.toml", {"method": method, **_TUNING, **candidate})
        scores.append((*tuning_score(folder), candidate))
    best = max(accuracy for accuracy, _, _ in scores)
    return min((score for score in scores if score[0] >= best - _TIE), key=lambda score: score[1])[2]


def overhead(out: Path) -> None:
    """The weights hardly move and there is no opening, so that both methods sample the same."""
    for reward in USELESS:
        for method in ("grpo", "selfcast"):
            settings = {"method": method, "steps": 8, "lr": 1e-9, "eval.every": 0, "instant.opening_steps": 0}
            settings["reward.function"] = f"{HERE / 'rewards.py'}:{reward}"
            train(out / "overhead" / f"{method}-{reward}", "arithmetic.toml", settings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=["tuning", "arithmetic", "words", "overhead"])
    parser.add_argument("--out", type=Path, default=Path("runs/experiments"))
    parser.add_argument("--methods", nargs="+", choices=[*CANDIDATES, *CONTROLS])
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    parser.add_argument("--mawps", type=Path, help="for words: MAWPS's problems")
    parser.add_argument("--svamp", type=Path, help="for words: SVAMP's problems")
    options = parser.parse_args()
    if options.stage == "overhead":
        overhead(options.out)
        return
    words = options.stage == "words"
    if words and not (options.mawps and options.svamp):
        parser.error("words needs --mawps and --svamp")
    methods = options.methods or (["grpo", "selfcast"] if words else [*CANDIDATES, *CONTROLS])
    chosen = {}
    for name in methods:
        method, changes = CONTROLS.get(name, (name, {}))
        chosen[name] = {"method": method, **tuned(options.out, method), **changes}
        if method == "dapo":
            chosen[name] |= _SHORTER
        elif changes or method == "selfcast":
            chosen[name] |= _LONGER | ({"eval.every": _LONGER["steps"] // 2} if words else {})
    # Seed by seed, so that a machine's slow spell does not fall on one method.
    for seed in options.seeds if options.stage != "tuning" else ():
        for name, settings in chosen.items():
            data = {"data": options.mawps} if words else {}
            folder = options.out / options.stage / f"{name}-{seed}"
            train(folder, f"{options.stage}.toml", settings | data | {"seed": seed}, options.svamp if words else None)


if __name__ == "__main__":
    main()

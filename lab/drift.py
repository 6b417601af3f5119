"""`python -m lab.drift`: whether the settings under which the sampler differs from the learner cost accuracy."""

import numpy as np

from lab.comparisons import BASELINE, OURS, TOKENS, Knobs, lab_run
from lab.running import curves
from lab.summary import margins_of, on_grid

_SETTINGS = {"sampler.carry_steps": 3, "sampler.ahead": True, "sampler.rounded": True}
_NONE = {name: type(value)() for name, value in _SETTINGS.items()} | {"eval.every": 36}
_SEEDS, _TOKENS = 4, TOKENS // 2

if __name__ == "__main__":
    pairs = [(method, seed) for seed in range(_SEEDS) for method in (OURS, BASELINE)]
    changes = [{}, *({name: value} for name, value in _SETTINGS.items())]
    runs = [lab_run("chains", name, Knobs(), seed, _TOKENS, _NONE | own) for name, seed in pairs for own in changes]
    # Each run's mean accuracy in the second half of its budget.
    accuracies = on_grid(curves(runs), "eval_reward", _TOKENS)
    scores = 100 * accuracies[:, accuracies.shape[1] // 2 :].mean(1).reshape(len(pairs), -1)
    gains = scores[:, 1:] - scores[:, :1]
    print(f"without them: {np.round(scores[:, 0], 1)}")
    for name, own, margin in zip(_SETTINGS, gains.T, margins_of(gains), strict=True):
        print(f"{name}: {own.mean():+.1f} ± {margin:.1f} points, from {np.round(own, 1)}")

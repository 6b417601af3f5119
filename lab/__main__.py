"""`python -m lab`: pretrain the small models, compare the methods on them, and print the figures. It resumes."""

import argparse

from lab import real
from lab.comparisons import TOKENS, compare, hard_cases, rivals
from lab.pretraining import build
from lab.running import HOME, curves, workers
from lab.summary import plot, table
from lab.tasks import TASKS

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=["chains", "mazes"], help=f"any of {', '.join(TASKS)}")
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=TOKENS, help="how many each run on a generated task generates")
    parser.add_argument("--hard-cases", action="store_true", help="also the settings where a forecast could do harm")
    parser.add_argument("--mawps", metavar="FILE", help="also SmolLM2-135M on this file of word problems")
    options = parser.parse_args()
    if unknown := set(options.tasks) - TASKS.keys():
        parser.error(f"there is no task {min(unknown)}")
    if min(options.seeds, options.tokens) < 1:
        parser.error("--seeds and --tokens must be at least 1")
    needed = {*options.tasks, *(["chains", "mazes"] if options.hard_cases else [])}
    missing = [task for task in sorted(needed) if not (HOME / task / "model/model.safetensors").exists()]
    list(workers().map(build, missing, [HOME / task for task in missing]))

    main = {task: compare(task, rivals(task), options.seeds, options.tokens) for task in options.tasks}
    comparisons = main | (hard_cases(seeds=2, tokens=options.tokens) if options.hard_cases else {})
    if options.mawps:
        comparisons["MAWPS"] = real.compare(options.mawps, seeds=3)
    curves(run for comparison in comparisons.values() for runs in comparison.values() for run in runs)
    for title, comparison in comparisons.items():
        print(table(title, comparison))
    plot(main, HOME / "tokens.png")
    print(f"The plot is {HOME / 'tokens.png'}.")

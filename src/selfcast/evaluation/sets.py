"""The problems of an evaluation, under the names and ids that its folder knows them by."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

from selfcast import progress
from selfcast.config.evaluation import EvaluationConfig
from selfcast.config.reward import Grader
from selfcast.tasks.data.checks import checked, report, why_ungradable
from selfcast.tasks.data.dataset import Dataset
from selfcast.tasks.data.sources import Source, distinct_names
from selfcast.tasks.data.splits import require_graders
from selfcast.tasks.grading.verdict import Rubric
from selfcast.tasks.problem import Problem


@dataclass(frozen=True)
class EvaluationSet:
    name: str
    source: Source
    problems: Dataset
    default_grader: Grader | None = None

    @cached_property
    def index_of(self) -> dict[str, int]:
        """An id is a problem's digest and a count, since repeats stay in: published scores include them."""
        seen: Counter[int] = Counter()
        indices = {}
        for index, key in enumerate(self.problems.entries["key"].tolist()):
            seen[key] += 1
            indices[f"{key:016x}-{seen[key]}"] = index
        return indices

    def asked(self, key: str) -> Problem:
        return self.with_answer_format(self.problems[self.index_of[key]])

    def with_answer_format(self, problem: Problem) -> Problem:
        """The prompt asks for the answer as it did in training, even if only a function rewards it now."""
        if problem.rubric or not self.default_grader:
            return problem
        return problem.replaced(rubric=Rubric(self.default_grader))


@progress.logged("reading the data")
def load_sets(config: EvaluationConfig, sources: Sequence[Source]) -> list[EvaluationSet]:
    dataset = config.dataset.model_copy(update={"eval_split": config.dataset.eval_split or config.dataset.split})
    grader = None if config.reward.grader else config.default_grader
    sets, plays = [], bool(config.tools.environment)
    for source, name in zip(sources, distinct_names(sources), strict=True):
        stream = islice(source.problems("evaluation", dataset, config.reward, config.limit, plays), config.limit)
        problems = report(checked((as_trained(problem, grader) for problem in stream), config.reward), name)
        require_graders(problems)
        sets.append(EvaluationSet(name, source, problems, grader))
    return sets


def as_trained(problem: Problem, grader: Grader | None) -> Problem:
    """The problem gets the grader that the model was trained with, unless its kind or its gold needs another."""
    own = problem.rubric.grader if problem.rubric else None
    if not grader or own == grader or own not in ("math", "last-number"):
        return problem
    if not problem.answer:  # `forecast` and `solve` need none.
        return problem.graded_by(grader)
    if grader == "choice" and not (len(problem.answer) == 1 and "A" <= problem.answer <= "Z"):
        return problem
    regraded = problem.graded_by(grader)
    return problem if why_ungradable(regraded) else regraded

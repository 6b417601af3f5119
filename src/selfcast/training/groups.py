"""A problem's samples. They stay together in one object from sampling to the update, never found by position."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from selfcast.learning.examples import Example
from selfcast.method.advantages import group_advantages, has_signal
from selfcast.method.cloning import ScoredForecast
from selfcast.method.forecast_reward import Outcome
from selfcast.sampling.protocol import Completion
from selfcast.tasks.problem import Problem
from selfcast.tasks.rewards import Judgement


@dataclass(frozen=True)
class Samples:
    """The completions of one prompt, and their rewards."""

    prompt: list[int]
    completions: list[Completion]
    rewards: list[float | None]

    @property
    def has_signal(self) -> bool:
        return has_signal(self.rewards)

    @property
    def tokens(self) -> int:
        return sum(len(completion.tokens) for completion in self.completions)

    def examples(self, scale_by_std: bool) -> Iterator[Example]:
        """An ungraded sample yields none, so it leaves the loss and its denominator alike."""
        for sample, advantage in zip(self.completions, group_advantages(self.rewards, scale_by_std), strict=True):
            if advantage is not None:
                yield Example(self.prompt, sample.tokens, advantage, sample.inserted, sample.allowed, sample.logprobs)


@dataclass(frozen=True)
class Solutions(Samples):
    texts: list[str]
    judgements: list[Judgement]


@dataclass(frozen=True)
class Forecasts(Samples):
    scored: list[ScoredForecast]
    outcome: Outcome


@dataclass
class Group:
    place: int  # in the stream of problems
    problem: Problem
    solutions: Solutions
    forecasts: Forecasts | None = None
    kept: bool = True  # False if dynamic sampling discarded it

    @property
    def samples(self) -> list[Samples]:
        return [self.solutions, self.forecasts] if self.forecasts else [self.solutions]

    def record(self) -> dict[str, Any]:
        solutions = self.solutions
        return {
            "problem": self.problem.text,
            "gold": self.problem.answer,
            "source": self.problem.source,
            "kept": self.kept,
            "solutions": [
                {"text": text, "tokens": len(sample.tokens), "stop": sample.stop, **vars(judgement), "reward": reward}
                for text, sample, judgement, reward in zip(
                    solutions.texts, solutions.completions, solutions.judgements, solutions.rewards, strict=True
                )
            ],
            "forecasts": [asdict(scored) for scored in self.forecasts.scored] if self.forecasts else [],
        }

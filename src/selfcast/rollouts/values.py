"""The values that flow through a step. Each stage makes new ones, and none changes what it is given."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import isclose
from typing import TYPE_CHECKING, Any, Literal

from selfcast.rewards.conventions import Attempt
from selfcast.tasks.problem import Problem
from selfcast.tools.turns import Turn, as_messages

if TYPE_CHECKING:
    from selfcast.sampling.protocol import Stretch


@dataclass(frozen=True)
class Plan:
    """What to sample for one problem."""

    group: int  # The id of the group. It also fixes the rollouts' random numbers.
    problem: Problem
    rollouts: int
    budget: int | None = None  # A rollout is stopped after so many tokens. None is the run's limit.
    hints: tuple[str, ...] = ()
    index: int = 0  # The problem's place in its data set.
    prompt: Sequence[int] = ()  # Token ids. Without any, it is the problem's usual prompt, with the hints.
    note: Any = None  # Whatever the selector wants to find again with the outcome.


@dataclass(frozen=True)
class Trajectory:
    """One rollout."""

    group: int
    prompt: Sequence[int]
    tokens: Sequence[int]  # They include the end token, if there was one.
    text: str  # With tools, it is the model's last turn.
    # "length" is the run's limit, "cutoff" a plan's smaller budget, and "loop" a passage that it kept repeating.
    stop: Literal["end", "length", "cutoff", "loop"]
    logprobs: Sequence[float] = ()  # The sampler's, for each token.
    inserted: frozenset[int] = frozenset()  # The model did not choose the tokens at these places: they carry no loss.
    allowed: Mapping[int, bytes] = field(default_factory=dict)  # By place, the grammar's restriction on a token.
    versions: Sequence[Stretch] = ()  # Which weights sampled each stretch of tokens.
    reward: float | None = None  # None means ungraded.
    rewards: Mapping[str, float | None] = field(default_factory=dict)  # Each reward function's own value, by name.
    correct: bool | None = None  # None means that the reward does not tell.
    answer: str | None = None  # What the grader took for the final answer.
    fault: str | None = None  # The kind of failure that left it ungraded.
    reason: str | None = None  # Why it is ungraded, or wrong without a comparison.
    extras: Mapping[str, Any] = field(default_factory=dict)  # Whatever else the reward functions said of it.
    turns: Sequence[Turn] | None = None  # With tools, these are the model's turns and the tools' results.
    observation: str = ""  # It is what an environment's `reset` added to the problem.

    def attempt(self, problem: Problem, opening: str) -> Attempt:
        """The rollout as the rewards see it. `opening` is what the problem's prompt wrote of the reply."""
        turns = self.turns or ()
        opening = next((turn.opening for turn in reversed(turns) if turn.role == "assistant"), opening)
        return Attempt(
            problem, self.text, list(self.tokens), self.stop != "end", self.group, opening, as_messages(turns)
        )

    @property
    def conversation(self) -> dict[str, Any]:
        """What a record holds of it besides, if it had tools."""
        turns = {} if self.turns is None else {"turns": [turn.record for turn in self.turns]}
        return {**turns, **({"observation": self.observation} if self.observation else {})}

    @property
    def generated(self) -> int:
        """How many of its tokens are not tools' results."""
        return len(self.tokens) - (len(self.inserted) if self.turns else 0)

    @property
    def written(self) -> str:
        """All that the model wrote."""
        return "\n".join(turn.text for turn in self.turns if turn.role == "assistant") if self.turns else self.text


@dataclass(frozen=True)
class Group:
    """A plan, and the rollouts that came of it."""

    plan: Plan
    trajectories: Sequence[Trajectory] = ()

    @property
    def id(self) -> int:
        return self.plan.group

    @property
    def graded(self) -> list[Trajectory]:
        return [one for one in self.trajectories if one.reward is not None]

    @property
    def rewards(self) -> list[float]:
        """The rewards of the graded rollouts."""
        return [one.reward for one in self.trajectories if one.reward is not None]

    @property
    def has_signal(self) -> bool:
        """Whether its rewards differ."""
        rewards = self.rewards
        return bool(rewards) and not isclose(min(rewards), max(rewards), rel_tol=1e-12, abs_tol=1e-12)

    @property
    def tokens(self) -> int:
        return sum(one.generated for one in self.trajectories)

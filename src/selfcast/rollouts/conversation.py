"""One rollout of several turns: the model writes, tools answer, and the model goes on."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice

from selfcast.interruption import interruptible
from selfcast.rewards.conventions import Attempt
from selfcast.rewards.faults import Fault
from selfcast.rewards.scores import Score
from selfcast.rollouts.requests import Requests
from selfcast.rollouts.values import Plan, Trajectory
from selfcast.sampling.protocol import Completion, Request
from selfcast.tools.prompting import ToolPrompter
from selfcast.tools.seat import BrokenError
from selfcast.tools.turns import Call, Turn

_FEWEST_TOKENS = 32  # No result is cut to fewer.


class Conversation:
    """It holds a seat of the toolbox until `leave`. The user's code runs elsewhere, until `pending` is done."""

    def __init__(self, plan: Plan, prompter: ToolPrompter, requests: Requests) -> None:
        self._plan, self._prompter, self._requests = plan, prompter, requests
        self.request, self._completion = Request((), 1, 0, ()), Completion((), (), "end")
        self._toolbox, self._seat = prompter.toolbox, prompter.toolbox.take(plan.problem)
        self._turns: list[Turn] = []
        self._results: list[Turn] = []
        self._outcome, self._is_out_of_turns, self._has_ended = Score(), False, False
        self._observation, self._opening, self._turn_start = "", "", 0
        self._start(self._reset)

    def begin(self, place: int) -> bool:
        """Wait for the environment's `reset`. Returns whether there is a `request` for this `place` in the group."""
        self.pending.result()
        if self._observation:
            problem = self._plan.problem.replaced(text=self._plan.problem.text + self._observation)
            self._plan = replace(self._plan, problem=problem, prompt=())
        request, self._opening = self._requests.request(self._plan), self._prompter.reply_opening(self._plan.problem)
        self.request = replace(request, samples=1, seed=(*request.seed, place), has_turns=True)
        if self._observation and (size := len(self.request.prompt)) > (
            most := self._prompter.longest(self._requests.context)
        ):
            message = (
                f"the environment's reset made a prompt of {size:,} tokens, where {most:,} fit (prompt.max_tokens)"
            )
            self._outcome = Score(fault=Fault("raised", message, "a long prompt"))
        return not self._outcome.fault

    def take_turn(self, completion: Completion) -> bool:
        """Returns whether the turn has calls, which are then under way."""
        before, own = completion.tokens[: self._turn_start], completion.tokens[self._turn_start :]
        text, self._completion = self._requests.sampling.up_to_stop(self._prompter.decode(list(own))), completion
        turn, calls = self._prompter.read(self._plan.problem, (*self.request.prompt, *before), own, self._opening, text)
        self._turns.append(turn)
        if not calls or completion.stop != "end":
            return False
        self._is_out_of_turns = len(self._said) == self._toolbox.config.max_turns
        if not self._is_out_of_turns:
            self._start(partial(self._answer, calls))
        return not self._is_out_of_turns

    def take_results(self) -> list[int]:
        """The tokens that lead to the next turn. There are none if the rollout ends here."""
        self.pending.result()
        if self._outcome.fault:
            return []
        written = self._completion.tokens
        share = (
            3 * (self._requests.sampling.limit - len(written)) // (4 * len(self._results))
        )  # A quarter of the room is for the reply.
        most = min(self._toolbox.config.result_tokens, max(_FEWEST_TOKENS, share))
        for result in self._results:
            text = self._prompter.shortened(result.text, most)
            self._turns.append(replace(result, text=text, error=result.error or text != result.text))
        tokens, self._opening = self._prompter.results(written[-1], self._turns[-len(self._results) :])
        self._turn_start = len(written) + len(tokens)
        if self._turn_start < self.request.max_tokens:
            return tokens
        self._completion = replace(self._completion, stop="length")
        return []

    def end(self) -> None:
        """Ask the environment for its reward, while the other rollouts go on."""
        if not self._outcome.fault:
            self._start(self._score)
        self._has_ended = True

    @property
    def is_concluded(self) -> bool:
        return self.pending.done() and (self._has_ended or bool(self._outcome.fault))

    def concluded(self) -> tuple[Trajectory, Attempt]:
        """Wait for the environment's reward. Returns the rollout, and the same as the rewards see it."""
        self.pending.result()
        last, fault = self._said[-1] if self._said else Turn("assistant", ""), self._outcome.fault
        trajectory = self._requests.trajectory(self._plan, self.request, self._completion)
        trajectory = replace(
            trajectory,
            text=last.text,
            stop="length" if self._is_out_of_turns else trajectory.stop,
            turns=tuple(self._turns),
            observation=self._observation,
            fault=fault.kind if fault else None,
            reason=fault.message if fault else None,
        )
        attempt = trajectory.attempt(self._plan.problem, "")
        return trajectory, replace(attempt, environment=self._seat.environment, outcome=self._outcome)

    def give_up(self) -> None:
        if not self.pending.done():
            self._seat.give_up()

    def leave(self) -> None:
        wait([self.pending])
        self._toolbox.give_back(self._seat)

    @property
    def _said(self) -> list[Turn]:
        return [turn for turn in self._turns if turn.role == "assistant"]

    def _start(self, work: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                work()
            except BrokenError as error:
                self._outcome = Score(fault=error.fault)

        self.pending = self._toolbox.start(guarded)

    def _reset(self) -> None:
        self._observation = self._seat.reset(self._toolbox.row(self._plan.problem))

    def _answer(self, calls: Sequence[Call]) -> None:
        self._results = self._seat.answer(calls)

    def _score(self) -> None:
        self._outcome = self._seat.score()


@contextmanager
def conversations(
    plans: Sequence[Plan], prompter: ToolPrompter, requests: Requests
) -> Iterator[list[list[Conversation]]]:
    """A group for each plan. However the block ends, no call is still waited for."""
    opened: list[Conversation] = []
    try:
        with interruptible():
            opened += (Conversation(plan, prompter, requests) for plan in plans for _ in range(plan.rollouts))
            in_order = iter(opened)
            yield [list(islice(in_order, plan.rollouts)) for plan in plans]
    finally:
        for one in opened:
            one.give_up()
        for one in reversed(opened):  # The next batch then gets the environments in the same order.
            one.leave()

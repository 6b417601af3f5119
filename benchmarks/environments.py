"""Environments in TRL's convention, so that both trainers run the same code."""

import asyncio
import time

CALLS, SECONDS = 2, 0.2
DONE = "Arrived."


class _Counting:
    def reset(self, **_: object) -> None:
        self._calls = 0

    def _result(self) -> str:
        self._calls += 1
        return DONE if self._calls == CALLS else "Not there yet."


class Plain(_Counting):
    def advance(self, steps: int) -> str:
        """Move towards the goal.

        Args:
            steps: How far to move.
        """
        time.sleep(SECONDS)
        return self._result()


class Async(_Counting):
    async def advance(self, steps: int) -> str:
        """Move towards the goal.

        Args:
            steps: How far to move.
        """
        await asyncio.sleep(SECONDS)
        return self._result()

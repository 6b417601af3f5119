"""One sampler made of every rank's own."""

from collections.abc import Sequence

from selfcast.distributed import ranks
from selfcast.interruption import interruptible
from selfcast.models.distribution import Distribution
from selfcast.models.hardware import memory_explained
from selfcast.sampling.protocol import Completion, Request, Sampler


class SpreadSampler:
    """All ranks ask for the same requests and get all the completions. A request's samples stay on one rank."""

    def __init__(self, own: Sampler) -> None:
        self._own = own

    def sync(self) -> None:
        self._own.sync()

    def release(self) -> None:
        self._own.release()

    def generate(self, requests: Sequence[Request], distribution: Distribution) -> list[list[Completion]]:
        def generate_own(share: list[Request]) -> list[list[Completion]]:
            with interruptible(), memory_explained():
                return self._own.generate(share, distribution)

        if not requests:
            return []
        self.sync()
        return ranks.spread(
            generate_own, requests, [len(one.prompt) + one.samples * one.max_tokens for one in requests]
        )

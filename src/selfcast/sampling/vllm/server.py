"""A vLLM server that the user runs, shared by all ranks."""

import math
import shutil
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from uuid import uuid4

from safetensors import SafetensorError

from selfcast.config.sampler import SamplerConfig
from selfcast.distributed import ranks
from selfcast.errors import SelfcastError, explained
from selfcast.models.policy import Policy
from selfcast.sampling.vllm.client import RESUME, Client, Exchange, Refused
from selfcast.sampling.vllm.sampler import Drawn, Job, Output
from selfcast.sampling.vllm.server_checks import check_model, read_settings
from selfcast.sampling.vllm.weights import drained, weights_for, write_weights

_FRESH = "default"  # A server starts with weights of this label.
_NOT_FINITE = -9999  # A server sends this for a log-probability that JSON cannot hold.
_EVENT_TOKENS = 64  # An event for every token would keep the server's HTTP process busy.


@dataclass
class _OpenJob:
    exchange: Exchange
    delay: int  # A job that is not streamed is read after so many steps.
    divisible: bool
    unread: deque[Drawn] = field(default_factory=deque)
    ended: bool = False


class ServerEngine:
    """The server runs ahead at its own pace, and a step reads one token of each job. So what has been read at any
    point does not depend on timing. What has not been read when the weights change is dropped.

    Each handover gets a label that no other has, and the server says which label every token was sampled under.
    """

    def __init__(self, client: Client, policy: Policy, config: SamplerConfig, longest: int, scratch: Path) -> None:
        self._client, self._policy, self._longest, self._concurrency = client, policy, longest, config.concurrency
        self._folder = Path(config.weights_folder or scratch).expanduser().resolve()
        self._own_folder = not config.weights_folder  # Only in our own folder may a killed run's files be removed.
        self._label: str | None = None
        self._version = policy.version  # The learner may have moved on while the server samples.
        self._jobs: dict[int, _OpenJob] = {}
        self._untied = ranks.lead(self._inspect)

    def add(self, number: int, job: Job) -> None:
        settings = job.settings | {"stream_interval": _EVENT_TOKENS}
        body = {"token_ids": job.prompt, "sampling_params": settings, "stream": job.divisible}
        delay = 0 if job.divisible else settings["max_tokens"]
        self._jobs[number] = _OpenJob(self._client.send("/inference/v1/generate", body), delay, job.divisible)

    def step(self) -> list[Output]:
        outputs = []
        for number, job in list(islice(self._jobs.items(), self._concurrency)):
            if job.delay:
                job.delay -= 1
                continue
            while not (job.unread or job.ended):
                self._receive(job)
            tokens = [job.unread.popleft() for _ in range(1 if job.divisible and job.unread else len(job.unread))]
            outputs.append(Output(number, tokens, job.ended and not job.unread))
            if outputs[-1].last:
                del self._jobs[number]
        return outputs

    def drop(self, numbers: Collection[int]) -> None:
        for number in self._jobs.keys() & numbers:
            self._jobs.pop(number).exchange.close()

    def load(self, changed: bool) -> bool:
        if ranks.lead(self._was_restarted):
            ranks.gather(self._require_idle)
            self._untied = ranks.lead(self._inspect)  # A restarted server may have other options.
        elif self._label and not changed:
            return False
        self.drop(list(self._jobs))
        self._label, label = None, ranks.lead(lambda: f"selfcast-{uuid4().hex}")
        folder = self._folder / label  # The name is new, so no cache of a network file system has old files for it.
        try:
            ranks.gather(partial(self._write, folder))
            ranks.lead(partial(self._reload, folder))
        finally:
            if ranks.is_leader():
                shutil.rmtree(self._folder if self._own_folder else folder, ignore_errors=True)
        self._label, self._version = label, self._policy.version
        return True

    def release(self) -> None:
        """The server has memory of its own."""

    def _inspect(self) -> bool:
        return check_model(self._client.name, read_settings(self._client), self._policy.description, self._longest)

    def _was_restarted(self) -> bool:
        if not self._label:
            return False
        label: str = self._client.call("/weight_info")["weight_version"]
        if label not in (self._label, _FRESH):
            raise SelfcastError(f"another run has taken {self._client.name}: give each its own, {RESUME}")
        return label == _FRESH

    def _require_idle(self) -> None:
        """Only a job's last event has the label, so an open job may have had tokens from the restarted server."""
        if self._jobs:
            raise self._stale()

    def _write(self, folder: Path) -> None:
        with drained(weights_for(self._policy, self._untied)) as weights:
            if ranks.is_leader():
                with explained(f"cannot write weights to {folder.parent}", OSError, SafetensorError):
                    write_weights(weights, folder)

    def _reload(self, folder: Path) -> None:
        call = self._client.call
        # If loading fails midway, no run takes this label for its own.
        call("/update_weight_version", {"new_version": f"loading {folder.name}"})
        try:
            call("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})
        except Refused as error:
            raise SelfcastError(
                f"{self._client.name} cannot load weights from {folder.parent}. It must see that folder at the same "
                f"path (set sampler.weights_folder), and serve this model. It said: {error.reason}"
            ) from None
        if not call("/reset_prefix_cache?reset_running_requests=true", {})["success"]:
            raise SelfcastError(f"{self._client.name} kept the keys and values of old weights: restart it, {RESUME}")
        if call("/weight_info")["weight_version"] != f"loading {folder.name}":
            raise self._stale()
        call("/update_weight_version", {"new_version": folder.name})

    def _receive(self, job: _OpenJob) -> None:
        try:
            answer = self._client.receive(job.exchange)
        except Refused as error:
            raise SelfcastError(f"{str(error).rstrip('.')}. Its log has the cause; {RESUME}") from None
        if answer is None:  # The connection broke midway, and a new job goes on from here.
            job.ended = True
            return
        [choice] = answer["choices"]
        if reason := choice["finish_reason"]:
            if reason not in ("stop", "length"):
                raise SelfcastError(f"{self._client.name} broke off a rollout: start it again, {RESUME}")
            if {span["version"] for span in choice.get("weight_versions") or ()} != {self._label}:
                raise self._stale()
            job.ended = True
        for one in choice["logprobs"]["content"]:
            logprob = one["logprob"] if one["logprob"] > _NOT_FINITE else math.nan
            job.unread.append(Drawn(one["token_id"], logprob, self._version))

    def _stale(self) -> SelfcastError:
        return SelfcastError(
            f"{self._client.name} no longer has this run's weights: it was restarted, or another run uses it. "
            f"Leave it to this run, {RESUME}"
        )

"""A vLLM server that the user runs, shared by all ranks."""

import math
import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

from safetensors import SafetensorError

from selfcast.distributed import ranks
from selfcast.errors import SelfcastError, explained
from selfcast.models.policy import Policy
from selfcast.sampling.vllm.client import RESUME, Client, Refused
from selfcast.sampling.vllm.sampler import Job, Output
from selfcast.sampling.vllm.server_checks import check_model, read_settings
from selfcast.sampling.vllm.weights import drained, weights_for, write_weights

_FRESH = "default"  # the label of the weights that a server starts with
_NOT_FINITE = -9999  # what a server sends for such a log-probability, which JSON cannot hold


class ServerEngine:
    """Each handover gets a label that no other has, and the server says which label every token was sampled under."""

    def __init__(self, client: Client, policy: Policy, longest: int, chosen_folder: str | None, scratch: Path) -> None:
        self._client, self._policy, self._longest = client, policy, longest
        self._folder = Path(chosen_folder or scratch).expanduser().resolve()
        self._own_folder = not chosen_folder  # then what a killed run left in it goes too
        self._label: str | None = None
        self._untied = ranks.lead(self._inspect)

    def run(self, jobs: Sequence[Job]) -> list[Output]:
        bodies = [{"token_ids": job.prompt, "sampling_params": job.settings} for job in jobs]
        try:
            return self._client.call_each("/inference/v1/generate", bodies, self._output)
        except Refused as error:
            raise SelfcastError(f"{str(error).rstrip('.')}. Its log has the cause; {RESUME}") from None

    def load(self, changed: bool) -> None:
        if ranks.lead(self._was_restarted):
            self._untied = ranks.lead(self._inspect)  # its options may be others now
        elif self._label and not changed:
            return
        self._label, label = None, ranks.lead(lambda: f"selfcast-{uuid4().hex}")
        folder = self._folder / label  # a new name, so that no cache of a network file system has old files for it
        try:
            ranks.gather(partial(self._write, folder))
            ranks.lead(partial(self._reload, folder))
        finally:
            if ranks.is_leader():
                shutil.rmtree(self._folder if self._own_folder else folder, ignore_errors=True)
        self._label = label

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

    def _write(self, folder: Path) -> None:
        with drained(weights_for(self._policy, self._untied)) as weights:
            if ranks.is_leader():
                with explained(f"cannot write weights to {folder.parent}", OSError, SafetensorError):
                    write_weights(weights, folder)

    def _reload(self, folder: Path) -> None:
        call = self._client.call
        call("/update_weight_version", {"new_version": f"loading {folder.name}"})  # nobody's, should this fail midway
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

    def _output(self, answer: Any) -> Output:
        [choice] = answer["choices"]
        if choice["finish_reason"] not in ("stop", "length"):
            raise SelfcastError(f"{self._client.name} broke off a sample: start it again, {RESUME}")
        if {span["version"] for span in choice.get("weight_versions") or ()} != {self._label}:
            raise self._stale()
        tokens = choice["logprobs"]["content"]
        return [(one["token_id"], one["logprob"] if one["logprob"] > _NOT_FINITE else math.nan) for one in tokens]

    def _stale(self) -> SelfcastError:
        return SelfcastError(
            f"{self._client.name} no longer has this run's weights: it was restarted, or another run uses it. "
            f"Leave it to this run, {RESUME}"
        )

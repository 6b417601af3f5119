"""A whole vLLM engine in each training process."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist

from selfcast.config.sampler import SamplerConfig
from selfcast.distributed import ranks
from selfcast.distributed.environment import LOOPBACK
from selfcast.errors import SelfcastError, explained
from selfcast.models.policy import Policy
from selfcast.sampling.vllm.sampler import Job, Output
from selfcast.sampling.vllm.weights import UNTIED, drained, weights_for

_DEFAULTS = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",  # engines never talk to each other, so this holds on many hosts too
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
}
# On CPU, vLLM crashes when it splits the prompt of a request that has a seed.
_ON_CPU = {"enforce_eager": True, "hf_overrides": UNTIED, "enable_chunked_prefill": False}
CPU_CACHE_BYTES = 1 << 30  # small, as it stays during the update
_SPARE_TOKENS = 512  # the cache has whole blocks, and keeps one back
_RELOAD_LOG = "vllm.model_executor.model_loader.reload.inplace"


class LocalEngine:
    def __init__(self, llm: Any, policy: Policy) -> None:
        self._llm, self._policy = llm, policy
        self._asleep = False

    def run(self, jobs: Sequence[Job]) -> list[Output]:
        prompts = [{"prompt_token_ids": job.prompt} for job in jobs]
        with explained("vLLM failed to sample", ValueError):
            results = self._llm.generate(prompts, [_parameters(**job.settings) for job in jobs], use_tqdm=False)
        samples = (result.outputs[0] for result in results)
        return [list(zip(sample.token_ids, sample.logprobs.logprobs, strict=True)) for sample in samples]

    def load(self, changed: bool) -> None:
        if not (changed or self._asleep):
            return
        ranks.gather(self._wake_if_asleep)  # so that all ranks stop if one has to
        ranks.gather(self._reload)

    def release(self) -> None:
        if not self._asleep:
            self._llm.sleep(level=2)  # drops the weights too, which are about to change; frees nothing on CPU
            self._asleep = True

    def close(self) -> None:
        """Stops the worker alone: the engine's own shutdown would destroy the process group, which the ranks need."""
        with suppress(SelfcastError):  # must not hide the error that ends the run
            self._wake_if_asleep()  # so that no memory is unmapped twice
        self._llm.collective_rpc("shutdown")

    def _reload(self) -> None:
        untied = not getattr(self._llm.model_config.hf_config, "tie_word_embeddings", False)
        with (
            drained(weights_for(self._policy, untied)) as weights,
            explained("vLLM cannot take this model's weights", ValueError, KeyError),
            _all_weights_required(),
        ):
            self._llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
        if not self._llm.reset_prefix_cache(reset_running_requests=True):
            raise SelfcastError("vLLM did not drop the keys and values of the old weights")

    def _wake_if_asleep(self) -> None:
        if self._asleep:
            torch.cuda.empty_cache()  # vLLM maps its memory itself, and cannot use what PyTorch keeps
            with explained("vLLM cannot get its memory back (lower sampler.memory_share)", RuntimeError):
                self._llm.wake_up()
            self._asleep = False


@contextmanager
def local_engine(
    policy: Policy, config: SamplerConfig, cache_tokens: int | None, longest: int
) -> Iterator[LocalEngine]:
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    with explained("cannot import vLLM", ImportError, OSError, RuntimeError):
        from vllm import LLM
        from vllm.distributed import parallel_state
        from vllm.platforms import current_platform
    if current_platform.device_type != policy.device.type:
        built = current_platform.device_type or "none of this machine's devices"
        raise SelfcastError(
            f"the model is on {policy.device}, but this vLLM runs on {built}: use sampler.engine=embedded"
        )

    with ExitStack() as stack:
        with _process_settings_kept():
            if not dist.is_initialized():
                os.environ.update(LOOPBACK)
                dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
                stack.callback(parallel_state.destroy_distributed_environment)
            stack.callback(parallel_state.destroy_model_parallel)
            device = torch.cuda.current_device() if policy.device.type == "cuda" else 0
            os.environ.update(RANK=str(dist.get_rank()), LOCAL_RANK=str(device), VLLM_ENABLE_V1_MULTIPROCESSING="0")
            with explained(f"vLLM cannot start with {policy.description.name}", Exception):
                llm = LLM(
                    policy.description.name,
                    dtype=policy.dtype,
                    load_format="dummy",  # the first sync brings the weights
                    max_model_len=longest,
                    distributed_executor_backend="external_launcher",  # joins the process group that exists
                    generation_config="vllm",
                    logprobs_mode="processed_logprobs",
                    structured_outputs_config={"backend": "guidance"},
                    **(_ON_CPU if policy.device.type == "cpu" else {"enforce_eager": config.eager}),
                    **_memory(policy, config.memory_share, cache_tokens, longest),
                )
        yield stack.enter_context(closing(LocalEngine(llm, policy)))


def _memory(policy: Policy, share: float, cache_tokens: int | None, longest: int) -> dict[str, Any]:
    token_bytes = policy.geometry.cache_bytes(policy.dtype)
    settings: dict[str, Any] = {}
    if policy.device.type == "cuda":
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(policy.device)
        if ranks.count() > 1 and not policy.lockstep:  # the learner's gathered weights may stay while vLLM samples
            free -= sum(weight.numel() for weight in policy.trained_model.parameters()) * policy.dtype.itemsize
        settings = {"enable_sleep_mode": True, "gpu_memory_utilization": share * free / total}
    else:
        cache_tokens = cache_tokens or CPU_CACHE_BYTES // max(token_bytes, 4096)
    if cache_tokens:
        settings["kv_cache_memory_bytes"] = max(cache_tokens, longest + _SPARE_TOKENS) * token_bytes
    return settings


def _parameters(structured_outputs: dict[str, str] | None = None, **settings: Any) -> Any:
    from vllm.sampling_params import SamplingParams, StructuredOutputsParams

    grammar = StructuredOutputsParams(**structured_outputs) if structured_outputs else None
    return SamplingParams(structured_outputs=grammar, flat_logprobs=True, **settings)


@contextmanager
def _process_settings_kept() -> Iterator[None]:
    """Starting vLLM sets variables such as LD_PRELOAD, which graders would inherit, and takes over the threads."""
    variables, threads, set_threads = dict(os.environ), torch.get_num_threads(), torch.set_num_threads
    try:
        yield
    finally:
        for name in os.environ.keys() | variables.keys():
            if name not in variables and not name.startswith("VLLM_"):
                del os.environ[name]
        os.environ.update(variables)
        torch.set_num_threads = set_threads
        set_threads(threads)


@contextmanager
def _all_weights_required() -> Iterator[None]:
    """vLLM only logs that it got no value for a weight, and would sample with noise in its place."""

    def refuse(record: logging.LogRecord) -> bool:
        if "not loaded" in record.msg:
            raise ValueError(record.getMessage())
        return True

    logger = logging.getLogger(_RELOAD_LOG)
    logger.setLevel(logging.WARNING)
    logger.addFilter(refuse)
    try:
        yield
    finally:
        logger.removeFilter(refuse)

"""A whole vLLM engine in each training process."""

import gc
import logging
import os
import signal
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist

from selfcast.config.sampler import SamplerConfig
from selfcast.distributed import ranks
from selfcast.distributed.environment import LOOPBACK
from selfcast.errors import SelfcastError, explained
from selfcast.interruption import handling_signals
from selfcast.models.policy import Policy
from selfcast.sampling.vllm.sampler import Drawn, Job, Output
from selfcast.sampling.vllm.weights import UNTIED, drained, weights_for

_DEFAULTS = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",  # Engines never talk to each other, so this holds on many hosts too.
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
}
# On CPU, vLLM crashes when it splits the prompt of a request that has a seed.
_ON_CPU = {"enforce_eager": True, "hf_overrides": UNTIED, "enable_chunked_prefill": False}
CPU_CACHE_BYTES = 1 << 30  # The cache is small, as it stays during the update.
_SPARE_TOKENS = 512  # The cache has whole blocks, and keeps one back.
_LLVM = "llvmlite.binding.ffi"  # On CPU, vLLM looks into every module as it starts, and fails on this one.
_KERNEL_VARIABLE = "_TORCHINDUCTOR_PYOBJECT_TENSOR_DATA_PTR"  # PyTorch sets it whenever vLLM loads a compiled kernel.
_RELOAD_LOG = "vllm.model_executor.model_loader.reload.inplace"


class LocalEngine:
    """vLLM keeps its jobs through a change of weights, with their random generators, and reads their text again."""

    def __init__(self, llm: Any, policy: Policy, threads: int) -> None:
        """PyTorch has so many `threads` from `load` until `release`."""
        self._llm, self._engine, self._policy = llm, llm.llm_engine, policy
        self._threads, self._usual_threads = threads, torch.get_num_threads()
        self._asleep = False

    def add(self, number: int, job: Job) -> None:
        prompt = {"type": "token", "prompt_token_ids": job.prompt}
        with _signals_held(), explained("vLLM failed to sample", ValueError):
            self._engine.add_request(str(number), prompt, _parameters(**job.settings))

    def step(self) -> list[Output]:
        try:
            with _signals_held(), explained("vLLM failed to sample", ValueError):
                results = self._engine.step()
        except Exception:
            # The prefix cache lists blocks before they are computed.
            self._llm.reset_prefix_cache(reset_running_requests=True)
            raise
        return [Output(int(result.request_id), _drawn(result.outputs[0]), last=True) for result in results]

    def drop(self, numbers: Collection[int]) -> None:
        self._engine.abort_request(list(map(str, numbers)))

    def load(self, changed: bool) -> bool:
        if changed or self._asleep:
            ranks.gather(self._wake_if_asleep)  # If one rank fails to wake, all stop.
            ranks.gather(self._reload)
            torch.set_num_threads(self._threads)
        return False

    def release(self) -> None:
        torch.set_num_threads(self._usual_threads)
        if not self._asleep:
            # Level 2 drops the weights too, which are about to change. On CPU it frees nothing.
            self._llm.sleep(level=2, mode="keep")
            self._asleep = True

    def close(self) -> None:
        """Stops the engine's parts one by one: its own shutdown would destroy the process group that the ranks need."""
        torch.set_num_threads(self._usual_threads)
        with suppress(SelfcastError):  # This must not hide the error that ends the run.
            self._wake_if_asleep()  # Otherwise its memory would be unmapped twice.
        self._engine.engine_core.engine_core.structured_output_manager.clear_backend()
        self._engine.renderer.shutdown()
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
        self._engine.set_weight_version(str(self._policy.version))

    def _wake_if_asleep(self) -> None:
        if self._asleep:
            torch.cuda.empty_cache()  # vLLM maps its memory itself, and cannot use what PyTorch keeps.
            with explained("vLLM cannot get its memory back (lower sampler.memory_share)", RuntimeError):
                self._llm.wake_up()
            self._asleep = False


@contextmanager
def local_engine(
    policy: Policy, device: torch.device, config: SamplerConfig, cache_tokens: int | None, longest: int
) -> Iterator[LocalEngine]:
    with ExitStack() as stack:
        if not gc.get_freeze_count():
            stack.callback(gc.unfreeze)  # vLLM hides all existing objects from the garbage collector.
        stack.callback(_restore, {_KERNEL_VARIABLE: os.environ.get(_KERNEL_VARIABLE)})
        before = dict(os.environ)
        try:
            llm, threads = _start(policy, device, config, cache_tokens, longest, stack)
        finally:
            stack.callback(_restore, _changed_since(before))
        yield stack.enter_context(closing(LocalEngine(llm, policy, threads)))


def _start(
    policy: Policy,
    device: torch.device,
    config: SamplerConfig,
    cache_tokens: int | None,
    longest: int,
    stack: ExitStack,
) -> tuple[Any, int]:
    """The engine, and how many threads PyTorch should have while it samples."""
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    with explained("cannot import vLLM", ImportError, OSError, RuntimeError):
        from tqdm import tqdm  # type: ignore[import-untyped]
        from vllm import LLM
        from vllm.distributed import parallel_state
        from vllm.platforms import current_platform
    if current_platform.device_type != device.type:
        built = current_platform.device_type or "none of this machine's devices"
        raise SelfcastError(f"the model is on {device}, but this vLLM runs on {built}: use sampler.engine=embedded")

    stack.callback(setattr, tqdm, "monitor_interval", tqdm.monitor_interval)
    tqdm.monitor_interval = 0  # Otherwise vLLM's hidden progress bars start a thread that never ends.
    threads = torch.get_num_threads()
    with _process_settings_kept():
        if not dist.is_initialized():
            os.environ.update(LOOPBACK)
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            stack.callback(parallel_state.destroy_distributed_environment)
        stack.callback(parallel_state.destroy_model_parallel)
        index = torch.cuda.current_device() if device.type == "cuda" else 0
        os.environ.update(RANK=str(dist.get_rank()), LOCAL_RANK=str(index), VLLM_ENABLE_V1_MULTIPROCESSING="0")
        with _hidden(_LLVM), explained(f"vLLM cannot start with {policy.description.name}", Exception):
            llm = LLM(
                policy.description.whole_model,
                dtype=policy.dtype,
                load_format="dummy",  # The first poll brings the weights.
                max_model_len=longest,
                distributed_executor_backend="external_launcher",  # It joins the existing process group.
                generation_config="vllm",
                logprobs_mode="processed_logprobs",
                structured_outputs_config={"backend": "guidance"},
                **(_ON_CPU if device.type == "cpu" else {"enforce_eager": config.eager}),
                **_memory(policy, device, config.memory_share, cache_tokens, longest),
            )
        # On a GPU it has gone down to one, since idle threads spin and slow its scheduler.
        return llm, torch.get_num_threads() if device.type == "cuda" else threads


@contextmanager
def _hidden(module: str) -> Iterator[None]:
    hidden = {module: sys.modules.pop(module)} if module in sys.modules else {}
    try:
        yield
    finally:
        sys.modules.update(hidden)


def _memory(
    policy: Policy, device: torch.device, share: float, cache_tokens: int | None, longest: int
) -> dict[str, Any]:
    token_bytes = policy.geometry.cache_bytes(policy.dtype)
    settings: dict[str, Any] = {}
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
        # The learner's gathered weights may stay while vLLM samples.
        if ranks.count() > 1 and policy.masters and not policy.lockstep:
            free -= sum(weight.numel() for weight in policy.trained_model.parameters()) * policy.dtype.itemsize
        settings = {"enable_sleep_mode": True, "gpu_memory_utilization": share * free / total}
    else:
        cache_tokens = cache_tokens or CPU_CACHE_BYTES // max(token_bytes, 4096)
    if cache_tokens:
        settings["kv_cache_memory_bytes"] = max(cache_tokens, longest + _SPARE_TOKENS) * token_bytes
    return settings


def _parameters(structured_outputs: dict[str, str] | None = None, **settings: Any) -> Any:
    from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

    grammar = StructuredOutputsParams(**structured_outputs) if structured_outputs else None
    final = RequestOutputKind.FINAL_ONLY
    return SamplingParams(structured_outputs=grammar, flat_logprobs=True, output_kind=final, **settings)


def _drawn(output: Any) -> list[Drawn]:
    tokens, logprobs = output.token_ids, output.logprobs.logprobs
    return [
        Drawn(tokens[at], logprobs[at], int(span.version))
        for span in output.weight_versions
        for at in range(span.start, span.end)
    ]


@contextmanager
def _signals_held() -> Iterator[None]:
    """Ctrl-C waits for the end of this block, since vLLM's scheduler and worker would disagree if cut short."""
    received: list[int] = []
    try:
        with handling_signals(received.append):
            yield
    finally:
        if received:
            signal.raise_signal(received[0])


@contextmanager
def _process_settings_kept() -> Iterator[None]:
    """Starting vLLM sets variables such as LD_PRELOAD, which graders would inherit, and takes over the threads."""
    before, threads, set_threads = dict(os.environ), torch.get_num_threads(), torch.set_num_threads
    try:
        yield
    finally:
        _restore({name: value for name, value in _changed_since(before).items() if not name.startswith("VLLM_")})
        torch.set_num_threads = set_threads
        set_threads(threads)


def _changed_since(before: Mapping[str, str]) -> dict[str, str | None]:
    """The earlier value of each environment variable that differs now."""
    return {name: before.get(name) for name in {*before, *os.environ} if before.get(name) != os.environ.get(name)}


def _restore(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextmanager
def _all_weights_required() -> Iterator[None]:
    """vLLM only logs that it got no value for a weight, and would sample with noise in its place."""

    def refuse(record: logging.LogRecord) -> bool:
        if "not loaded" in record.msg:
            raise ValueError(record.getMessage())
        return True

    logger = logging.getLogger(_RELOAD_LOG)
    level = logger.level
    logger.setLevel(logging.WARNING)
    logger.addFilter(refuse)
    try:
        yield
    finally:
        logger.removeFilter(refuse)
        logger.setLevel(level)

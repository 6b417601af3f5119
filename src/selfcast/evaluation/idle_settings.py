"""Evaluation shares its sections of settings with training. A setting that would have no effect is refused."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from selfcast.config.evaluation import EndpointConfig, EvaluationConfig
from selfcast.config.loading import flatten
from selfcast.config.sampler import SamplerConfig
from selfcast.config.schema import ComputeConfig
from selfcast.errors import SelfcastError
from selfcast.tasks.data.sources import Source

_OF_ENGINE = {
    "vllm": "memory_share eager",
    "vllm-server": "url weights_folder concurrency timeout_seconds retries",
}


def refuse_idle(
    given: Mapping[str, Any], config: EvaluationConfig, sources: Sequence[Source], stored: EvaluationConfig | None
) -> None:
    """A setting may spell out its default. It may also repeat what the folder has, so that any command resumes."""
    now, usual, before = (
        dict(flatten(one.model_dump())) if one else {}
        for one in (config, EvaluationConfig(model="-", data=["-"], out="-"), stored)
    )
    keys = (key for key, _ in flatten(given) if now.get(key) not in (usual.get(key), before.get(key, usual.get(key))))
    chosen = {".".join(key.split(".")[:2]) for key in keys}  # A setting may itself be a table.
    causes = {
        key: f"{key} has no effect, as {reason}"
        for prefix, names, reason in _idle(config, sources)
        for name in names.split()
        if (key := prefix + name) in chosen
    }
    if causes:
        raise SelfcastError(f"{'; '.join(causes.values())}. Leave {'them' if len(causes) > 1 else 'it'} unset")


def _idle(config: EvaluationConfig, sources: Sequence[Source]) -> Iterator[tuple[str, str, str]]:
    """Yields a section's prefix, the names of settings in it, and why they have no effect."""
    reward, engine = config.reward, config.sampler.engine
    yield "prompt.", "forecast", "an evaluation asks for no forecasts"
    yield "reward.", "overlong_tokens", "that penalty is for training"
    yield "sampler.", "rounded", "an evaluation is always exact"
    yield "compute.", "micro_batch_tokens reshard", "an evaluation trains nothing"
    if not (reward.uses_functions or config.tools.environment):
        yield "reward.", "judge timeout_seconds concurrency threaded", "there is no reward.function"
        if reward.correct_at != 1:
            yield "reward.", "correct_at", "the grader says what is right, and gives that 1"
    if not reward.uses_grader:
        yield "reward.", "grader", 'reward.function does not list "grader"'
    if reward.grader:
        yield "", "default_grader", "reward.grader is set"
    for owner, names in _OF_ENGINE.items():
        if engine != owner:
            yield "sampler.", names, f"sampler.engine is not {owner}"
    if engine == "vllm-server":
        yield "compute.", "cache_tokens", "the server has its own cache"
    if config.endpoint.url:
        yield "sampler.", " ".join(SamplerConfig.model_fields), "the endpoint samples (see the `endpoint` section)"
        yield "compute.", " ".join(ComputeConfig.model_fields), "the endpoint samples (see the `endpoint` section)"
        yield "", "stop_loops", "an endpoint sends only finished responses"
        yield "prompt.", "max_tokens", "only the endpoint has the tokenizer"
    else:
        yield "endpoint.", " ".join(EndpointConfig.model_fields), "there is no --endpoint"
    if config.dataset.eval_split and config.dataset.split != config.dataset.eval_split:
        yield "dataset.", "split", "dataset.eval_split is set"
    if not any(source.generated for source in sources):
        yield "dataset.", "seed", "it only generates `arithmetic` here (--seed fixes the sampling)"
    if all(source.generated for source in sources):
        yield "dataset.", "problem_column answer_column answer_is decimal_comma", "`arithmetic` is generated"
    if not any(source.hub for source in sources):
        yield "dataset.", "subset", "no --data is a data set on the hub"

"""Everything that can be checked and prepared before the weights are loaded."""

import math
from dataclasses import dataclass

import torch

from selfcast.config.in_memory import StandIn
from selfcast.config.inference import Conditions
from selfcast.config.loading import load_config
from selfcast.config.schema import Config
from selfcast.distributed.environment import local_count, process_count
from selfcast.errors import SelfcastError
from selfcast.forecasts.file import decided
from selfcast.forecasts.writing import ForecastWriter
from selfcast.models.description import ModelDescription, describe_loaded, describe_model
from selfcast.models.distribution import Distribution
from selfcast.models.hardware import pick_device, pick_dtype
from selfcast.models.loaded import LoadedModel
from selfcast.progress import with_progress
from selfcast.rewards.judge import Judge
from selfcast.runs.starting_model import START, starting_model
from selfcast.sampling.engines import chosen_engine
from selfcast.tasks.data.checks import report, without_overlong
from selfcast.tasks.data.dataset import Dataset
from selfcast.tasks.data.splits import Splits
from selfcast.tasks.problem import Problem
from selfcast.tasks.prompts import Prompter
from selfcast.tools.prompting import make_prompter
from selfcast.tools.toolbox import Toolbox
from selfcast.training.defaults import adapted
from selfcast.training.memory import Machine, Sizes, estimate
from selfcast.training.plugins import Plugins

_SPARE_TOKENS = 256  # This leaves room for hints, and for a problem that takes more tokens in the forecast prompt.
_LOOKED_AT = 256  # So many problems tell which grader is the commonest.


@dataclass(frozen=True)
class Setup:
    config: Config
    model: ModelDescription
    prompter: Prompter
    splits: Splits
    device: torch.device
    dtype: torch.dtype
    longest: int  # No prompt and its budget have more tokens.
    conditions: Conditions  # They are saved with the model, so that it is later asked as it was trained.
    writer: ForecastWriter
    judge: Judge
    plugins: Plugins
    toolbox: Toolbox | None
    loaded: LoadedModel | None = None  # Its copy, which `model` describes, is written when the run is claimed.

    @property
    def fingerprints(self) -> dict[str, str]:
        """Digests of all that a resume must find unchanged, other than the settings."""
        code = {"reward code": self.judge.fingerprint, "plug-in code": self.plugins.fingerprint}
        code["tool code"] = self.toolbox.fingerprint if self.toolbox else None
        return self.splits.fingerprints | {name: digest for name, digest in code.items() if digest}

    def overview(self, hardware: str | None = None) -> str:
        """`hardware` stands in for this machine's, in a plan for another."""
        prompts = "the chat template" if self.prompter.chat else "plain prompts"
        lora = f", LoRA of rank {self.config.lora.rank}" if self.config.lora.rank else ""
        device = f"{process_count()} ranks of {self.device.type}" if process_count() > 1 else self.device
        hardware = hardware or f"{device} in {str(self.dtype).removeprefix('torch.')}"
        training, held_out = self.splits.training, self.splits.held_out
        return (
            f"{self.config.method} on {len(training):,} problems{_by_set(training)}, "
            f"{len(held_out):,} held out{_by_set(held_out)}; "
            f"{self.config.model} with {prompts}{lora}, on {hardware}"
        )


def prepare(config: Config, splits: Splits, judge: Judge, plugins: Plugins, toolbox: Toolbox | None = None) -> Setup:
    device = pick_device(config.compute.device)
    loaded = LoadedModel(config.model) if isinstance(config.model, StandIn) else None
    if loaded:
        model, config = describe_loaded(loaded, config.folder / START), _with_its_lora(config, loaded)
    else:
        model = describe_model(starting_model(config.model, config.folder))
    prompter = make_prompter(model.tokenizer, model.end_tokens, config.prompt, toolbox)
    config = adapted(config, model)
    writer = ForecastWriter(Conditions.of(config), prompter)
    limit, needed, reason = _prompt_limit(config, model, prompter, writer, splits.training[0])

    def fitting(dataset: Dataset, name: str) -> Dataset:
        _require_known_tokens(dataset, model, prompter)
        if toolbox:
            toolbox.require_environments(dataset)
        kept = without_overlong(dataset, lambda problem: len(prompter.solution_prompt(problem)), limit, reason)
        if kept and (emptied := [one for one, size in kept.set_sizes.items() if not size]):
            raise SelfcastError(f"no problem of {emptied[0]} is usable: {reason}")
        return report(kept, name, known=dataset.findings) if dataset else dataset

    training, held_out = fitting(splits.training, "the training data"), fitting(splits.held_out, "the held-out data")
    config = _in_steps(config, len(training))
    dtype, longest = pick_dtype(config.compute.precision, device), limit + needed + _SPARE_TOKENS
    longest = min(longest, model.context_length or longest)
    config = _with_its_engine(config, model, device, dtype, longest)
    conditions = decided(Conditions.of(config), prompter, training[:: max(1, len(training) // _LOOKED_AT)])
    splits = Splits(training, held_out)
    parts = conditions, writer, judge, plugins, toolbox, loaded
    return Setup(config, model, prompter, splits, device, dtype, longest, *parts)


def _by_set(dataset: Dataset) -> str:
    sizes = [f"{size:,} of {name}" for name, size in dataset.set_sizes.items() if name]
    return f" ({', '.join(sizes)})" if sizes else ""


def _with_its_lora(config: Config, loaded: LoadedModel) -> Config:
    """Whoever passes a model with LoRA layers means to train with LoRA, unless the settings give a rank."""
    if "rank" in config.lora.model_fields_set or not (lora := loaded.lora_settings()):
        return config
    return load_config(config, {"lora": lora | config.lora.model_dump(exclude_unset=True)})


def _with_its_engine(
    config: Config, model: ModelDescription, device: torch.device, dtype: torch.dtype, longest: int
) -> Config:
    def training_bytes() -> float:
        machine = Machine.here(device, dtype, process_count(), local_count())
        with_vllm = load_config(config, {"sampler": {"engine": "vllm"}})
        return estimate(with_vllm, Sizes.of(model, config.lora), machine, prompt=1, longest_prompt=1).lasting

    drawn = Distribution.of(config.sampling), Distribution(config.eval.temperature)
    chosen = chosen_engine(config.sampler, model, device, dtype, drawn, longest, training_bytes)
    return load_config(config, {"sampler": chosen})


def _in_steps(config: Config, problems: int) -> Config:
    """From here on, and in the stored config, a run's length is in steps."""
    if not config.epochs:
        return config
    steps = round(config.epochs * problems / config.problems_per_step, 9)  # In floats, 0.1 * 30 is more than 3.
    return load_config(config, {"steps": max(1, math.ceil(steps))})


def _require_known_tokens(dataset: Dataset, model: ModelDescription, prompter: Prompter) -> None:
    """Only the first prompt, for the template's sake, and those that spell an unknown token need tokenising."""
    if spellings := [model.tokenizer.added_tokens_decoder[token].content for token in model.unknown_tokens]:
        for number, problem in enumerate(with_progress(dataset, "checking the prompts' tokens")):
            if not number or any(map(problem.whole_text.__contains__, spellings)):
                model.require_known_tokens(prompter.solution_prompt(problem), f"the prompt of {problem.source}")


def _prompt_limit(
    config: Config, model: ModelDescription, prompter: Prompter, writer: ForecastWriter, example: Problem
) -> tuple[int, int, str]:
    """The most tokens in a solution prompt, the room needed beyond it, and the reason to give for a longer one."""
    needed, remedy = config.max_new_tokens, "max_new_tokens"
    if config.forecast.enabled:
        forecast = writer.prompt(example).tokens
        needed = max(needed, len(forecast) - len(prompter.solution_prompt(example)) + writer.budget)
        remedy += ", forecast.reasoning_tokens or forecast.max_notions"
    if model.context_length is None or model.context_length - needed >= config.prompt.max_tokens:
        return config.prompt.max_tokens, needed, f"prompt longer than prompt.max_tokens = {config.prompt.max_tokens}"
    reason = (
        f"the model's context of {model.context_length} tokens must hold the prompt and {needed} more; lower {remedy}"
    )
    if model.context_length <= needed:
        raise SelfcastError(reason)
    return model.context_length - needed, needed, reason

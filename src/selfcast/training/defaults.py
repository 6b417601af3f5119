"""The defaults that depend on the model: the learning rate, and the limit on a rollout."""

import logging

from selfcast.config.loading import load_config
from selfcast.config.presets import Settings
from selfcast.config.schema import Config
from selfcast.models.description import ModelDescription
from selfcast.models.loading import skeleton
from selfcast.tasks.problem import Problem
from selfcast.tasks.prompts import Prompter
from selfcast.tasks.thinking import MARK, answer_channel, open_thinking, without_closed_thinking

log = logging.getLogger(__name__)

# The rate is a power of the size that joins two known points: 1e-6 for 4B parameters, and 1e-5 for 135M.
_LARGE_MODEL, _LARGE_MODELS_RATE, _EXPONENT, _HIGHEST_RATE = 4e9, 1e-6, 0.75, 2e-5
_LORA_FACTOR = 10
_TOY_MODEL = 5e7  # Smaller models take far higher rates, so no rate is called wrong for them.
_TOO_LOW, _TOO_HIGH = 1 / 8, 15  # These are multiples of the usual rate.
_THINKING_TOKENS = 4096


def adapted(config: Config, description: ModelDescription) -> Config:
    """Fill in `lr` and `max_new_tokens` where they are unset, and warn of a rate that is far from the usual one."""
    parameters, chosen = skeleton(description).num_parameters(), Settings()
    usual = usual_rate(parameters, bool(config.lora.rank))
    size = f"{parameters / 1e9:.1f}B" if parameters >= 1e9 else f"{parameters / 1e6:.3g}M"
    kind = f"{'LoRA on' if config.lora.rank else 'full training of'} a model of {size} parameters"
    if "lr" not in config.model_fields_set:
        chosen["lr"] = usual
        log.info(f"The learning rate is {usual:g}, for {kind}.")
    elif parameters >= _TOY_MODEL and not _TOO_LOW < config.lr / usual < _TOO_HIGH:
        outcome = "learn very slowly" if config.lr < usual else "collapse"
        log.warning(f"lr is {config.lr:g}, but {usual:g} is usual for {kind}. The run may {outcome}: see --lr.")
    if "max_new_tokens" not in config.model_fields_set and _thinks(config, description):
        room = (description.context_length or 2 * _THINKING_TOKENS) // 2  # The other half is for the prompt.
        chosen["max_new_tokens"] = limit = max(config.max_new_tokens, min(_THINKING_TOKENS, room))
        log.info(f"The model thinks before it answers, so a rollout may have {limit:,} tokens (--max-new-tokens).")
    return load_config(config, chosen)


def usual_rate(parameters: int, lora: bool) -> float:
    """The default learning rate, rounded to one significant digit."""
    rate = min(_HIGHEST_RATE, _LARGE_MODELS_RATE * max(1, _LARGE_MODEL / parameters) ** _EXPONENT)
    return float(f"{rate * (_LORA_FACTOR if lora else 1):.0e}")


def _thinks(config: Config, description: ModelDescription) -> bool:
    """Go by a rendered prompt: a template may name `<think>` only to drop earlier thinking from a history."""
    problem = Problem("What is 1 + 1?", "2", "an example")
    prompter = Prompter(description.tokenizer, description.end_tokens, config.prompt)  # It describes no tools.
    text = prompter.solution_text(problem)
    if open_thinking(prompter.reply_opening(problem)) or answer_channel(text):
        return True
    is_closed = not without_closed_thinking(text).strip()
    if is_closed or not (prompter.chat and MARK.search(str(description.tokenizer.chat_template))):
        return False
    # What is left is a template that tells the model to think, or one with a switch that is on.
    options = config.prompt.template_options | {"enable_thinking": False}
    switched_off = config.prompt.model_copy(update={"template_options": options})
    off = Prompter(description.tokenizer, description.end_tokens, switched_off)
    return bool(MARK.search(text)) or off.solution_text(problem) != text

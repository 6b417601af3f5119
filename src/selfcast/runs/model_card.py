"""The README.md of an exported model. It is written to be shared, so it names files but never says where they lie."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import ModelCardData

from selfcast.config.in_memory import bare_name, each_location
from selfcast.config.reward import GRADER
from selfcast.config.schema import Config
from selfcast.runs.folder import Metrics

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_ENDING = re.compile(r"\.[a-z]+$")
_RESULTS = {
    "eval_accuracy": ("Held-out accuracy", ".1%"),
    "eval_reward": ("Held-out reward", ".3f"),
    "eval_problems": ("Held-out problems", ","),
    "reward": ("Training reward", ".3f"),
}
_ROWS = 10  # The table of results has about so many.


def model_card(config: Config, step: int, history: Sequence[Metrics], working_directory: Path) -> str:
    """`history` ends at `step`. The config's relative paths start from `working_directory`."""
    model = _public_name(config.model, working_directory)
    sets = [_code(_public_name(name, working_directory)) for name in each_location(config.data)]
    weights = config.dataset.weights
    weighted = [f"{name} (weight {weight:g})" for name, weight in zip(sets, weights, strict=True)] if weights else sets
    header = ModelCardData(
        base_model=model if _HUB_NAME.fullmatch(model) else None,
        library_name="transformers",
        tags=["selfcast", "reinforcement-learning"],
    )
    lora, environment = config.lora, config.tools.environment or {}
    tools = [*config.tools.functions, *([environment] if isinstance(environment, str) else environment.values())]
    grader = f"the {config.reward.grader} grader" if config.reward.grader else "the grader that suits the data"
    settings = {
        "Starting model": _code(model),
        "Method": _code(config.method),
        "Advantage and loss": ", ".join(_code(_own_name(one)) for one in (config.loss.advantage, config.loss.function)),
        "Data": ", ".join(weighted),
        "Reward": " and ".join(
            grader if one == GRADER else f"the function {_code(_own_name(one))}" for one in config.reward.references
        ),
        **({"Tools": ", ".join(_code(_own_name(one)) for one in tools)} if tools else {}),
        "Steps": f"{step:,} of {config.steps:,}",
        "A step": _step(config),
        "Longest rollout": f"{config.max_new_tokens:,} tokens",
        "Learning rate": f"{config.lr:g}, {config.optimizer.schedule}",
        "Trained weights": f"LoRA of rank {lora.rank}, merged in; `adapter/` has it alone" if lora.rank else "all",
        "Seed": str(config.seed),
    }
    sections = [
        f"---\n{header.to_yaml()}\n---",
        f"# {_code(model)} trained on {', '.join(sets)}",
        "This model was trained by reinforcement learning with selfcast. It opens with "
        "`AutoModelForCausalLM.from_pretrained`.",
        "## Training",
        _table(["Setting", "Value"], list(settings.items())),
        "## Results",
        _results(step, history),
    ]
    return "\n\n".join(sections) + "\n"


def _step(config: Config) -> str:
    problems, samples = config.problems_per_step, config.samples
    if config.selector:
        return f"as the selector {_code(_own_name(config.selector))} plans it"
    if config.instant.enabled:
        return f"up to {problems * samples:,} rollouts of problems that a forecast chooses"
    return f"{problems:,} problems with {samples:,} rollouts each"


def _own_name(reference: str) -> str:
    """The name in `file.py:name`, without the path."""
    return reference.rpartition(":")[2]


def _results(step: int, history: Sequence[Metrics]) -> str:
    if not history:
        return "The run recorded none."
    evaluated = [metrics for metrics in history if "eval_problems" in metrics]
    candidates = evaluated or history
    shown = [*candidates[:: -(-len(candidates) // _ROWS)], candidates[-1], history[-1]]
    # The reward of step 0 is that of the evaluation, not of training.
    lines = {line["step"]: line if line["step"] else line | {"reward": None} for line in shown}
    columns = {
        name: one for name, one in _RESULTS.items() if any(line.get(name) is not None for line in lines.values())
    }
    rows = [
        [
            str(number),
            *("" if line.get(name) is None else format(line[name], style) for name, (_, style) in columns.items()),
        ]
        for number, line in lines.items()
    ]
    notes = [f"These weights are those of step {step}."]
    if not evaluated or evaluated[-1]["step"] != step:
        notes.append("They were not evaluated on held-out problems.")
    if 0 in lines:
        notes.append("Step 0 is the starting model.")
    notes.append("The figures were measured during training, before any rounding of the weights for this folder.")
    return _table(["Step", *(title for title, _ in columns.values())], rows) + "\n\n" + " ".join(notes)


def _public_name(name: str, working_directory: Path) -> str:
    """A name on the hub stays whole. Of a path or a URL, only the last part is left."""
    is_local = os.path.exists(working_directory / name) or _FILE_ENDING.search(name)  # noqa: PTH110 (for long names)
    if _HUB_NAME.fullmatch(name) and not is_local:
        return name
    return Path(bare_name(name).partition("?")[0]).name or "a local folder"


def _code(text: str) -> str:
    """As a code span, which nothing in the text can end, and which stays in its cell of a table."""
    return "`" + re.sub(r"[`|\s]+", " ", text) + "`"


def _table(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (titles, ["---"] * len(titles), *rows))

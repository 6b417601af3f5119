"""`selfcast.train`: it checks the input, cheapest checks first, then trains and writes the report."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from selfcast import progress
from selfcast.config.loading import ConfigSource, load_config, nested, to_toml
from selfcast.config.presets import Settings, merge
from selfcast.distributed.environment import process_index
from selfcast.reporting.api import report_after_training
from selfcast.rewards.judge import Rewards, make_judge, reward_settings
from selfcast.runs.folder import Metrics, RunFolder
from selfcast.runs.trackers import require_trackers
from selfcast.tasks.data.splits import load_splits
from selfcast.tools.listing import Environments, Tools, tool_settings
from selfcast.tools.toolbox import open_toolbox, rewarded_by
from selfcast.user_code import UserFiles

if TYPE_CHECKING:  # torch takes seconds to import, so it waits until the config and the data have passed.
    from selfcast.learning.loss import Loss
    from selfcast.method.advantages import Advantage
    from selfcast.training.plugins import SelectorFactory
    from selfcast.training.setup import Setup

_PLUGIN_SETTINGS = {"advantage": "loss.advantage", "loss": "loss.function", "selector": "selector"}


@dataclass(frozen=True)
class TrainResult:
    folder: Path
    model: Path  # It opens with AutoModelForCausalLM.from_pretrained.
    metrics: list[Metrics]  # The lines of metrics.jsonl.
    report: Path | None  # The HTML page.


def train(
    config: ConfigSource,
    reward: Rewards | None = None,
    on_step: Callable[[Metrics], object] | None = None,
    *,
    tools: Tools | None = None,
    environment_factory: Environments | None = None,
    advantage: Advantage | str | None = None,
    loss: Loss | str | None = None,
    selector: SelectorFactory | str | None = None,
) -> TrainResult:
    """Train, or resume the run in `config.out`.

    `config` is a Config, a dict of settings or a TOML file. In the first two, `data` may be rows in memory, and `model`
    a loaded model, which is copied and never changed. `reward` is a function or a list of them, each
    `f(response, gold)` or in TRL's or verl's convention. `on_step` gets each new line of metrics, and stops the run by
    returning True. `tools` are functions that the model may call, and `environment_factory` makes an object whose
    methods it may call, both as in TRL. `advantage`, `loss` and `selector` are plug-ins, or the names of built-in ones.
    """
    with UserFiles(), progress.logged("importing libraries and reading the data"), ExitStack() as held:
        plugins = {"advantage": advantage, "loss": loss, "selector": selector}
        setup = _prepare(config, held, reward, plugins, tools, environment_factory)
        from selfcast.training.launch import launch

        history = launch(setup, [on_step] if on_step else [])
    folder = RunFolder(setup.config.folder)
    report = None if process_index() else report_after_training(folder.path)
    return TrainResult(folder.path, folder.final, history, report)


def dry_run(
    config: ConfigSource, processes: int = 1, gpu_gigabytes: float | None = None, reward: Rewards | None = None
) -> str:
    """The resolved config, both rendered prompts and the memory needed, without loading weights or writing anything.

    With `gpu_gigabytes` the estimate is for GPUs of that size, not for this machine.
    """
    with ExitStack() as held:
        setup = _prepare(config, held, reward, {})
    from selfcast.training.memory_advice import memory_report, planned_machine

    machine = planned_machine(setup, processes, gpu_gigabytes)
    hardware = machine.description
    problem = setup.splits.training[0]
    unused = "" if setup.config.forecast.enabled else " (not used by this method)"
    return "\n".join(
        [
            to_toml(setup.config),
            f"# {setup.overview(hardware)}\n# Run folder: {setup.config.folder}\n",
            f"--- solution prompt ---\n{setup.prompter.solution_text(problem)}",
            f"--- forecast prompt{unused} ---\n{setup.writer.prompt(problem).text}",
            f"--- memory ---\n{memory_report(setup, machine)}",
        ]
    )


def _prepare(
    source: ConfigSource,
    held: ExitStack,
    reward: Rewards | None,
    plugins: Mapping[str, Any],
    tools: Tools | None = None,
    environments: Environments | None = None,
) -> Setup:
    """The environments stay open until `held` closes."""
    given = {kind: plugin for kind, plugin in plugins.items() if plugin is not None}
    rewards = {"reward": reward_settings(reward)} if reward is not None else {}
    config = load_config(source, merge(_plugin_settings(given), rewards, tool_settings(tools, environments)))
    config = RunFolder(config.folder).with_former_defaults(config)
    require_trackers(config)
    toolbox = held.enter_context(open_toolbox(config.tools, tools, environments))
    config = load_config(config, rewarded_by(toolbox, config.reward))
    judge, splits = make_judge(config.reward, reward), load_splits(config)
    from selfcast.training.plugins import load_plugins
    from selfcast.training.setup import prepare

    objects = {kind: plugin for kind, plugin in given.items() if not isinstance(plugin, str)}
    return prepare(config, splits, judge, load_plugins(config, objects), toolbox)


def _plugin_settings(plugins: Mapping[str, Any]) -> Settings:
    """The config names what Python passed, so that a resume with other plug-ins is refused."""

    def name(one: Any) -> str:
        return one if isinstance(one, str) else f"<python>:{getattr(one, '__name__', type(one).__name__)}"

    return nested({_PLUGIN_SETTINGS[kind]: name(one) for kind, one in plugins.items()})

"""Loading the model, putting a run's parts together, and saving the trained model."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np
from numpy.typing import NDArray

from selfcast import interruption, progress
from selfcast.checkup.self_check import self_check
from selfcast.distributed import ranks
from selfcast.distributed.environment import local_count
from selfcast.distributed.joining import joined
from selfcast.forecasts.choosing import InstantSelector
from selfcast.forecasts.head import Head
from selfcast.forecasts.steering import WrittenSteering
from selfcast.forecasts.training import ForecastTraining
from selfcast.learning.learner import Learner
from selfcast.method.selectors import DynamicSampling, Problems, Selector
from selfcast.models.hardware import memory_explained, reusing_memory
from selfcast.models.policy import Policy
from selfcast.models.prompt_states import prompt_states, usual_depth
from selfcast.models.saving import model_writer
from selfcast.models.sharded_policy import ShardedPolicy
from selfcast.rollouts.runner import Runner
from selfcast.runs.checkpoints import load_state
from selfcast.runs.folder import Metrics, RunFolder
from selfcast.runs.trackers import tracking
from selfcast.sampling.engines import open_sampler, require_engine
from selfcast.training.backlog import Backlog
from selfcast.training.listeners import Listener
from selfcast.training.loop import Trainer
from selfcast.training.memory import Machine, Sizes, beside_activations, reshards
from selfcast.training.provenance import add_provenance, keep_provenance
from selfcast.training.recording import Recorder
from selfcast.training.resuming import Start, claim_run
from selfcast.training.saving import Part, Saver
from selfcast.training.setup import Setup

log = logging.getLogger(__name__)


def launch(setup: Setup, listeners: Sequence[Listener]) -> list[Metrics]:
    config, folder = setup.config, RunFolder(setup.config.folder)
    with ExitStack() as stack:
        start = _claim(setup, folder, stack)
        learner = _load(setup, start)
        history = ranks.lead(lambda: folder.begin(config, setup.fingerprints, start.step))
        ranks.lead(lambda: keep_provenance(folder, setup.conditions, setup.splits.training, start.step > 0))
        runner = _runner(setup, folder, learner.policy, stack)
        problems = Problems(setup.splits.training, config.samples, config.seed)
        chooser = _selector(setup, problems, runner, learner.policy)
        trainer = _trainer(setup, folder, start, problems, chooser, runner, learner)
        trackers = [stack.enter_context(tracking(config, folder, start.step))] if ranks.is_leader() else []
        trainer.recorder.open(history, [*trackers, *listeners])

        with interruption.deferred_signals():
            trainer.run()
            runner.release()
            # A model that is there already stays as it is, since its owner may have changed it.
            if not ranks.lead(lambda: folder.final_step == trainer.recorder.step):
                head = chooser.head if isinstance(chooser, InstantSelector) else None
                _save_final(setup, folder, learner.policy, head, history)
            ranks.gather(interruption.check)  # A script must not go on to its next run.
    return history


def _claim(setup: Setup, folder: RunFolder, held: ExitStack) -> Start:
    """Take the device, the other ranks and the folder until `held` closes, and refuse what cannot work."""
    config = setup.config
    held.enter_context(progress.logged("training"))
    with progress.phase("opening the run"):
        held.enter_context(reusing_memory(setup.device))
        held.enter_context(joined(setup.device, config.compute.timeout_seconds))
        held.enter_context(memory_explained())
        start = claim_run(setup, folder, held)
        ranks.lead(lambda: folder.require_steps_for_another_rate(config, start.step))
        ranks.gather(lambda: require_engine(config.sampler))
    log.info(f"Training {setup.overview()}.")
    return start


@progress.phase("loading the model")
def _load(setup: Setup, start: Start) -> Learner:
    config, sizes = setup.config, Sizes.of(setup.model, setup.config.lora)
    machine = Machine.here(setup.device, setup.dtype, ranks.count(), local_count())
    arguments = setup.model, setup.device, setup.dtype, True, config.lora, config.seed
    lockstep = ranks.lead(lambda: reshards(config, sizes, machine))
    policy = ShardedPolicy(*arguments, lockstep=lockstep) if ranks.count() > 1 else Policy(*arguments)
    reserved = beside_activations(config, sizes, machine)
    self_check(policy, config.sampler.is_embedded, reserved)
    learner = Learner(policy, config, setup.plugins.loss, reserved)
    if start.path:
        log.info(f"Resuming after step {start.step}.")
        load_state(start.path, learner.optimizer.state(), setup.model.name)
        policy.refresh()
    return learner


@progress.phase("starting the sampler")
def _runner(setup: Setup, folder: RunFolder, policy: Policy, held: ExitStack) -> Runner:
    config, ends = setup.config, setup.prompter.end_tokens
    sampler = open_sampler(policy, ends, config.sampler, config.compute.cache_tokens, setup.longest, folder.path)
    return Runner(setup.prompter, held.enter_context(sampler), setup.longest)


def _trainer(
    setup: Setup,
    folder: RunFolder,
    start: Start,
    problems: Problems,
    chooser: Selector,
    runner: Runner,
    learner: Learner,
) -> Trainer:
    """Put the parts together, each with the state that it had at `start`."""
    config = setup.config
    selector = DynamicSampling(chooser) if config.dynamic_sampling.enabled else chooser
    forecasts = ForecastTraining(config, setup.writer, runner, learner)
    recorder, backlog = Recorder(config, folder, setup.judge), Backlog(config, problems, runner)
    parts: dict[str, Part] = {
        "problems": problems,
        "selector": selector,
        "runner": runner,
        "backlog": backlog,
        "forecasts": forecasts,
        "recorder": recorder,
    }
    saver = Saver(config, folder, parts, learner, start.base_digest)
    if start.checkpoint:
        saver.load(start.checkpoint)
    held_out, judge, advantage = setup.splits.held_out, setup.judge, setup.plugins.advantage
    return Trainer(config, held_out, selector, runner, backlog, judge, advantage, learner, forecasts, recorder, saver)


def _selector(setup: Setup, problems: Problems, runner: Runner, policy: Policy) -> Selector:
    config = setup.config
    if setup.plugins.selector:
        return setup.plugins.selector(config, problems)
    if config.instant.enabled:
        return InstantSelector(
            config, problems, setup.prompter, partial(_read_states, policy, runner), usual_depth(policy)
        )
    return (
        WrittenSteering(config, problems, setup.writer, runner)
        if config.steering.enabled
        else Selector(config, problems)
    )


@progress.phase("scoring the pool")
def _read_states(policy: Policy, runner: Runner, prompts: Sequence[Sequence[int]]) -> NDArray[np.float32]:
    def read_own(share: list[Sequence[int]]) -> list[NDArray[np.float32]]:
        with interruption.interruptible(), memory_explained():
            return list(prompt_states(policy, share, usual_depth(policy))) if share else []

    runner.release()  # An engine's copy of the weights may not fit beside the gathered one.
    policy.gather()
    states = ranks.spread(read_own, prompts, list(map(len, prompts)))
    policy.release()
    return np.stack(states)


@progress.phase("saving the final model")
def _save_final(setup: Setup, folder: RunFolder, policy: Policy, head: Head | None, history: list[Metrics]) -> None:
    write_model = model_writer(policy, setup.prompter.end_tokens)

    def write() -> None:
        with folder.writing_final(history[-1]["step"]) as final:
            write_model(final)
            add_provenance(final, folder, setup.config, head, history)

    ranks.lead(write)

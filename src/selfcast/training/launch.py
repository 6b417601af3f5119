"""Loading the model, resuming it, training it and saving it."""

import logging
from collections.abc import Callable
from functools import partial

import torch

from selfcast.errors import SelfcastError, explained
from selfcast.learning.learner import Learner
from selfcast.models.policy import Policy
from selfcast.models.prompt_states import prompt_states
from selfcast.runs.atomic import atomically
from selfcast.runs.checkpoints import load_newest_checkpoint
from selfcast.runs.folder import Metrics, RunFolder
from selfcast.sampling.embedded import EmbeddedSampler
from selfcast.tasks.rewards import Judge
from selfcast.training.choosing import Chooser
from selfcast.training.forecaster_file import save_forecaster
from selfcast.training.loop import Trainer
from selfcast.training.progress import Progress, weights_of
from selfcast.training.setup import Setup

log = logging.getLogger(__name__)


def launch(setup: Setup, judge: Judge, folder: RunFolder, on_step: Callable[[Metrics], None]) -> list[Metrics]:
    config = setup.config
    checkpoint = load_newest_checkpoint(folder.checkpoints)
    progress = Progress.restore(checkpoint) if checkpoint else Progress()
    if not checkpoint and folder.final.exists():
        raise SelfcastError(
            f"{folder.path} holds a trained model but no checkpoint to resume from: choose another --out"
        )
    if progress.step > config.steps:
        raise SelfcastError(f"{folder.path} is at step {progress.step} already: raise --steps or choose another --out")
    log.info(f"Training {setup.overview()}.")
    with explained("training takes 18 bytes per parameter, and the model does not fit", torch.OutOfMemoryError):
        policy = Policy(setup.model, setup.device, setup.dtype)
        learner = Learner(policy, config)
    if checkpoint:
        log.info(f"Resuming after step {progress.step}.")
        learner.optimizer.load_state(weights_of(checkpoint))
        del checkpoint
    sampler = EmbeddedSampler(policy, setup.prompter.end_tokens, config.compute.cache_tokens)
    history = folder.begin(config, setup.splits.fingerprints, progress.step)
    chooser = Chooser(setup, partial(prompt_states, policy), progress)
    with explained("lower compute.micro_batch_tokens or compute.cache_tokens", torch.OutOfMemoryError):
        Trainer(setup, chooser, sampler, learner, judge, folder, progress).run(history, on_step)
    with atomically(folder.final) as final:
        policy.save(final, setup.prompter.end_tokens)
        save_forecaster(final, setup, chooser.head, history)
    return history

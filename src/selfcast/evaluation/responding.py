"""Sampling the rollouts that an evaluation still lacks, from a model's weights."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial

from selfcast.config.evaluation import EvaluationConfig
from selfcast.distributed import ranks
from selfcast.distributed.joining import joined
from selfcast.evaluation.job import EvaluationJob
from selfcast.evaluation.sets import EvaluationSet
from selfcast.evaluation.verdicts import begin_grading, judged_by
from selfcast.models.description import describe_model
from selfcast.models.distribution import Distribution
from selfcast.models.files import model_digest
from selfcast.models.hardware import pick_device, pick_dtype, reusing_memory
from selfcast.rollouts.frozen_model import FrozenModel
from selfcast.rollouts.runner import Purpose, Runner, Sampling
from selfcast.rollouts.values import Group, Plan, Trajectory
from selfcast.runs.records import Record
from selfcast.sampling.engines import chosen_engine, open_sampler, require_engine
from selfcast.sampling.interludes import between_steps
from selfcast.tasks.data.checks import report, without_overlong
from selfcast.tasks.problem import Problem

# A rank samples so many rollouts between saves. That is several batches, since each save waits for the longest.
_ROUND = {"cpu": 512, "cuda": 1024}
_ENVIRONMENTS = 256  # A rank has at most so many open at once.
_PROMPT = 2048  # The engine is chosen before the prompts are measured, so it allows for so many tokens.


def respond(job: EvaluationJob, held: ExitStack) -> None:
    """The folder stays claimed until `held` closes."""
    config, folder = job.config, job.folder
    description = describe_model(config.model)
    device, longest = pick_device(config.compute.device), config.max_new_tokens + (config.prompt.max_tokens or _PROMPT)
    dtype = pick_dtype(config.compute.precision, device)
    chosen = chosen_engine(config.sampler, description, device, dtype, [_distribution(config)], longest)
    sampler = config.sampler.model_copy(update=chosen)
    model = FrozenModel(description, config.prompt, config.compute, sampler.is_embedded, job.toolbox)
    prompter = model.prompter
    with reusing_memory(model.device), joined(model.device, config.compute.timeout_seconds), ExitStack() as engine:
        ranks.gather(lambda: require_engine(sampler))
        ranks.lead(lambda: held.enter_context(folder.claimed()))
        missing = ranks.lead(lambda: job.begin(model_digest(model.description), prompter.solution_text))
        missing = ranks.lead(lambda: {one.name: _fitting(job, model, one, missing[one.name]) for one in job.sets})

        @cache
        def runner() -> Runner:
            prompts = (len(prompter.solution_prompt(one.asked(key))) for one in job.sets for key in missing[one.name])
            observed = (
                (config.prompt.max_tokens or _PROMPT) if config.tools.environment else 0
            )  # `reset` may add to it.
            longest = max(prompts) + observed + config.max_new_tokens
            ends, cache_tokens = prompter.end_tokens, config.compute.cache_tokens
            opened = open_sampler(model.policy, ends, sampler, cache_tokens, longest, folder.path, model.device)
            return Runner(prompter, engine.enter_context(opened), min(longest, description.context_length or longest))

        for one in job.sets:
            _sample(job, model, runner, one, missing[one.name])


def _sample(
    job: EvaluationJob, model: FrozenModel, runner: Callable[[], Runner], one: EvaluationSet, missing: Sequence[str]
) -> None:
    config, prompter, advance = job.config, model.prompter, job.counter("sampling", one)
    advance(len(one.problems) - len(missing))
    size = max(
        1, (_ENVIRONMENTS if config.tools.environment else _ROUND[model.device.type]) * ranks.count() // config.samples
    )
    sampling = Sampling(config.seed, Purpose.EVALUATION, _distribution(config), config.max_new_tokens)
    sampling = replace(sampling, stop=tuple(config.stop), stop_loops=config.stop_loops)
    keys = {_group_id(key): key for key in missing}

    def record_of(group: Group) -> Record:
        problem = group.plan.problem
        return {
            "id": keys[group.id],
            "source": problem.source,
            "prompt": prompter.solution_text(problem),
            "opening": prompter.reply_opening(problem),
            "responses": [_response(rollout, problem) for rollout in group.trajectories],
        }

    def finished(group: Group) -> None:
        if ranks.is_leader():  # A function's calls would stand still while it waits for other ranks.
            begin_grading(job, one, record_of(group), with_functions=ranks.count() == 1)

    for start in range(0, len(missing), size):
        plans = [Plan(_group_id(key), one.asked(key), config.samples) for key in missing[start : start + size]]
        if config.tools.environment:  # Rewards may look at an environment, so those cannot wait until all is sampled.
            groups, judged = runner().converse(plans, sampling, job.judge)
        else:
            with between_steps(job.judge.attend):
                groups, judged = runner().sample(plans, sampling, finished), []
        records = list(map(record_of, groups))
        for record, own in zip(records, judged, strict=False):
            record["judged_by"] = judged_by(job, one, record["id"])
            for response, judgement in zip(record["responses"], own, strict=True):
                response["judgement"] = judgement._asdict()
        ranks.lead(partial(job.folder.add_responses, one.name, records))
        advance(len(records))


def _response(rollout: Trajectory, problem: Problem) -> Record:
    response = {"text": rollout.text, "tokens": len(rollout.tokens), "stop": rollout.stop, "ids": rollout.tokens}
    if rollout.turns is None:
        return response
    attempt = rollout.attempt(problem, "")
    return response | rollout.conversation | {"opening": attempt.opening, "messages": attempt.messages}


def _distribution(config: EvaluationConfig) -> Distribution:
    return Distribution(config.temperature, config.top_p, config.top_k)


def _fitting(job: EvaluationJob, model: FrozenModel, one: EvaluationSet, missing: list[str]) -> list[str]:
    """The problems whose prompts are short enough. The others are reported."""
    limits = {}
    if context := model.description.context_length:
        limits[context - 1] = f"the prompt fills the model's context of {context} tokens"
    if most := job.config.prompt.max_tokens:
        limits[most] = f"prompt longer than prompt.max_tokens = {most}"
    if not (limits and missing):
        return missing

    def length(problem: Problem) -> int:
        return len(model.prompter.solution_prompt(one.with_answer_format(problem)))

    fitting = without_overlong(one.problems, length, *min(limits.items()))
    report(fitting, one.name, known=one.problems.findings)
    kept = set(fitting.entries["offset"].tolist())
    return [key for key in missing if one.problems.entries["offset"][one.index_of[key]] in kept]


def _group_id(key: str) -> int:
    """A problem's id is hexadecimal, but for a dash."""
    return int(key.replace("-", ""), 16)

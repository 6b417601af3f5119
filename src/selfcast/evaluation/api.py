"""`selfcast.evaluate` and `selfcast.regrade`."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

from selfcast.config.evaluation import EvaluationConfig
from selfcast.config.in_memory import data_locations
from selfcast.config.loading import validate
from selfcast.config.presets import Settings, merge
from selfcast.config.section import Section
from selfcast.distributed.environment import process_index
from selfcast.errors import SelfcastError, explained
from selfcast.evaluation.defaults import announce, as_in, defaults_like, over, taken
from selfcast.evaluation.figures import knows_correctness, means, summarise
from selfcast.evaluation.idle_settings import refuse_idle
from selfcast.evaluation.job import EvaluationJob, OnProgress
from selfcast.evaluation.sets import EvaluationSet, load_sets
from selfcast.evaluation.trained_on import Training, find_training
from selfcast.evaluation.verdicts import grade
from selfcast.rewards.judge import Rewards, make_judge, reward_settings
from selfcast.runs.evaluation_folder import Defaults, EvaluationFolder
from selfcast.runs.folder import model_location
from selfcast.runs.records import Record, recorded_model
from selfcast.tasks.data.benchmarks import benchmark_name
from selfcast.tasks.data.sources import evaluation_sources
from selfcast.tasks.data.twins import TwinIndex
from selfcast.tools.inheriting import GivenTools
from selfcast.tools.listing import Environments, Tools
from selfcast.tools.toolbox import rewarded_by
from selfcast.user_code import UserFiles

log = logging.getLogger(__name__)

Data = str | Path | Collection[Any]  # It is a location, a Dataset, a DatasetDict, a list of rows, or a list of those.

_GRADING = ("data", "limit", "dataset", "reward", "default_grader")


def evaluate(
    model: Any,
    data: Data | None = None,
    out: str | Path | None = None,
    on_progress: OnProgress = lambda *_: None,
    *,
    reward: Rewards | Mapping[str, Any] | None = None,
    tools: Tools | Mapping[str, Any] | None = None,
    environment_factory: Environments | None = None,
    **settings: Any,
) -> Record:
    """Evaluate a model, or finish the evaluation in `out`. Returns what `results.json` holds.

    `model` and `data` may be objects in memory, as for `train`.
    `data` may be left out if `like` names an evaluation.
    `reward` and `tools` are as for `train`, or their sections of settings. So is `environment_factory`.
    `endpoint` is the address of an OpenAI-compatible server that has the model, or the section of settings.
    Under torchrun all ranks call this and share the sampling. Rank 0 grades, and the others return an empty result.
    """
    given, functions = _given({"model": model, **({"out": out} if out else {}), **settings}, data, reward)
    given_tools = GivenTools.of(tools, environment_factory)
    given |= {"tools": given_tools.section} if given_tools.section else {}
    places = validate(EvaluationConfig, {"data": ["-"]} | _only(given, "model", "out", "like"))
    folder = EvaluationFolder(Path(places.out).expanduser())
    stored = folder.config() if folder.has_responses else None
    # An evaluation goes on with the defaults that it began with. In format 1 it had none.
    defaults = defaults_like(places.like) if places.like else folder.defaults() if stored else None
    if stored:  # Its earlier data sets stay in the results.
        again = {location: location for location in given.get("data", ())}  # These carry any data in memory.
        given["data"] = [*(again.pop(location, location) for location in stored.data), *again.values()]
        given = merge({} if stored.prompt.tools_column else {"prompt": {"tools_column": False}}, given)
    config = validate(EvaluationConfig, over(defaults or Defaults(), given))
    sources = evaluation_sources(config.data)
    refuse_idle(given, config, sources, stored)

    is_served = config.endpoint.url is not None
    location = config.model if is_served else recorded_model(model_location(config.model))
    training = find_training(location, on_hub=not is_served)
    defaults = defaults or as_in(training)
    resolved = over(defaults, given) | {"model": location, "data": [source.location for source in sources]}
    resolved["tools"] = given_tools.over(defaults.settings.get("tools", {}), defaults.like)
    config = validate(EvaluationConfig, resolved)
    if is_served and config.tools.enabled:
        raise SelfcastError(
            "tools need the model's own tokens, which an --endpoint does not give: evaluate its weights"
        )
    with UserFiles(), ExitStack() as held:
        toolbox = held.enter_context(given_tools.opened(config.tools))
        config = validate(EvaluationConfig, merge(resolved, rewarded_by(toolbox, config.reward)))
        announce(defaults, config, training)
        judge = make_judge(config.reward, functions)
        job = EvaluationJob(config, defaults, load_sets(config, sources), folder, on_progress, judge, toolbox)
        if is_served:
            from selfcast.evaluation.endpoint.responding import respond
        else:  # torch waits until the settings and the data have passed.
            from selfcast.evaluation.responding import respond
        held.enter_context(judge.expecting())
        respond(job, held)
        return {} if process_index() else _conclude(job, training, afresh=False)


def regrade(
    out: str | Path,
    on_progress: OnProgress = lambda *_: None,
    *,
    data: Data | None = None,
    reward: Rewards | Mapping[str, Any] | None = None,
    like: str | Path | None = None,
    **settings: Any,
) -> Record:
    """Grade an evaluation's rollouts again, by today's graders and answers, or as those of `like` are graded."""
    given, functions = _given(settings, data, reward)
    if fixed := given.keys() - _GRADING:
        raise SelfcastError(f"{min(fixed)} cannot change without sampling again")
    folder = EvaluationFolder(Path(out).expanduser())
    stored = folder.config()
    if stored.tools.environment:
        raise SelfcastError(f"the rollouts in {out} were rewarded in environments that are gone: evaluate anew")
    below = Defaults(str(out), stored.model_dump())
    if like:
        other = defaults_like(str(like))
        kept = {key: value for key, value in below.settings.items() if key not in ("reward", "default_grader")}
        below = Defaults(other.like, kept | _only(other.settings, "reward", "default_grader", "dataset"))
        if copies := other.settings.get("data"):
            below.settings["data"] = _with_copies(stored.data, copies)
    if "data" in given:
        given["data"] = _with_copies(stored.data, given["data"], or_alone=True)
    config = validate(EvaluationConfig, over(below, given))
    sources = evaluation_sources(config.data)
    refuse_idle(given, config, sources, stored)
    config = config.model_copy(update={"data": [source.location for source in sources]})
    with UserFiles(), folder.claimed():
        judge = make_judge(config.reward, functions)
        job = EvaluationJob(config, folder.defaults(), load_sets(config, sources), folder, on_progress, judge)
        results = _conclude(job, find_training(config.model, on_hub=False), afresh=True)
        folder.save_settings(config, job.defaults)
        return results


def _given(settings: Settings, data: Data | None, reward: Any) -> tuple[Settings, Rewards | None]:
    """The settings that the arguments stand for, and the functions that Python passed."""
    arguments: Settings = settings | {"reward": {} if reward is None else reward}
    given = {
        key: value.model_dump(exclude_unset=True) if isinstance(value, Section) else value
        for key, value in arguments.items()
    }
    if isinstance(given.get("endpoint"), str):
        given["endpoint"] = {"url": given["endpoint"]}
    section = given["reward"] if isinstance(given["reward"], Mapping) else {"function": given["reward"]}
    functions = section.get("function")
    if all(isinstance(one, str | Path) for one in (functions if isinstance(functions, list) else [functions])):
        functions = None  # The settings can name these themselves.
    given["reward"] = {**section, **reward_settings(functions)}
    with explained("data", ValueError):
        return given | ({} if data is None else {"data": data_locations(data)}), functions


def _only(settings: Mapping[str, Any], *keys: str) -> Settings:
    return {key: settings[key] for key in keys if key in settings}


def _with_copies(stored: Sequence[str], given: Sequence[str], or_alone: bool = False) -> list[str]:
    """The stored sets, with each given copy in the place of its namesake. With `or_alone`, other data replaces all."""

    def name(location: str) -> str:
        return benchmark_name(location.partition("=")[0]) or Path(location).name

    copies = {name(location): location for location in given}
    if or_alone and not copies.keys() <= set(map(name, stored)):
        return list(given)
    same = {location: location for location in given}  # These carry any data in memory.
    return [same.get(location) or copies.get(name(location), location) for location in stored]


def _conclude(job: EvaluationJob, training: Training | None, afresh: bool) -> Record:
    """Nothing is written until every set is graded, so the verdicts and the results always belong together."""
    config, folder, graded = job.config, job.folder, {}
    training_problems = cache(training.problems) if training else None
    for one in job.sets:
        earlier = {verdict["id"]: verdict for verdict in folder.verdicts(one.name)}
        if not (verdicts := grade(job, one, {} if afresh else earlier)):
            raise SelfcastError(f"{folder.path} has no rollouts of {one.name}: run `selfcast eval` to sample them")
        graded[one.name] = _marked(one, verdicts, earlier, training_problems)
    with_accuracy = knows_correctness(verdict for verdicts in graded.values() for verdict in verdicts)
    summaries = {}
    for one in job.sets:
        folder.write_verdicts(one.name, verdicts := graded[one.name])
        left_out = {kind: finding.count for kind, finding in one.problems.findings.items()}
        if len(verdicts) < len(one.problems):
            left_out["no_response"] = len(one.problems) - len(verdicts)
        summaries[one.name] = summary = summarise(verdicts, with_accuracy) | {"left_out": left_out}
        if seen := summary.get("trained_on"):
            log.warning(f"The model was trained on {seen:,} of the {len(verdicts):,} problems of {one.name}.")
    results = {"model": config.model, "samples": config.samples, "datasets": summaries, "means": means(summaries)}
    if settings := taken(job.defaults, config):
        results["defaults"] = {"like": job.defaults.like, "settings": settings}
    folder.write_results(results)
    return results


def _marked(
    one: EvaluationSet,
    verdicts: list[Record],
    earlier: Mapping[str, Record],
    training_problems: Callable[[], TwinIndex | None] | None,
) -> list[Record]:
    """Adds `trained_on`, which is None if unknown. An earlier verdict keeps its own, as the model may be gone."""
    marks = {key: verdict["trained_on"] for key, verdict in earlier.items() if "trained_on" in verdict}
    unknown = [verdict["id"] for verdict in verdicts if marks.get(verdict["id"]) is None]
    if not (training_problems or marks):
        return verdicts
    if unknown and training_problems and (index := training_problems()) is not None:
        problems = (one.problems[one.index_of[key]] for key in unknown)
        marks |= dict(zip(unknown, index.twins_among(problems).tolist(), strict=True))
    return [verdict | {"trained_on": marks.get(verdict["id"])} for verdict in verdicts]

"""`selfcast.Model`: a model and its forecaster, loaded once and asked many times."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from selfcast.config.inference import AskConfig, CurateConfig, LoadConfig, SolveConfig
from selfcast.config.loading import validate
from selfcast.errors import SelfcastError
from selfcast.evaluation.sets import as_trained
from selfcast.forecasts.file import read_forecaster
from selfcast.inference.asked import Data, OnProgress, Question, in_batches, read_entries
from selfcast.inference.curating import Curation
from selfcast.inference.forecasting import Prediction, checked_prompt, instant_predictions, written_predictions
from selfcast.inference.locating import find_forecaster, how_to_fit
from selfcast.inference.routing import Respondent, route_and_solve
from selfcast.models.description import describe_model
from selfcast.models.files import model_digest
from selfcast.models.hardware import reusing_memory
from selfcast.rollouts.frozen_model import FrozenModel
from selfcast.runs.folder import model_location
from selfcast.runs.records import Record
from selfcast.tasks.data.checks import why_ungradable
from selfcast.tasks.data.finding import Purpose
from selfcast.tasks.data.reading import Entry
from selfcast.tools.inheriting import GivenTools
from selfcast.tools.listing import Environments, Tools
from selfcast.user_code import UserFiles

_BATCH = 256  # rows


def _silent(*_: object) -> None:
    pass


class Model:
    """Its methods return what the commands print as JSON, and take the commands' options as keywords."""

    def __init__(
        self,
        model: str | Path,
        *,
        tools: Tools | Mapping[str, Any] | None = None,
        environment_factory: Environments | None = None,
        **settings: Any,
    ) -> None:
        given = GivenTools.of(tools, environment_factory)
        self._config = config = validate(LoadConfig, {"model": model, "tools": given.section, **settings})
        description, self._has_own_reward = describe_model(model_location(config.model)), False
        if not (path := find_forecaster(description.name, config.forecaster)):
            raise self._refusal(f"has no forecaster{f' at {config.forecaster}' if config.forecaster else ''}", False)
        try:
            self._saved = saved = read_forecaster(path)
        except SelfcastError as error:
            raise self._refusal(f"has no usable forecaster: {error}", True) from None
        self._has_own_reward = saved.conditions.grader is None
        if saved.model_digest != model_digest(description):
            raise self._refusal(f"has other weights, or another chat template, than {path} was made for", True)
        self.conditions = saved.conditions
        self._files = UserFiles()
        with self._files, given.opened(given.over(saved.conditions.tools.model_dump(), config.model)) as toolbox:
            self._model = FrozenModel(description, saved.conditions.prompt, config.compute, toolbox=toolbox)
        self._stronger: dict[str, Respondent] = {}

    def forecast(self, problem: Question, **settings: Any) -> Record:
        return _only(self.forecast_all([problem], **settings))

    def forecast_all(self, data: Data, on_progress: OnProgress = _silent, **settings: Any) -> Iterator[Record]:
        """A record per row, in order, as they are made. That of a row that cannot be used has an `error`."""
        return self._forecasts(data, validate(AskConfig, settings), "evaluation", on_progress)

    def solve(self, problem: Question, **settings: Any) -> Record:
        return _only(self.solve_all([problem], **settings))

    def solve_all(self, data: Data, on_progress: OnProgress = _silent, **settings: Any) -> Iterator[Record]:
        config = validate(SolveConfig, settings)
        written, first = self._is_written(config), Respondent(self._model, self.conditions)
        if (
            not written
            and self._saved.head
            and not len(self._saved.head.calibration)
            and (config.escalate_to or config.votes > 1)
        ):
            raise self._refusal("forecasts rewards but no pass rates, which votes and escalation need", True)
        if config.hints:
            self._require_written("hints")
        if (name := config.escalate_to) and name not in self._stronger:
            self._stronger[name] = Respondent.stronger(name, self.conditions, self._config.compute, self._model.toolbox)

        def work(entries: Sequence[Entry]) -> Iterator[Record]:
            predictions = self._predict(entries, config, written, with_notions=config.hints)
            pairs = list(zip(entries, predictions, strict=True))
            usable = [(entry.problem, one) for entry, one in pairs if entry.problem and isinstance(one, Prediction)]
            solved = iter(route_and_solve(usable, first, self._stronger.get(name or ""), config))
            for entry, one in pairs:
                if isinstance(one, str):
                    yield {"error": one}
                else:
                    record = next(solved)
                    yield record | _gold(entry, record) | {"forecast": dict(vars(one)), "error": record.get("error")}

        return self._stream(data, config, "evaluation", work, "solving", on_progress)

    def curate(self, data: str | Path, out: str | Path, on_progress: OnProgress = _silent, **settings: Any) -> Record:
        """Write the rows whose rewards are expected to spread most to `out`, in their order and layout."""
        config = validate(CurateConfig, settings)
        self._is_written(config)
        return Curation(data, out, config).write(self._forecasts(data, config, "training", on_progress))

    def _forecasts(self, data: Data, config: AskConfig, purpose: Purpose, on_progress: OnProgress) -> Iterator[Record]:
        written = self._is_written(config)

        def work(entries: Sequence[Entry]) -> Iterator[Record]:
            for one in self._predict(entries, config, written):
                yield {"error": one} if isinstance(one, str) else {**vars(one), "error": None}

        # No answer is used, so none can be ambiguous.
        config = config.model_copy(update={"dataset": config.dataset.model_copy(update={"answer_is": "text"})})
        return self._stream(data, config, purpose, work, "forecasting", on_progress)

    def _predict(
        self, entries: Sequence[Entry], config: AskConfig, written: bool, with_notions: bool = False
    ) -> list[Prediction | str]:
        """For each entry its prediction, or why it has none."""
        model, conditions, head = self._model, self.conditions, self._saved.head
        results: list[Prediction | str] = [entry.fault or "" for entry in entries]
        problems, prompts = {}, []
        for at, entry in enumerate(entries):
            if entry.problem:
                problem = as_trained(entry.problem, conditions.grader)
                try:
                    prompts.append(checked_prompt(problem, model, conditions, written or with_notions))
                    problems[at] = problem
                except SelfcastError as error:
                    results[at] = str(error)
        if problems and head and not written:
            for at, instant in zip(
                problems, instant_predictions(prompts, model, head, conditions, config), strict=True
            ):
                results[at] = instant
        if problems and (written or with_notions):
            for at, own in zip(
                problems, written_predictions([*problems.values()], model, conditions, config), strict=True
            ):
                if not isinstance(known := results[at], Prediction):
                    results[at] = own or "the model wrote no forecast with a pass rate"
                elif own:
                    spent = known.tokens_read + own.tokens_read, own.tokens_written
                    results[at] = replace(known, notions=own.notions, tokens_read=spent[0], tokens_written=spent[1])
        return results

    def _stream(
        self,
        data: Data,
        config: AskConfig,
        purpose: Purpose,
        work: Callable[[Sequence[Entry]], Iterator[Record]],
        activity: str,
        on_progress: OnProgress,
    ) -> Iterator[Record]:
        def batch(entries: Sequence[Entry]) -> list[Record]:
            # The caller's code, between batches, finds the process unchanged and no environment open.
            toolbox = self._model.toolbox
            with reusing_memory(self._model.device), self._files, closing(toolbox) if toolbox else nullcontext():
                return list(work(entries))

        entries, total = read_entries(data, config.dataset, purpose)
        return in_batches(entries, _BATCH, batch, lambda done: on_progress(activity, done, total))

    def _is_written(self, config: AskConfig) -> bool:
        """Which kind of forecast to make. A kind that cannot be relied on is refused."""
        saved = self._saved
        if config.written or (config.written is None and not saved.head and saved.written_steps):
            self._require_written("--written")
            return True
        if not saved.head:
            raise self._refusal("has no instant forecaster", False)
        if not saved.trusted:
            evidence = f"{float(saved.head.evidence):.1f} standard errors, where {saved.trust_at:g} are needed"
            raise self._refusal(f"has a forecaster that does not beat chance ({evidence})", True)
        return False

    def _require_written(self, purpose: str) -> None:
        if not self._saved.written_steps:
            raise SelfcastError(
                f"{self._config.model} was not trained to write forecasts, which {purpose} would need: "
                "train it with --method selfcast or mapr"
            )

    def _refusal(self, cause: str, overwrite: bool) -> SelfcastError:
        config = self._config
        command = how_to_fit(config.model, config.forecaster, overwrite)
        if self._has_own_reward:  # the built-in grader would judge it by another standard
            command += " --set reward.function=FILE.py:NAME"
        return SelfcastError(f"{config.model} {cause}. {command}")


def _gold(entry: Entry, solved: Record) -> Record:
    """The row's own answer, and why it could not be compared, if it has one."""
    gold = entry.problem.answer if entry.problem else ""
    unjudged = entry.problem and gold and solved["correct"] is None
    reason = (why_ungradable(entry.problem) or "the grader could not decide") if entry.problem and unjudged else None
    return {"gold": gold or None, "ungraded": entry.fault or reason}


def _only(records: Iterator[Record]) -> Record:
    [record] = records
    if record["error"]:
        raise SelfcastError(record["error"])
    return {name: value for name, value in record.items() if name not in ("row", "source", "id", "error")}

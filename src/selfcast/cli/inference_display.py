"""What `forecast`, `solve` and `curate` show."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from selfcast.cli.console import messages, printable
from selfcast.cli.evaluation_display import show, shown_progress
from selfcast.config.inference import AskConfig, CurateConfig, LoadConfig, SolveConfig
from selfcast.config.loading import validate
from selfcast.config.presets import Settings
from selfcast.errors import SelfcastError
from selfcast.inference.totals import Totals
from selfcast.runs.records import Record
from selfcast.tasks.data.sources import Source

if TYPE_CHECKING:  # torch waits until the settings have passed
    from selfcast.inference.model import Model

_UNFAMILIAR = "unlike the problems that the forecaster was fitted on, so the figures are guesses"
_REFIT = "`selfcast forecast --fit` fits one on your own."


def show_answers(method: str, problem: str | None, data: str | None, settings: Settings, as_json: bool) -> None:
    """Of `forecast` or `solve`."""
    kind, as_line, as_text = {
        "forecast": (AskConfig, _forecast_line, _forecast_text),
        "solve": (SolveConfig, _solution_line, _solution_text),
    }[method]
    with shown_progress() as on_progress:
        model, asked = _load(settings, kind, data)
        if data is not None:
            _show_rows(getattr(model, f"{method}_all")(data, on_progress, **asked), as_json, as_line)
            return
        record = getattr(model, method)(problem, **asked)
    show(record, as_json, as_text)


def show_curation(data: str, out: Path, settings: Settings, as_json: bool) -> None:
    with shown_progress() as on_progress:
        model, asked = _load(settings, CurateConfig, data)
        result = model.curate(data, out, on_progress, **asked)
    show(result, as_json, _curation_text)


def show_fit(data: str, settings: Settings, as_json: bool) -> None:
    from selfcast.inference.fitting import fit_forecaster

    with shown_progress() as on_progress:
        result = fit_forecaster(data=data, on_progress=on_progress, **settings)
    text = (
        "Fitted on {rollouts:,} rollouts of {problems:,} problems: the mean reward was {reward:.2f}, and "
        "{signal_share:.0%} of problems had signal.\nIt beats chance by {evidence:.1f} standard errors, "
        "and is saved as {forecaster}."
    )
    show(result, as_json, text.format_map)


def _load(settings: Settings, kind: type[AskConfig], data: str | None) -> tuple[Model, Settings]:
    """The model, and the settings that are for its method."""
    asked = {name: value for name, value in settings.items() if name not in LoadConfig.model_fields}
    validate(kind, asked)
    if data is not None:
        Source.of(data)
    from selfcast.inference.model import Model

    return Model(**{name: value for name, value in settings.items() if name not in asked}), asked


def _show_rows(records: Iterator[Record], as_json: bool, as_line: Callable[[Record], str]) -> None:
    """Each as it comes. The JSON is one object, with a row on each line."""
    totals, previous = Totals(), '{"results": ['
    for record in records:
        totals.add(record)
        if as_json:
            print(previous + ("," if record["row"] > 1 else ""))
            previous = json.dumps(record)
        else:
            line = f"not used: {record['error']}" if record["error"] else as_line(record)
            print(printable(f"{record['source']}: {line}"))
    summary = totals.summary()
    if as_json:
        print(f"{previous}\n], {json.dumps(summary)[1:]}")
        messages.print(_totals_text(summary))
    else:
        print(_totals_text(summary))
    if summary["unusable"] == summary["rows"]:
        raise SelfcastError("no row is usable")


def _totals_text(totals: Record) -> str:
    counts = {
        "unusable": "could not be used",
        "escalated": "escalated",
        "cut_off": "cut off",
        "ungraded": "with an answer that could not be graded",
    }
    parts = [
        f"{totals['rows']:,} rows",
        *(f"{totals[name]:,} {text}" for name, text in counts.items() if totals.get(name)),
    ]
    lines = ["; ".join(parts) + "."]
    if "accuracy" in totals:
        lines.append(
            "Accuracy on {0:,}: {value:.1%} ({low:.1%} to {high:.1%}).".format(totals["graded"], **totals["accuracy"])
        )
    return "\n".join(lines + _unfamiliar_lines(totals["unfamiliar"]))


def _unfamiliar_lines(count: int) -> list[str]:
    return [f"{count:,} of the rows are {_UNFAMILIAR}. {_REFIT}"] if count else []


def _rate(forecast: Record) -> str:
    if forecast["pass_rate"] is None:
        return "{reward:.3g} (spread {spread:.2g})".format_map(forecast)
    return "{pass_rate:.0%} ({low:.0%} to {high:.0%})".format_map(forecast)


def _forecast_text(forecast: Record) -> str:
    lines = [f"Reward     {_rate(forecast)}"]
    if forecast["pass_rate"] is not None:
        lines = [f"Pass rate  {_rate(forecast)}", f"Signal     {forecast['signal_chance']:.0%} of groups"]
    if forecast["length"]:
        lines.append(f"Length     {forecast['length']:,} tokens")
    if forecast["kind"] == "written":
        lines.append(f"Notions    {', '.join(forecast['notions']) or 'none that most forecasts name'}")
        lines.append("These are the model's own words, and are not calibrated.")
    return "\n".join(lines + _caution(forecast))


def _caution(forecast: Record) -> list[str]:
    return [f"This problem is {_UNFAMILIAR}. {_REFIT}"] if forecast["familiar"] is False else []


def _forecast_line(forecast: Record) -> str:
    notions = f", notions {forecast['notions']}" if forecast["notions"] else ""
    outlook = f"reward {_rate(forecast)}"
    if forecast["pass_rate"] is not None:
        outlook = f"pass rate {_rate(forecast)}, signal {forecast['signal_chance']:.0%}"
    return (
        f"{outlook}, length {forecast['length'] or 'unknown'}"
        f"{notions}{', unfamiliar' if forecast['familiar'] is False else ''}  {forecast['problem']!r:.60}"
    )


def _effort(solved: Record) -> str:
    parts = [f"forecast {_rate(solved['forecast'])}", f"{solved['tokens_written']:,} tokens"]
    parts += [f"{solved['agreeing']} of {solved['votes']} votes"] if solved["votes"] > 1 else []
    parts += [f"hints {solved['hints']}"] if solved["hints"] else []
    parts += [f"escalated to {solved['model']}"] if solved["escalated"] else []
    if solved["cut_off"]:
        parts.append("cut off in a loop" if solved["looped"] else "cut off: raise --max-new-tokens")
    return ", ".join(parts)


def _solution_text(solved: Record) -> str:
    lines = [solved["text"], "", f"Answer  {solved['answer'] or 'none found'}", f"Effort  {_effort(solved)}"]
    return "\n".join(lines + _caution(solved["forecast"]))


def _solution_line(solved: Record) -> str:
    verdict = {
        True: ", right",
        False: ", wrong",
        None: f", not graded: {solved['ungraded']}" if solved["ungraded"] else "",
    }
    answer = f"{solved['answer']!r:.80}" if solved["answer"] else "no answer"
    return f"{answer}{verdict[solved['correct']]}; {_effort(solved)}"


def _curation_text(result: Record) -> str:
    gain = "Groups expected to have signal: {kept_signal_chance:.0%} of these, {signal_chance:.0%} of all."
    if result["signal_chance"] is None:
        gain = "Expected spread of a problem's rewards: {kept_spread:.2g} for these, {spread:.2g} for all."
    lines = ["Wrote {kept:,} of {rows:,} rows to {out}.".format_map(result), gain.format_map(result)]
    if result["unusable"]:
        lines.append(f"{result['unusable']:,} could not be used; the first are:")
        lines += ["  {source}: {error}".format_map(fault) for fault in result["first_unusable"][:10]]
    return "\n".join(lines + _unfamiliar_lines(result["unfamiliar"]))

"""Putting the page together: one file, which may run its own script and styles and load nothing."""

import base64
import hashlib
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from selfcast.config.in_memory import each_location
from selfcast.reporting import answers, charts, likeness, tables
from selfcast.reporting.analyses import analyse
from selfcast.reporting.browser import sample
from selfcast.reporting.health import health
from selfcast.reporting.pools import Pool
from selfcast.reporting.savings import savings
from selfcast.reporting.wording import counted

OPENING = '<!doctype html>\n<html lang="en" data-made-by="selfcast report">'
_PAGE = Path(__file__).parent / "page"
_QUESTIONS = {
    "Did it learn?": answers.learning,
    "What did it cost?": answers.cost,
    "What did forecasting save?": savings,
    "What looks wrong?": health,
}


def render(pools: Sequence[Pool], goals: tables.Goals) -> bytes:
    style = _read("style.css")
    script = f"/*\n{_read('vendor/LICENSE.md')}*/\n" + _read(
        "vendor/chart.umd.min.js", "dom.js", "charts.js", "browser.js"
    )
    runs = [run for pool in pools for run in pool.runs]
    environment = Environment(
        loader=FileSystemLoader(_PAGE), autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(asdict=asdict, counted=counted, each_location=each_location)
    page = environment.get_template("report.html").render(
        policy=f"default-src 'none'; script-src {_digest(script)}; style-src {_digest(style)}; img-src data:; "
        "base-uri 'none'; form-action 'none'",
        style=style,
        script=script,
        pools=pools,
        runs=runs,
        answers=[{question: answer(pool) for question, answer in _QUESTIONS.items()} for pool in pools],
        comparison=list(tables.comparison(pools, goals)),
        unlike=list(likeness.warnings(pools)),
        learning=charts.learning_charts(pools),
        rewards=charts.reward_charts(pools),
        sets=charts.set_charts(pools),
        tools=charts.metric_charts(pools, charts.TOOLS),
        health=charts.metric_charts(pools, charts.ROLLOUTS),
        forecasts=charts.metric_charts(pools, charts.FORECASTS),
        analyses=[(pool, analysis) for pool in pools if (analysis := analyse(pool))],
        sample=sample(runs),
        settings=tables.settings(pools),
    )
    return f"{OPENING}\n{page}".encode(errors="backslashreplace")  # A name may hold lone surrogates.


def _read(*names: str) -> str:
    return "\n".join((_PAGE / name).read_text(encoding="utf-8") for name in names)


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"

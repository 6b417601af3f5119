import numpy as np
import pytest
from made_up_runs import charts_of, make_run, words_of

from selfcast.reporting.api import report


def report_of(folder, calls, errors):
    """`calls` and `errors` are each step's own. A run stores their totals."""

    def metrics(step):
        return {"turns": 2.5, "tool_calls": sum(calls[:step]), "tool_errors": sum(errors[:step])}

    return report(make_run(folder / "run", np.linspace(0, 1, len(calls) + 1), metrics=metrics))


def test_a_steps_calls_and_errors_are_plotted(tmp_path):
    page = report_of(tmp_path, [10, 0, 40], [5, 0, 4])
    points = {title: chart["series"][0]["points"] for title, chart in charts_of(page).items()}
    assert points["Tool calls in a step"] == [[1, 10], [2, 0], [3, 40]]
    assert points["Tool calls that ended in an error"] == [[1, 0.5], [3, 0.1]]
    assert points["Turns in a rollout"][-1] == [3, 2.5]
    assert "It made 50 tool calls, with 9 errors." in words_of(page)


@pytest.mark.parametrize(
    ("calls", "errors", "finding"),
    [(10, 1, "Nothing found"), (10, 4, "40% of tool calls end in an error"), (0, 0, "no tool is called")],
)
def test_only_late_trouble_with_tools_is_flagged(tmp_path, calls, errors, finding):
    assert finding in words_of(report_of(tmp_path, [10] * 4 + [calls] * 4, [9] * 4 + [errors] * 4))


def test_a_run_without_tools_has_no_figures_for_them(tmp_path):
    assert "tool call" not in words_of(report(make_run(tmp_path / "run"))).lower()


@pytest.mark.parametrize(
    ("prints", "turns", "difference"),
    [
        ({}, 4, "its tools or environment"),
        ({"tool code": "b"}, 4, "its tools or environment"),
        ({"tool code": "a"}, 8, "tools.max_turns"),
    ],
)
def test_runs_with_other_tools_are_not_comparable(tmp_path, prints, turns, difference):
    first = make_run(tmp_path / "first", prints={"tool code": "a"}, tools={"max_turns": 4})
    second = make_run(tmp_path / "second", prints=prints, tools={"max_turns": turns}, lr=0.1)
    assert f"second differs from first in {difference}." in words_of(report([first, second], tmp_path / "page.html"))


def test_either_limit_may_cut_a_conversation_off(tmp_path):
    tools = {"functions": "calculator", "max_turns": 4}
    run = make_run(tmp_path / "run", np.linspace(0, 1, 9), metrics=lambda step: {"cut_off_share": 0.4}, tools=tools)
    assert "limit of 512 tokens or 4 turns. Raise --max-new-tokens or tools.max_turns." in words_of(report(run))

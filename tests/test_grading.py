from concurrent.futures import ThreadPoolExecutor

import pytest

from selfcast import grade
from selfcast.tasks.grading import pool


@pytest.mark.parametrize(
    ("response", "gold", "correct"),
    [
        ("So \\boxed{\\frac{1}{2}}.", "0.5", True),
        ("\\boxed{(x-5)(x+2)}", "x^2-3x-10", True),
        ("\\boxed{1,080}", "Work.\n#### 1080", True),
        ("The answer is 52.", 52, True),
        ("\\boxed{3}, no: \\boxed{4}", "3", False),
        ("\\boxed{3}, no: \\boxed{", "3", False),
        ("<think>\\boxed{3}</think> Unsure.", "3", False),
        ("", "0", False),
    ],
)
def test_math(response, gold, correct):
    assert grade(response, gold).correct is correct


@pytest.mark.parametrize(
    ("response", "answer"),
    [("3 + 4 = 7.", "7"), ("9-2", "2"), ("is .5", ".5"), ("is 1/2", "1/2"), ("is -1,200.5", "-1,200.5"), ("?", None)],
)
def test_last_number(response, answer):
    assert grade(response, "7", "last-number").answer == answer


def test_endless_work_is_ended_from_any_thread_and_is_not_called_wrong(monkeypatch):
    monkeypatch.setattr(pool, "TIME_LIMIT", 1.0)
    with ThreadPoolExecutor(1) as threads:
        verdict = threads.submit(grade, "\\boxed{9^{9^{9^{9}}}}", "\\sqrt{2}").result()
    assert (verdict.correct, verdict.graded) == (False, False)
    assert grade("\\boxed{\\sqrt{4}}", "2").correct

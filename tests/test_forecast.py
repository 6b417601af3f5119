import json
from dataclasses import asdict
from pathlib import Path

import pytest
from tiny import read_jsonl

from selfcast import Forecast, parse_forecast

OBJECT = '{"math_notion": ["parity"], "pass_rate": 3, "solution_length": 90}'
PARSED = Forecast(["parity"], 3, 90)
DRAFT = '{"math_notion": ["guess"], "pass_rate": 8, "solution_length": 1}'


@pytest.mark.parametrize(
    "case", read_jsonl(Path(__file__).parent / "cases/forecasts.jsonl"), ids=lambda case: case["id"]
)
def test_hard_cases(case):
    assert asdict(parse_forecast(case["text"])) == case["expect"]


@pytest.mark.parametrize(
    "text",
    [
        OBJECT,
        f"the prompt opened it {DRAFT}</meta>{OBJECT}",
        f"<think>{DRAFT}</think><meta>x</meta>{OBJECT}",
        f"<meta>a stray <think></meta>{OBJECT}",
        f"<meta>x</meta>{OBJECT}</meta>",
        f'<meta>x</meta>{OBJECT} in the form {{"pass_rate": int}}',
        OBJECT[:-1] + ", ...}",
        f"<meta>x</meta>{DRAFT} No, rather: {OBJECT}",
        f"<meta>x</meta>{OBJECT} I reasoned between <meta> and </meta>.",
        f"<meta>x</meta>{OBJECT} so {{x: x > 0}} and \\frac{{1}}{{2}}",
        f"<meta>x</meta>It's the set \\{{n: n is odd, so {OBJECT}",
        f'<meta>x</meta>{{"forecast": {OBJECT}}}',
        '{"math_notion": ["parity",]\n "pass_rate": 3.0 /* of 8 */\n "solution_length": 9e1 # tokens\n}',
        "{“math_notion”: [“parity”], “pass_rate”: 3, “solution_length”: 90}",
    ],
)
def test_the_last_object_after_the_reasoning_counts(text):
    assert parse_forecast(text) == PARSED


@pytest.mark.parametrize(
    "text", ["", f"<meta>{DRAFT}</meta>", f"<think>{DRAFT}", f"{DRAFT}<meta>x</meta>", OBJECT[:-2]]
)
def test_drafts_and_cut_off_objects_give_nothing(text):
    assert parse_forecast(text) == Forecast()


@pytest.mark.parametrize(
    "value", ["0", "8193", "1,500", "90.5", "NaN", "1e999", "[90]", "90 tokens", "80-100", "9" * 5000]
)
def test_an_invalid_length_costs_that_field_alone(value):
    assert parse_forecast(OBJECT.replace("90", value)) == Forecast(["parity"], 3, None)


def test_apostrophes_inside_single_quotes():
    assert parse_forecast("{'math_notion': ['Bayes' rule', 'Euler's line']}").notions == ["Bayes' rule", "Euler's line"]


def test_length_is_bounded_by_the_runs_limit():
    assert [parse_forecast(OBJECT, max_length=limit).length for limit in (89, 90)] == [None, 90]


@pytest.mark.parametrize(
    "notion", ["\\frac{a}{b}", "\\theta, \\binom{n}{k}", 'the "trick"', "a // b # c", "é 😀", "[0, 1)"]
)
def test_notions_keep_their_text(notion):
    escaped, raw = json.dumps(notion), '"' + notion.replace('"', '\\"') + '"'
    for written in (escaped, raw):
        assert parse_forecast(OBJECT.replace('"parity"', written)).notions == [notion]


@pytest.mark.parametrize("noise", ['{"a": ', "{a:[", '{"\\"', "{a:/* ", "<meta>", "{ "])
def test_long_noise_is_survived(noise):
    assert parse_forecast(noise * 20_000) == Forecast()

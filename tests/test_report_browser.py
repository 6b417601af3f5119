import os
import re
import shutil

import pytest
from made_up_runs import advice, conversation, forecast, make_run, make_scored_run, problem, scored, solution

from selfcast.reporting.api import report

CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")
playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

HOSTILE = "</script><!--<img src=x onerror=\"document.title='owned'\">{{ 7 * 7 }}&amp;" + "w" * 200
PROBLEMS = [
    problem("plain", solutions=[solution(True, "Use prime numbers.")], forecasts=[forecast(8, ["prime number"])]),
    problem("skipped", (), gated=True, advice=advice(skip=True), forecasts=[forecast(0)]),
    problem("stopped", solutions=[solution(False, stop="cutoff", answer=None)], advice=advice(cutoff=10)),
    problem("checked", audited=True, advice=advice(), instant={"pass_rate": 0.4, "length": 10}),
    problem("misjudged", (False, False), audited=True, advice=advice(), forecasts=[forecast(8)]),
]


@pytest.fixture(scope="module")
def chromium():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def show(chromium, tmp_path):
    """Opens a report. Every test also checks that nothing was logged or requested, and that the page fits a phone."""
    page, complaints, out = chromium.new_page(viewport={"width": 360, "height": 740}), [], tmp_path / "page.html"
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", lambda error: complaints.append(error))
    page.on("request", lambda request: request.url == out.as_uri() or complaints.append(request.url))

    def opened(*runs):
        page.goto(report(runs, out).as_uri())
        return page

    yield opened
    page.evaluate("document.querySelectorAll('details').forEach((details) => (details.open = true))")
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert page.evaluate("[...document.querySelectorAll('canvas')].every((canvas) => Chart.getChart(canvas))")
    expect(page.locator("figure table")).to_have_count(page.locator("figure").count())
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert not complaints
    page.close()


def test_filters_narrow_the_list(show, tmp_path):
    page = show(make_run(tmp_path / "a", (0, 1), PROBLEMS), make_run(tmp_path / "b", (0, 1), lr=0.1))
    listed = page.locator(".preview")
    for filters, names in {
        ("gated",): ["skipped"],
        ("cut by forecast",): ["stopped"],
        ("audited",): ["checked", "misjudged"],
        ("badly forecast",): ["misjudged"],
        ("audited", "signal"): ["checked"],
        ("audited", "gated"): [],
    }.items():
        boxes = [page.locator(f"input[value='{name}']") for name in filters]
        for box in boxes:
            box.check()
        expect(listed).to_have_text(names)
        expect(page.locator(".statement")).to_have_text(names[:1])
        for box in boxes:
            box.uncheck()
    page.get_by_role("searchbox").fill("PED")
    expect(listed).to_have_text(["skipped", "stopped"])
    page.get_by_role("searchbox").fill("")
    page.get_by_label("Run", exact=True).select_option("b")
    expect(listed).to_have_text(["What is 1 + 1?"])


def test_filters_that_the_browser_restores_are_applied(show, tmp_path):
    page = show(make_run(tmp_path / "a", (0, 1), PROBLEMS))
    page.locator("input[value='audited']").check()
    page.get_by_role("searchbox").fill("check")
    page.goto("about:blank")
    page.go_back()
    expect(page.locator("input[value='audited']")).to_be_checked()
    expect(page.locator(".preview")).to_have_text(["checked"])


def test_a_program_keeps_its_lines(show, tmp_path):
    program = f"def f(x):\n    if x:\n        return '{'w' * 200}'"
    page = show(make_run(tmp_path / "a", (0, 1), [problem(gold=program, solutions=[solution(True, answer=program)])]))
    expect(page.locator(".program")).to_have_count(2)
    assert page.locator(".program").all_inner_texts() == [program, program]


def test_a_conversation_is_shown_turn_by_turn(show, tmp_path):
    turns = "Find a prime.", ("sieve", "No prime.", True), ("clock", "", False), "So 2."
    failing = problem("failing", solutions=[conversation(*turns)], forecasts=[forecast(notions=["prime"])])
    page = show(make_run(tmp_path / "a", (0, 1), [problem(solutions=[conversation("So 2.")]), failing]))
    expect(page.locator(".rollout .facts .note")).to_have_text("10 tokens · 1 turn · 0 tool calls · reward 1")
    page.locator("input[value='tool error']").check()
    expect(page.locator(".preview")).to_have_text(["failing"])
    expect(page.locator(".rollout .facts .note")).to_have_text("10 tokens · 2 turns · 2 tool calls · reward 1")
    expect(page.locator(".speaker")).to_have_text(["Model, turn 1", "Tool sieve error", "Tool clock", "Model, turn 2"])
    expect(page.locator(".speaker + *")).to_have_text(["Find a prime.", "No prime.", "No text.", "So 2."])
    expect(page.locator("mark")).to_have_count(1)


def test_an_environment_may_give_the_whole_problem(show, tmp_path):
    broken = solution(None, "") | {"turns": []}
    rollouts = [broken, conversation("Is it 3?") | {"observation": "Find my number."}]
    page = show(make_run(tmp_path / "a", (0, 1), [problem("", solutions=rollouts)]))
    expect(page.locator(".preview")).to_have_text(["Find my number."])
    expect(page.locator(".turns li > *")).to_have_text(["Environment", "Find my number.", "Model, turn 1", "Is it 3?"])


def test_a_rollout_says_why_it_is_ungraded(show, tmp_path):
    stored = [{"reason": "The gold is no number."}, {"fault": "timeout"}, {"fault": None}]
    rollouts = [*(solution(None) | one for one in stored), solution(False) | {"reason": "It is unfinished."}]
    page = show(make_run(tmp_path / "a", (0, 1), [problem(solutions=[*rollouts, solution(True)])]))
    expect(page.locator(".reason")).to_contain_text(["no number", "timeout_seconds", "could not decide", "unfinished"])
    expect(page.locator(".reason")).to_have_count(4)


def test_rewards_stand_in_for_verdicts(show, tmp_path):
    rollouts = [scored(-1250.5, rewards={"judge": -1251.5, "format": 1, "tests": None}), scored(0.5, correct=True)]
    instant = {"pass_rate": None, "reward": -600, "spread": 500, "length": 10}
    page = show(make_scored_run(tmp_path / "a", (-900, -100), [problem(solutions=rollouts, instant=instant)]))
    expect(page.locator(".rewards .tag")).to_have_text(["judge -1,251.5", "format 1", "tests –"])
    expect(page.locator("#problem td")).to_have_text(
        ["What happened", "-625", "625.5", "Instant forecast", "-600", "500"]
    )
    expect(page.locator("#problem")).not_to_contain_text(re.compile("right|wrong"))


def test_the_keyboard_walks_through_problems(show, tmp_path):
    page = show(make_run(tmp_path / "a", (0, 1), PROBLEMS))
    view = page.locator("#problem")
    expect(view.locator("mark")).to_have_text("prime numbers")
    expect(view.locator(".rollout .facts > *")).to_have_text(["right", "10 tokens · reward 1", "answer 2"])
    page.get_by_role("searchbox").focus()
    for key in ("Tab", "ArrowDown"):
        page.keyboard.press(key)
    expect(view).to_contain_text("No rollouts: the problem was gated")
    page.keyboard.press("ArrowDown")
    expect(view.locator(".rollout .facts > *")).to_contain_text(["wrong", "cut by forecast", "no answer extracted"])
    page.keyboard.press("End")
    expect(view.locator("td")).to_have_text(["What happened", "0%", "–", "Written forecasts", "100%", "10"])


def test_hostile_text_stays_text(show, tmp_path):
    text = f"{HOSTILE} \ud800 \0 \u2028"
    talk = conversation(text, (text, text, True)) | {"observation": text}
    record = problem(
        text,
        gold=text,
        source=text,
        advice=advice(hints=[text]),
        solutions=[solution(True, text, answer=text) | {"reason": text, "rewards": {text: 2}}, talk],
        forecasts=[forecast(notions=[text, "img src"], text=text)],
    )
    name = "<img src=x onerror=alert(1)>\"'" + os.fsdecode(b"\xff")
    page = show(make_run(tmp_path / name, (0, 1), [record], model=HOSTILE, data=HOSTILE), make_run(tmp_path / "b"))
    page.locator(".forecast summary").click()
    for place in (
        ".about .note",
        ".preview",
        ".statement",
        ".rollout pre",
        "code",
        ".notion",
        ".forecast pre",
        ".reason",
        ".rewards",
        ".model pre",
        ".tool pre",
        ".speaker code",
    ):
        expect(page.locator(place).first).to_contain_text(HOSTILE)
    expect(page.locator("h1")).to_contain_text("<img src=x onerror=alert(1)>\"'")
    assert page.locator("img").count() == 0 and page.title().endswith("selfcast report")


def test_the_policy_blocks_a_script_that_got_in(chromium, tmp_path):
    out = report(make_run(tmp_path / "a"))
    out.write_bytes(out.read_bytes().replace(b"<main>", b"<main><script>document.title = 'owned'</script>"))
    page = chromium.new_page()
    page.goto(out.as_uri())
    assert page.title() == "a · selfcast report"


@pytest.mark.parametrize("accuracies", [(), (0.1,), (None, None)])
def test_a_run_that_has_just_begun_opens(show, tmp_path, accuracies):
    expect(show(make_run(tmp_path / "a", accuracies)).locator(".headline").first).to_have_text("Too early to tell")


def test_seeds_are_drawn_as_a_band(show, tmp_path):
    page = show(*(make_run(tmp_path / f"a-{seed}", (0.1, end), seed=seed) for seed, end in enumerate((0.4, 0.6))))
    page.locator("canvas").first.scroll_into_view_if_needed()
    expect(page.locator("canvas").first).to_have_attribute("width", re.compile(r"\d"))
    ends = page.evaluate("Chart.getChart(document.querySelector('canvas')).data.datasets.map((set) => set.data[1].y)")
    assert ends == [0.5, 0.4, 0.6]

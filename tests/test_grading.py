import subprocess
import sys
import threading

import pytest

from selfcast import SelfcastError, grade
from selfcast.tasks.grading import graders
from selfcast.tasks.grading.graders import ANSWER_FORMAT, grade_all, is_matchable, same_answer
from selfcast.tasks.grading.pool import Asker
from selfcast.tasks.grading.verdict import Rubric, Verdict
from selfcast.tasks.thinking import thinking_opened_by

TEXT_GRADERS = [grader for grader in ANSWER_FORMAT if grader != "code"]
INERTIA = Rubric("number", 0.05, unit=r"$10^{-47} \mathrm{~kg} \mathrm{~m}^2$")
ENTROPY = Rubric("number", 0.05, unit=r"$\mathrm{J} \mathrm{K}^{-1} \mathrm{~mol}^{-1}$")
TRUTH = Rubric("choice", choices={"A": "True", "B": "False", "C": "Unknown"})


@pytest.mark.parametrize(
    ("answer", "gold", "rubric", "correct"),
    [
        (r"4.47 \times 10^{33} \, \text{erg s}^{-1}", "4.5e33", "number", True),
        ("1.57", "1.6", "number", True),
        ("1.54", "1.6", "number", False),
        ("1.4", "1", "number", False),
        ("102", "100", "number", False),
        ("104", "100", Rubric("number", 0.05), True),
        ("100.1", "100", Rubric("number", 0.0), False),
        ("2e-30", "1e-30", "number", False),
        ("1e-9", "0", "number", False),
        (r"v \approx 3.0 m/s", "3", "number", True),
        ("0.878", "np.arcsin(10/13)", "number", True),
        (r"\frac{t}{m}", r"\frac{1}{m} t", "number", True),
        (r"1.001 t", "t", "number", False),
        ("-1.64", "−1.642876", "number", True),
        ("89000", "89,034.79", "number", True),
        ("1.9", "+1.91", INERTIA, True),
        (r"1.9\times10^{-47}\,\text{kg}\cdot\text{m}^2", "1.91", INERTIA, True),
        (r"1.9\times10^{-46}", "1.91", INERTIA, False),
        (r"1.9\text{ kg m}^2", "1.91", INERTIA, False),
        (r"20 \text{ J/(mol·K)}", "20.1", ENTROPY, True),
        (r"0.02 \text{ kJ/mol K}", "20.1", ENTROPY, True),
        (r"20 \text{ kJ/mol K}", "20.1", ENTROPY, False),
        (r"5 \, \mu\text{C}", "5", Rubric("number", unit=r"$\mu \mathrm{C}$"), True),
        (r"5 \text{ C}", "5", Rubric("number", unit=r"$\mu \mathrm{C}$"), False),
        (r"25^\circ\text{C}", "25", Rubric("number", unit=r"${ }^{\circ} \mathrm{C}$"), True),
        ("18.75", r"$18.8^{\circ}$", Rubric(margin=0.1), True),
        ("18.6", r"$18.8^{\circ}$", Rubric(margin=0.1), False),
        ("1,080", "Work.\n#### 1080", "math", True),
        ("52", 52.0, "math", True),
    ],
)
def test_numbers(answer, gold, rubric, correct):
    assert grade(f"\\boxed{{{answer}}}", gold, rubric) == Verdict(correct, answer)


@pytest.mark.parametrize(
    ("response", "gold", "rubric", "correct"),
    [
        (r"\boxed{\text{(G)}}", "G", "choice", True),
        (r"\boxed{3}", "3", "choice", True),
        ("The correct option is: **b**.", "B", "choice", True),
        ("B) False", "B", TRUTH, True),
        (r"\boxed{\text{B) False}}", "B", TRUTH, True),
        (r"\boxed{\text{false}}", "B", TRUTH, True),
        (r"\boxed{B}", "False", TRUTH, True),
        ("Answer: B. It does not follow.", "B", TRUTH, True),
        (r"\boxed{12}", "B", Rubric("choice", choices={"A": "1", "B": "12"}), True),
        (r"\boxed{B) True}", "B", TRUTH, False),
        (r"\boxed{B) False, C) Unknown}", "B", TRUTH, False),
        (r"\boxed{\text{True or False}}", "B", TRUTH, False),
        (r"\boxed{A} or \boxed{B}", "B", TRUTH, False),
        (r"\boxed{(A) or (B)}", "A", "choice", False),
        ("The answer is C (argon).", "C", "choice", True),
        ("The answer is B (False).", "B", TRUTH, True),
        ("Answer: The statement is false.", "B", TRUTH, True),
        (r"\boxed{72}", r"\textbf{(D)}\ 72", "choice", True),
        (r"\boxed{B}", "<answer>B</answer>", "choice", True),
        ("The answer is B (True).", "B", TRUTH, False),
        ("The answer is B (or C).", "B", "choice", False),
        ("Answer: The statement is not false.", "B", TRUTH, False),
        (r"\boxed{AB}", "A", "choice", False),
        ("The answer is not A", "A", "choice", False),
        ("The answer is a mystery", "A", "choice", False),
    ],
)
def test_choice(response, gold, rubric, correct):
    assert grade(response, gold, rubric).correct is correct


@pytest.mark.parametrize(
    ("response", "gold", "correct"),
    [
        ('[ANSWER]"a"[/ANSWER]', "'a'", True),
        ("[ANSWER]\nassert f('==') == {2: 0, 1: 'é'}\n[/ANSWER]", "{1: 'é', 2: 0}", True),
        ("So:\n```python\nassert f(1) == [1,2]\n```", "[1, 2]", True),
        ("The answer is `(1, 2)`.", "(1, 2)", True),
        (r"\boxed{\{1: \text{'a'}\}}", "{1: 'a'}", True),
        ('"a####b"', "'a####b'", True),
        ("'b'", "'a####b'", False),
        ("[1, 2]", "(1, 2)", False),
        ("'1'", "1", False),
        ("[ANSWER]1 + 1[/ANSWER]", "2", False),
        ("[ANSWER]len('ab')[/ANSWER]", "2", False),
        ("[ANSWER]2", "2", False),
        ("{[]: 1}", "2", False),
    ],
)
def test_python_value(response, gold, correct):
    assert grade(response, gold, "python-value").correct is correct


@pytest.mark.parametrize(
    ("response", "answer"),
    [("3 + 4 = 7.", "7"), ("9-2", "2"), ("is .5", ".5"), ("is 1/2", "1/2"), ("is -1,200.5", "-1,200.5"), ("?", None)],
)
def test_last_number(response, answer):
    assert grade(response, "7", "last-number").answer == answer


def test_plain_numbers_need_no_thread_and_no_worker(monkeypatch):
    monkeypatch.setattr(graders.ThreadPoolExecutor, "submit", None)
    pairs = [("2/3", "0.6666666667"), ("43", "43.0"), ("007", "7"), ("1/0", "7"), ("9" * 9000, "7"), (".67", "2/3")]
    verdicts = grade_all((response, gold, Rubric("last-number")) for response, gold in pairs)
    assert [verdict.correct for verdict in verdicts] == [True] * 3 + [False] * 3


@pytest.mark.parametrize("grader", TEXT_GRADERS)
def test_an_empty_gold_is_never_matched(grader):
    assert not any(grade(response, " ", grader).correct for response in ("", r"\boxed{ }", "0", "''"))


@pytest.mark.parametrize(
    "piece", ["1", "(", "\\text{", "\\frac{", "a ", "1:", "0.", "x=", "9^", "1\\pm", "\\text{km}^9"]
)
def test_a_runaway_box_is_wrong(piece, monkeypatch):
    class NeverSame(Asker):
        def __call__(self, question):
            return False

    monkeypatch.setattr(graders, "Asker", NeverSame)
    answer = piece * (1900 // (len(piece) + piece.count("{")))
    assert not grade(f"\\boxed{{1{answer}1{'}' * (answer.count('{') - answer.count('}'))}}}", "7").correct


def test_code_is_left_to_its_tests_once_per_response_and_in_parallel(monkeypatch):
    monkeypatch.setattr(graders, "usable_cores", lambda: 2)
    together, seen = threading.Barrier(2, timeout=10), []

    class Tests:
        def grade(self, response):
            seen.append(response)
            together.wait()
            return Verdict(response == "good")

    code = Rubric("code", tests=Tests())
    verdicts = grade_all([("good", "", code), ("1", "1", Rubric()), ("bad", "", code), ("good", "", code)])
    assert [verdict.correct for verdict in verdicts] == [True, True, False, True]
    assert sorted(seen) == ["bad", "good"]


def test_a_batch_keeps_rubrics_apart():
    verdicts = grade_all(("104", "100", Rubric("number", tolerance)) for tolerance in (0.05, 0.01))
    assert [verdict.correct for verdict in verdicts] == [True, False]


def test_same_answer():
    assert same_answer("0.5", r"\frac12", Rubric())
    assert same_answer("False", "(B)", TRUTH)
    assert same_answer("1.91", "1.91e-47", INERTIA)
    assert same_answer("1", "2", Rubric()) is False


@pytest.mark.parametrize(("grader", "message"), [("maths", "use one of math"), ("code", "needs the problem's tests")])
def test_errors(grader, message):
    with pytest.raises(SelfcastError, match=message):
        grade("1", "1", grader)


def test_import_is_light():
    check = "import sys, selfcast; selfcast.grade('1/2', 0.5); sys.exit(bool({'sympy', 'torch'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", check], check=True)


@pytest.mark.parametrize(
    ("response", "correct"),
    [("\\boxed{5} \\boxed{7}", False), ("\\boxed{7}\n\\boxed{7}", True), ("a = \\boxed{5}\nb = \\boxed{7}", True)],
)
def test_guesses_listed_with_only_spaces_between_are_one_list(response, correct):
    assert grade(response, "7").correct is correct


@pytest.mark.parametrize(
    "form",
    ["@ (if not, #)", "@ oder #", "@ 或者 #", "@ vs. #", "@ | #", "- @\n- #", "@, but I think # is possible too"],
)
def test_further_hedges_match_neither_guess(form):
    response = form.replace("@", "\\boxed{3}").replace("#", "\\boxed{4}")
    assert not grade(response, "3").correct and not grade(response, "4").correct


@pytest.mark.parametrize("response", ["\\boxed{0.33} or exactly \\boxed{1/3}", "The answer is 1/3, not 1/2."])
def test_a_refinement_or_a_contrast_is_no_hedge(response):
    assert grade(response, "\\frac{1}{3}").correct


@pytest.mark.parametrize(
    "marks",
    [
        *(f"<{tag}> </{tag}>" for tag in ("thinking", "thought", "seed:think", "mm:think")),
        *("<|START_THINKING|> <|END_THINKING|>", "<|channel>thought <channel|>"),
    ],
)
def test_other_models_thinking_has_no_answer_until_it_ends(marks):
    opening, closing = marks.split()
    assert thinking_opened_by(f"Q\n{opening}\n").closing.strip() == closing
    assert not grade(f"{opening}\\boxed{{4}} </think> \\boxed{{4}}", "4").correct
    assert grade(f"{opening}\\boxed{{3}}{closing}The answer is 4", "4").correct


@pytest.mark.parametrize(
    ("response", "gold", "grader", "reason"),
    [
        (r"\boxed{1/0}", "7", "math", "divides by zero"),
        (r"\boxed{1/0}", "7", "number", "divides by zero"),
        ("It is 1/0", "7", "last-number", "divides by zero"),
        (r"\boxed{7+}", "7", "math", "could not be read"),
        (r"\boxed{9^{9^{9^{9^{9}}}}}", "7", "math", "too large"),
        (r"\boxed{7+10^{-100000}}", "7", "math", "precision"),
        (rf"\boxed{{{'A' * 2001}}}", "A", "choice", "longer than 2,000"),
        ("[ANSWER]3 + 4[/ANSWER]", "7", "python-value", "not a Python literal"),
    ],
    ids=lambda value: value[:30],
)
def test_an_answer_that_cannot_be_compared_is_wrong_and_says_why(response, gold, grader, reason):
    verdict = grade(response, gold, grader)
    assert (verdict.correct, verdict.graded) == (False, True)
    assert reason in verdict.reason


@pytest.mark.parametrize(
    ("gold", "grader"),
    [("", "math"), (r"\frac{1}{0}", "math"), ("3+", "number"), ("1" * 2001, "math"), ("f(1)", "python-value")],
    ids=lambda value: value[:30],
)
def test_a_broken_gold_leaves_the_rollout_ungraded(gold, grader):
    verdict = grade(r"\boxed{7}", gold, grader)
    assert not verdict.graded and "gold" in verdict.reason


MATCHABLE = r"""
9 (apples) ¦ 8 (ft); 128 (sq. ft) ¦ 5 (fourth graders) ¦ 23个 ¦ Mrs. Hilt ¦ \text{no solution} ¦ the United States
4:30 p.m. ¦ [3,\infty) ¦ x \ne 2 ¦ \begin{pmatrix}1&2\\3&4\end{pmatrix} ¦ \textbf{(D)}\ 72 ¦ <answer>4</answer>
2103_4 ¦ 3:5 ¦ 35\% ¦ x \equiv 3 \pmod 5 ¦ 3 (mod 5) ¦ \frac{n}{n+1 ¦ \emptyset ¦ October 30 ¦ 3 hours 20 minutes
Na^+ ¦ B- ¦ f'(x) ¦ 5! ¦ > ¦ < ¦ \lfloor x \rfloor ¦ There are 18 ways. ¦ 1, 2, 3, \ldots ¦ \frac{1}{0.5}
47^\circ 15' ¦ 是 ¦ = ¦ 1/2/2020 ¦ 10/05 ¦ -\infty ¦ Na+ ¦ Cl- ¦ C++ ¦ +
"""
UNMATCHABLE = r"""
1} + 2 ¦ 3+ ¦ \frac{1} ¦ \frac{1}{0} ¦ 5/(2-2) ¦ (x+1 ¦ x= ¦ ? ¦ - ¦ \text{} ¦ rac{1}{2} ¦ 125normal{miles} ¦ ['5']
"5" ¦ \sqrt ¦ 12 (see the note on page 3) ¦ 4 if the two others cancel ¦ <b>7</b> ¦ 5�
\begin{pmatrix}1&2\\3\end{pmatrix} ¦ The claim follows at once from the lemma applied to both of the halves
First we add 2. Then we get 5 in all
"""


def golds(table):
    return [gold.strip() for row in table.strip().splitlines() for gold in row.split("¦")]


@pytest.mark.parametrize(
    ("gold", "rubric", "matchable"),
    [
        *((gold, Rubric(), True) for gold in golds(MATCHABLE)),
        *((gold, Rubric(), False) for gold in ["", "\frac{1}{2}", "2\times3", *golds(UNMATCHABLE)]),
        *((gold, Rubric("last-number"), True) for gold in ["1,080", "9 (apples)", "Work.\n#### 7", "3/4", "x=2"]),
        *((gold, Rubric("last-number"), False) for gold in ["Tom", r"\sqrt{2}", "3; 4", "1/0"]),
        *((gold, TRUTH, gold in ("B", "false")) for gold in ["B", "false", "D", "A, B"]),
        ("E\n\nF", Rubric("choice"), False),
        ("(b)", Rubric("choice"), True),
        ("{1: 'a'}", Rubric("python-value"), True),
        ("<object at 0x7f>", Rubric("python-value"), False),
        ("", Rubric("code"), False),
    ],
)
def test_is_matchable(gold, rubric, matchable, monkeypatch):
    monkeypatch.delattr(subprocess, "Popen")
    assert is_matchable(gold, rubric) is matchable

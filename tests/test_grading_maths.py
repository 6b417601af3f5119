"""The maths grader's rules, kind by kind. A row is `gold ¦ right answers ¦¦ wrong answers`."""

import json
from pathlib import Path

import pytest

from selfcast import grade

RULES = r"""
\frac{7}{16} ¦ \tfrac{14}{32} ¦ 7⁄16 ¦ {7 \over 16} ¦ 7 \div 16 ¦ \frac{7}{16} \approx 0.44 ¦¦ 0.44 ¦ \frac{7}{0}
-\frac12 ¦ \frac{1}{-2} ¦ −½ ¦ -.5 ¦ -2^{-1} ¦¦ \frac12
\frac{23}{5} ¦ 4 3/5 ¦ 4\,\dfrac35 ¦ 4⅗ ¦ 4\frac{3}{5}\text{ cups} ¦¦ 43/5 ¦ 4\cdot\frac35 ¦ 4(\frac35)
\frac{1}{6} ¦ 0.1\overline{6} ¦ 0.1\dot{6} ¦ 0.1(6) ¦ 0.1666\ldots ¦¦ 0.\overline{16} ¦ 0.167 ¦ 0.166666666667
0.6666666667 ¦ 2/3 ¦ 0.6666666666666666 ¦¦ 0.67
0.33 ¦ 33/100 ¦¦ 1/3
\pi ¦ π ¦ pi ¦ 4\arctan 1 ¦¦ 3.14159265358979 ¦ 22/7
\frac{1}{3^{40}} ¦ 3^{-40} ¦¦ \frac{1}{3^{41}} ¦ 0
0 ¦ \sin\pi ¦ -0.0 ¦ \sqrt{8}-2\sqrt{2} ¦¦ e^{-1000} ¦ \emptyset ¦ \frac{0}{0}
2^{200}\sqrt{2} ¦ 2^{200.5} ¦¦ 2^{200}\sqrt{2}+1
4.5e33 ¦ 4.5 \times 10^{33} ¦ 4.5×10³³ ¦ 45E+32 ¦¦ 4.5 \times 10^{32}
6\text{ cm} ¦ 6 ¦ 6 centimetres ¦ 6\,\mathrm{cm} ¦ 6cm ¦ 60\text{ mm} ¦¦ 6 km ¦ 6\text{ cm}^2 ¦ 6\text{ apples}
864 \mbox{ inches}^2 ¦ 864\text{ square inches} ¦ 864\text{ sq. in.} ¦ 864 in² ¦¦ 864\text{ in}
60\text{ mph} ¦ 60\text{ miles per hour} ¦¦ 60\text{ km/h}
19\text{ apples} ¦ 19 ¦ 19\text{ red apples} ¦¦ 19\text{ pears}
8000000 ¦ 8\text{ million} ¦ \$8 million ¦ 8\,000\,000 ¦ 8 000 000 ¦ 8,000,000\text{ people} ¦¦ 8\text{ billion} ¦ 8
8 ¦ 8\text{ m} ¦ \text{8 days} ¦ \text{eight} ¦ +8 ¦ 8. ¦ 2(4) ¦¦ 8m ¦ 8 abc ¦ 8\text{ millions} ¦ 8! ¦ 8i ¦ 8\pi
\$14.50 ¦ 14.5\text{ dollars} ¦ $14.50 ¦ 1450\text{ cents} ¦¦ 14.5\text{ cents} ¦ €14.50
72^\circ ¦ 72 ¦ 72\text{ degrees} ¦ 72^{\circ} ¦ \angle ABC = 72° ¦¦ 72\text{ radians} ¦ 72\%
35\% ¦ 35 ¦ 0.35 ¦ \frac{7}{20} ¦ 35 percent ¦ 35.0% ¦¦ 3500\% ¦ 3500 ¦ 3.5
33\frac{1}{3}\% ¦ \frac13 ¦ 33.\overline{3}\% ¦¦ 33\%
1,080 ¦ 1080 ¦ \$1,080.00 ¦ x = 1,080 ¦¦ 1.080 ¦ (1,080) ¦ 1, 80
100,200 ¦ 200, 100 ¦ 100200 ¦¦ 200,100
025 ¦ 25 ¦ 25.0 ¦¦ 250 ¦ 0.25 ¦ 2 5
[3,8) ¦ 3 \le x < 8 ¦ 8 > x ≥ 3 ¦ x \in \left[3, 8\right) ¦ x \ge 3 \text{ and } x < 8 ¦¦ (3,8) ¦ 3 < x \le 8
x \geqslant 7 ¦ [7,+\infty) ¦ 7 \le x ¦ 2x \ge 14 ¦ \{x \mid x \ge 7\} ¦ [7, ∞) ¦¦ x \le 7 ¦ -2x \ge -14 ¦ 7 ¦ x = 7
(-\infty,1)\cup(5,\infty) ¦ x<1 \text{ or } x>5 ¦ (-∞,1) ∪ (5,∞) ¦¦ (1,5) ¦ (5,\infty) ¦ (-\infty,1]\cup(5,\infty)
(-\infty,2)\cup(2,\infty) ¦ x \ne 2 ¦ \mathbb{R}\setminus\{2\} ¦¦ \mathbb{R}
(-\infty,\infty) ¦ \mathbb{R} ¦ \text{all real numbers} ¦¦ \infty
(9,2) ¦ x=9, y=2 ¦ y=2, x=9 ¦ (x,y)=(9,2) ¦ \langle 9,2 \rangle ¦ 9, 2 ¦¦ \{9,2\} ¦ 2, 9 ¦ (9,2,0) ¦ [9,2] ¦ 9
\{1,2,3\} ¦ \{3,1,2\} ¦ 2, 3, \text{ and } 1 ¦ {3,2,1} ¦¦ (1,2,3) ¦ \{1,2\} ¦ \{1,2,3,4\} ¦ 123
x=3, y=8 ¦ y=8, x=3 ¦ (3,8) ¦ 3, 8 ¦¦ (8,3) ¦ 8, 3 ¦ 3
$69$,$84$ ¦ 84, 69 ¦ x_1=84, x_2=69 ¦¦ 69 ¦ 69, 69 ¦ 6984
1,1,2 ¦ 2,1,1 ¦¦ 1,2,2
\frac{6}{4} \text{ OR } \frac{3}{2} ¦ 1.5 ¦¦ 2
\begin{pmatrix}1\\-2\end{pmatrix} ¦ (1,-2) ¦ \frac12\begin{bmatrix}2\\-4\\\end{bmatrix} ¦¦ (-2,1)
\begin{pmatrix}1&2\\3&4\end{pmatrix} ¦ \left[\begin{array}{cc}1&2\\3&4\end{array}\right] ¦¦ (1,2,3,4)
\begin{pmatrix}1&2\\3&4\end{pmatrix} ¦¦ \begin{pmatrix}1&3\\2&4\end{pmatrix} ¦ \begin{vmatrix}1&2\\3&4\end{vmatrix}
\frac{1\pm\sqrt5}{2} ¦ x=\frac12\pm\frac{\sqrt5}{2} ¦ \frac{1-√5}{2}, \frac{1+√5}{2} ¦¦ \frac{1+\sqrt5}{2}
\{1\pm\sqrt{5},-2\} ¦ -2, 1+\sqrt5, 1-\sqrt5 ¦¦ 1\pm\sqrt5
\text{east} ¦ East ¦ \textbf{east.} ¦ \text{the east} ¦¦ seat ¦ \text{seat} ¦ \text{not east} ¦ \text{east or west}
listen ¦ \text{Listen} ¦¦ silent
\text{(D)} ¦ (D) ¦ \textbf{(D)}\ 12 ¦ \mathrm{D} ¦ d ¦¦ \text{(D) or (E)} ¦ D, E ¦ (B)
\text{4:30 p.m.} ¦ 4:30\text{ PM} ¦ 16:30 ¦ 4:30 ¦ 04:30 pm ¦¦ 4:30\text{ a.m.} ¦ 4\text{ p.m.} ¦ 2:15 ¦ \frac{2}{15}
5:3 ¦ 5 : 3 ¦ \frac53 ¦ 10:6 ¦ 5\text{ to }3 ¦¦ 5 ¦ 5:3:1
2103_4 ¦ 2103 ¦ 2103₄ ¦ (2103)_4 ¦ 2103\text{ (base 4)} ¦ 2103_{\text{four}} ¦¦ 2103_5 ¦ 147 ¦ 2130_4
6\sqrt{2} ¦ \sqrt{72} ¦ 6√2 ¦ 6*sqrt(2) ¦ \frac{12}{\sqrt2} ¦ 6\sqrt2\text{ feet} ¦¦ 8.485 ¦ 6 ¦ \sqrt{62}
-2 ¦ \sqrt[3]{-8} ¦ 2i^2 ¦ \log_2\frac14 ¦ 4\cos 120^\circ ¦ 2e^{i\pi} ¦ -\sum_{k=0}^{1} 1 ¦¦ |-2|
x^2+2xy ¦ x(x+2y) ¦ 2yx + x² ¦ x**2 + 2*x*y ¦¦ y^2+2xy ¦ X^2+2Xy
ab+ac ¦ a(b+c) ¦¦ a(b-c)
|x| ¦ \sqrt{x^2} ¦¦ x
\lceil n/2 \rceil ¦ \lfloor\frac{n+1}{2}\rfloor ¦¦ \lfloor n/2 \rfloor + 1 ¦ n/2
\binom{2n}{n} ¦ \frac{(2n)!}{(n!)^2} ¦¦ \binom{2n}{n-1}
\cot x ¦ \frac{\cos x}{\sin x} ¦¦ \tan x
L_{\odot} M^2 ¦ M^2 L_\odot ¦¦ M^2 L
y=3x-8 ¦ 3x-8 ¦ 6x-2y-16=0 ¦ f(x)=3x-8 ¦ 3x-8=y ¦¦ x=3y-8 ¦ y=3x+8 ¦ 0=0 ¦ y<3x-8
x=5 ¦ 5 ¦ 5=x ¦ x = 2+3 = 5 ¦¦ y=5 ¦ x \ne 5
5x-7y+4=0 ¦ 7y=5x+4 ¦¦ 0 ¦ 5x-7y+4
14 ¦ 2 \cdot 7 = 14 ¦ m+n=14 ¦ \textbf{(C) } 14 ¦ \{14\} ¦¦ 13=14 ¦ 14\text{ or more} ¦ \text{at least }14 ¦ x>14
14 ¦¦ \pm 14 ¦ 14/15 ¦ [13,15] ¦ \neq 14 ¦ 14 \text{ (or 15)} ¦ 14\text{ is wrong} ¦ 14\text{ to }15 ¦ 14 \quad 15
41 ¦¦ (10^{9})! ¦ 9^{9^{9^{9^{9}}}} ¦ \binom{10^{9}}{10^{8}} ¦ 1e999999999 ¦ ((99!)!)! ¦ (x+1)^{99999}
2^{2^{100}} ¦ 4^{2^{99}} ¦¦ 2^{2^{100}+1}
-37_8 ¦ -37_{8} ¦¦ -37_9 ¦ 37_8
2ax_1 ¦ 2x_{1}a ¦¦ 2ax_2 ¦ 2a'x_1
5\text{ m} ¦ 5 m ¦ 5 \text{ or } 5.0 ¦¦ 5 s ¦ x=5, y=5 ¦ 5\text{k} ¦ 5^T
\begin{pmatrix}4\-1\end{pmatrix} ¦ \begin{pmatrix}4\\-1\end{pmatrix} ¦¦ 3
\frac{n}{n+1 ¦ \frac{n}{1+n} ¦¦ n
100000! ¦ 100000 \cdot 99999! ¦¦ 99999!
"""


def rule_cases():
    for row in RULES.strip().splitlines():
        right, wrong = row.split("¦¦")
        gold, *answers = (text.strip() for text in right.split("¦"))
        yield from ((gold, answer, True) for answer in answers)
        yield from ((gold, answer.strip(), False) for answer in wrong.split("¦"))


@pytest.mark.parametrize(("gold", "answer", "correct"), list(rule_cases()))
def test_rules(gold, answer, correct):
    verdict = grade(f"So $\\boxed{{{answer}}}$.", gold)
    assert (verdict.correct, verdict.graded) == (correct, True)


CASES = [json.loads(line) for line in (Path(__file__).parent / "cases/answers.jsonl").read_text("utf-8").splitlines()]


@pytest.mark.parametrize("case", CASES, ids=[case["id"] for case in CASES])
def test_hard_cases(case):
    verdict = grade(case["response"], case["gold"])
    assert (verdict.correct, verdict.graded) == (case["correct"], True)


@pytest.mark.parametrize(
    ("response", "answer"),
    [
        (r"So $\boxed 5$.", "5"),
        (r"So \(\boxed {5}\).", "5"),
        (r"\boxed{\boxed{5}}", "5"),
        (r"\boxed{\{1, \frac{1}{2}\}}", r"\{1, \frac{1}{2}\}"),
        (r"\boxed{5}, in \boxed format, as in \boxed{...}", "5"),
        (r"\boxed{4 is a slip. \boxed{5}", "5"),
        (r"\boxed{3}, no: \boxed{4}", "4"),
        (r"$\boxed{2}$ or $\boxed{3}$", "2, 3"),
        (r"$x=\boxed{2}$ and $y=\boxed{3}$", "2, 3"),
        (r"\boxed{3}. The answer is 4.", "3"),
        (r"\boxed{3}, no: \boxed", None),
        (r"The answer is 3. \boxed{3", None),
        (r"<think>\boxed{3}", None),
        (r"<think>\boxed{3}</think> Unsure.", None),
        ("The final answer is $7$. I hope it is correct.", "$7$"),
        ("The answer is 3. Wait, the answer is **4** because 2 + 2.", "4"),
        ("The answer is 3. Or maybe 4.", "3. Or maybe 4"),
        ("**Final Answer**\n\n\\[\n7\n\\]", "7"),
        ("<answer> 7 </answer>", "7"),
        ("3 + 4 = 7\n#### 7", "7"),
        ("3 + 4 = 7\nA: 7", "7"),
        ("A: 7 apples\nB: unknown", None),
        ("The answer to the problem is 7.\nThis answer is correct.", "7"),
        ("42", "42"),
        ("We get to 42 and stop", None),
    ],
)
def test_extraction(response, answer):
    assert grade(response, "").answer == answer

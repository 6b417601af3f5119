"""The graders on public benchmark files."""

import json
import runpy
from pathlib import Path

import pyarrow.parquet
import pytest

from selfcast.tasks.grading.extraction import final_answer
from selfcast.tasks.grading.graders import as_response, grade_all
from selfcast.tasks.grading.verdict import Rubric

BENCHMARK = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks/grading.py"))
# Outputs that state the gold answer, and are labelled wrong.
MISLABELLED = {"math": {*(f"3/{sample}" for sample in range(8)), "72/7"}, "math500": {"99/0", "148/0"}}


@pytest.mark.parametrize("source", ["math", "math500", "aime25", "gsm8k", "cruxeval-o"])
def test_published_labels(real_data, source):
    rows = list(BENCHMARK["outputs"](real_data, source))
    verdicts = BENCHMARK["grade_outputs"](rows)
    differing = {row.name for row, verdict in zip(rows, verdicts, strict=True) if verdict.correct != row.label}
    assert differing == MISLABELLED.get(source, set())


def rows_of(path):
    if path.suffix == ".parquet":
        return pyarrow.parquet.read_table(path).to_pylist()
    text = path.read_text("utf-8")
    return json.loads(text) if path.suffix == ".json" else [json.loads(line) for line in text.split("\n") if line]


def verl_gold(row):
    truth = row["reward_model"]["ground_truth"]
    return truth["target"] if isinstance(truth, dict) else truth


@pytest.mark.parametrize(
    ("files", "column", "grader"),
    [
        ("deepscaler/*.parquet", verl_gold, "math"),
        ("deepscaler/*.slice.json", "answer", "math"),
        ("math/*", verl_gold, "math"),
        ("math500/*", "answer", "math"),
        ("a[im]*/*.verl.parquet", verl_gold, "math"),
        ("a[im]*/test.jsonl", "answer", "math"),
        ("aime24/*.parquet", "answer", "math"),
        ("olympiadbench/*", lambda row: row["final_answer"][0], "math"),
        ("gsm8k/*", "answer", "last-number"),
        ("svamp/*", "Answer", "last-number"),
        ("mawps/*.json", lambda row: row["lSolutions"][0], "last-number"),
        ("mawps/*.jsonl", "target", "last-number"),
        ("minerva/test.jsonl", "answer", "number"),
        ("minerva/*solutions.jsonl", lambda row: final_answer(row["solution"]), "number"),
        ("scibench/*", "answer_number", "number"),
        ("*/dev.json", "answer", "choice"),
        ("arc-challenge/*.verl.parquet", verl_gold, "choice"),
        ("arc-challenge/validation.parquet", "answerKey", "choice"),
        ("arc-challenge/*.jsonl", "answerKey", "choice"),
        ("cruxeval/*", "output", "python-value"),
    ],
)
def test_every_gold_passes_against_itself(real_data, files, column, grader):
    rows = [row for path in real_data.glob(files) for row in rows_of(path)]
    golds = [(str(column(row) if callable(column) else row[column]), str(row.get("unit") or "")) for row in rows]
    items = [(gold, Rubric(grader, unit=unit)) for gold, unit in golds if gold.strip()]
    verdicts = grade_all((as_response(gold, rubric), gold, rubric) for gold, rubric in items)
    assert items
    assert [gold for (gold, _), verdict in zip(items, verdicts, strict=True) if not verdict.correct] == []

"""Checks of users' files that need no sampling: `selfcast data check` and `selfcast grade`."""

from collections.abc import Callable, Iterator
from dataclasses import asdict
from itertools import chain, islice
from pathlib import Path
from typing import Any

from selfcast.config.loading import validate
from selfcast.config.schema import DataCheckConfig
from selfcast.errors import SelfcastError
from selfcast.runs.records import Record
from selfcast.tasks.data.checks import without_overlong
from selfcast.tasks.data.columns import ANSWER_NAMES, as_answer, as_text, cell, find_columns, is_among
from selfcast.tasks.data.files import read_rows
from selfcast.tasks.data.sources import Source, evaluation_sources
from selfcast.tasks.data.splits import trainable
from selfcast.tasks.grading.graders import grade_all
from selfcast.tasks.grading.verdict import Rubric, Verdict
from selfcast.tasks.problem import Problem

_CHARACTERS_PER_TOKEN = 4
_GOLD_NAMES = (("gold",), *ANSWER_NAMES[:1])
_RESPONSE_NAMES = (("response",), ("completion", "output", "prediction"))


def check_data(data: str | Path, **settings: Any) -> Record:
    """What training would leave out of `data`, and why. `against` lists evaluation sets; `model` counts tokens."""
    config = validate(DataCheckConfig, {"data": data, **settings})
    source, limit = Source.of(config.data), config.prompt.max_tokens
    usual = DataCheckConfig(data=config.data)  # the options describe `data`, not the evaluation sets
    evaluated = chain.from_iterable(
        other.problems("evaluation", usual.dataset, usual.reward) for other in evaluation_sources(config.against)
    )
    problems = trainable(source, config.dataset, config.reward, evaluated)
    reason = f"prompt longer than prompt.max_tokens = {limit}" + ("" if config.model else ", by estimate")
    problems = without_overlong(problems, _token_counter(config), limit, reason)
    first = problems[0] if problems else None
    return {
        "rows": len(problems) + sum(finding.count for finding in problems.findings.values()),
        "problems": len(problems),
        "findings": {kind: asdict(finding) for kind, finding in problems.findings.items()},
        "first": first
        and {"problem": first.text, "answer": first.answer, "grader": first.rubric and first.rubric.grader},
    }


def _token_counter(config: DataCheckConfig) -> Callable[[Problem], int]:
    if not config.model:
        return lambda problem: len(problem.whole_text) // _CHARACTERS_PER_TOKEN
    from selfcast.models.description import describe_model
    from selfcast.tasks.prompts import Prompter

    model = describe_model(config.model)
    prompter = Prompter(model.tokenizer, model.end_tokens, config.prompt)
    return lambda problem: len(prompter.solution_prompt(problem))


def grade_file(
    path: Path, rubric: Rubric, gold: str | None = None, response: str | None = None, decimal_comma: bool | None = None
) -> Iterator[tuple[str, Verdict]]:
    """Each row's place and verdict. `gold` and `response` name columns. A row without a gold is not graded."""
    rows = read_rows(path, lambda name: name in (gold, response) or is_among(name, _GOLD_NAMES, _RESPONSE_NAMES))
    if not (batch := list(islice(rows, 512))):
        raise SelfcastError(f"{path} has no rows")
    golds, responses = (
        find_columns(batch, gold, _GOLD_NAMES, "gold"),
        find_columns(batch, response, _RESPONSE_NAMES, "response"),
    )
    while batch:
        items = []
        for row in batch:
            if isinstance(text := cell(row, responses, "response"), list | dict):
                raise SelfcastError(f"{row.source}: the response must be one text")
            items.append((as_text(text), as_answer(cell(row, golds, "gold"), row, decimal_comma), rubric))
        for row, (_, answer, _), verdict in zip(batch, items, grade_all(items), strict=True):
            yield row.source, verdict if answer else Verdict(False, verdict.answer, graded=False)
        batch = list(islice(rows, 512))

"""EvalPlus's release files: inputs only, whose expected results are the reference program's."""

import re
import threading
from dataclasses import dataclass, field
from typing import Any

from selfcast.errors import SelfcastError
from selfcast.tasks.code.argument_types import with_original_types
from selfcast.tasks.code.humaneval import completed, completion_prompt
from selfcast.tasks.code.layout import CodeTask, Row, definition_of, function_name, items, text
from selfcast.tasks.code.mbpp import statement_prompt
from selfcast.tasks.code.suites import Sources, passes_cases, reference_results

# EvalPlus accepts several results for these, and nothing in their rows says so.
_COMPARISONS = {"HumanEval/32": "root", "Mbpp/249": "set", "Mbpp/579": "set", "Mbpp/769": "set"}


@dataclass
class _Differential:
    reference: str
    function: str
    inputs: list[Any]
    examples: str
    comparison: str
    atol: float
    _results: list[bytes] = field(default_factory=list)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def passes(self, sources: Sources) -> bool:
        inputs = with_original_types(self.inputs, self.function, self.examples)
        with self._lock:
            if not self._results:
                self._results = reference_results([self.reference], self.function, inputs)
        cases = list(zip(inputs, self._results, strict=True))
        return passes_cases(sources, self.function, cases, self.comparison, self.atol)


def evalplus_task(row: Row) -> CodeTask:
    stub, function, solution = text(row, "prompt"), function_name(row, "entry_point"), text(row, "canonical_solution")
    inputs = items(row, "base_input", list) + items(row, "plus_input", list)
    atol = row.get("atol") or 0.0
    if not inputs or not isinstance(atol, int | float):
        raise SelfcastError("a coding problem needs inputs in `base_input` or `plus_input`, and a number for `atol`")
    marker = definition_of(function)
    is_stub = re.search(marker, stub) is not None  # HumanEval+; in MBPP+, a sentence and an assertion in a docstring
    reference = stub + solution if is_stub else solution
    statement, keyword, assertion = stub.strip().strip('"').partition("\nassert ")
    comparison = _COMPARISONS.get(str(row.get("task_id"))) or _shown_comparison("" if is_stub else assertion, function)
    suite = _Differential(reference, function, inputs, text(row, "assertion", optional=True), comparison, atol)
    if is_stub:
        return CodeTask(completion_prompt(stub), reference, marker, lambda code: suite.passes(completed(stub, code)))
    prompt = statement_prompt(statement, keyword + assertion)
    return CodeTask(prompt, reference, marker, lambda program: suite.passes([program]))


def _shown_comparison(assertion: str, function: str) -> str:
    """Results are compared the way that the model was shown."""
    if assertion.startswith(f"set({function}("):
        return "set"
    return "truth" if re.fullmatch(rf"(?:not )?{function}\([^=]*\)\s*", assertion) else "close"

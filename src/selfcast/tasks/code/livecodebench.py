"""LiveCodeBench's layout: contest problems, tested through standard input or by calling a method."""

import base64
import json
import pickle
import pickletools
import zlib
from dataclasses import dataclass
from itertools import islice
from typing import Any

from selfcast.errors import SelfcastError, explained
from selfcast.tasks.code.extraction import fenced
from selfcast.tasks.code.layout import ANSWER_FORMAT, CodeTask, Row, definition_of, function_name, text
from selfcast.tasks.code.sandbox import CannotGrade
from selfcast.tasks.code.suites import packed, passes_cases, prints_expected

TEST_SECONDS = 6.0  # of CPU time
MAX_UNPACKED_BYTES = 2**30

# The benchmark lets programs use these without importing them. Of two names alike, the later module's wins.
_OPENED = "string re datetime collections heapq bisect copy math random statistics itertools functools operator io sys"
_MODULES = [*_OPENED.split(), "json"]
_PRELUDE = "".join(f"from {name} import *\n" for name in [*_MODULES, "builtins", "typing"])
_PRELUDE += f"import {', '.join(_MODULES)}"


@dataclass(frozen=True)
class _Tests:
    public: list[tuple[Any, Any]]
    packed_private: str
    function: str | None

    def passes(self, program: str) -> bool:
        # Private tests can take hundreds of megabytes: they are unpacked only for a program that gets so far.
        if self.public and not self._passes(program, self.public):
            return False
        try:
            private = _cases(self.packed_private, "private_test_cases", self.function)
        except SelfcastError as error:
            raise CannotGrade(error) from error
        if not private and not self.public:
            raise CannotGrade("there are no tests")
        return not private or self._passes(program, private)

    def _passes(self, program: str, cases: list[tuple[Any, Any]]) -> bool:
        if self.function:
            return passes_cases([_PRELUDE, program], f"Solution.{self.function}", cases, "json", seconds=TEST_SECONDS)
        return prints_expected([_PRELUDE, program], cases, TEST_SECONDS)


def livecodebench_task(row: Row) -> CodeTask:
    with explained("a coding problem's `metadata` must be a JSON object", ValueError, TypeError):
        metadata = row.get("metadata") or {}
        metadata = dict(json.loads(metadata) if isinstance(metadata, str) else metadata)
    function = function_name(metadata, "func_name") if metadata.get("func_name") else None
    public = _cases(text(row, "public_test_cases"), "public_test_cases", function)
    tests = _Tests(public, text(row, "private_test_cases", optional=True), function)
    starter = text(row, "starter_code", optional=True).rstrip()
    how = "Write a Python program that reads from standard input and writes to standard output."
    if function:
        how = f"Complete this Python code.\n\n{fenced(starter or f'def {function}(...):')}"
    prompt = f"{text(row, 'question_content').strip()}\n\n{how}\n\n{ANSWER_FORMAT}"
    marker = definition_of(function) if function else r"\binput\b|\bstdin\b|\b(?:open|read)\(0"
    return CodeTask(prompt, None, marker, tests.passes)


def _cases(stored: str, column: str, function: str | None) -> list[tuple[Any, Any]]:
    """Input and output; for a function, its arguments and its packed result."""
    faults = ValueError, TypeError, KeyError, AttributeError, RecursionError, zlib.error
    with explained(f"a coding problem's `{column}` is not a list of {{input, output, testtype}}", *faults):
        stored = stored.strip() or "[]"
        tests = json.loads(stored if stored.startswith(("[", "{")) else _unpacked(stored))
        if not all(isinstance(test["input"], str) and isinstance(test["output"], str) for test in tests):
            raise ValueError("inputs and outputs must be text")
        if any((test.get("testtype") == "functional") != bool(function) for test in tests):
            raise ValueError("`functional` tests go with a `func_name` in `metadata`, and `stdin` tests with none")
        if not function:
            return [(test["input"], test["output"]) for test in tests]
        arguments = [[json.loads(line) for line in test["input"].strip().split("\n")] for test in tests]
        return list(zip(arguments, (packed(pickle.dumps(json.loads(test["output"]))) for test in tests), strict=True))


def _unpacked(encoded: str) -> str:
    """Base64 of zlib of a pickle of one string. The pickle is read as a list of opcodes, never loaded."""
    inflater = zlib.decompressobj()
    data = inflater.decompress(base64.b64decode(encoded), MAX_UNPACKED_BYTES)
    if not inflater.eof:
        raise ValueError(f"it is cut off, or unpacks to more than {MAX_UNPACKED_BYTES:,} bytes")
    framing = ("PROTO", "FRAME", "MEMOIZE", "PUT", "BINPUT", "STOP")
    contents = (value for opcode, value, _ in pickletools.genops(data) if opcode.name not in framing)
    match list(islice(contents, 2)):
        case [str(content)]:
            return content
    raise ValueError("its pickle holds something other than one string")

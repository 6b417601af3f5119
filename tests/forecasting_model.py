"""A tiny model whose forecaster really beats chance. As a script, it makes one in the folder that it is given."""

import sys
import zlib
from pathlib import Path

from tiny import make_model, write_jsonl

import selfcast

FIT = {"max_new_tokens": 6, "samples": 6, "problems": 64, "compute": {"device": "cpu", "precision": "fp32"}}


def question(number):
    """Sums are solved half of the time, and the others never."""
    return f"What is {number} + {number % 7}?" if number % 3 == 0 else f"Prove the theorem number {number}, in full."


def coin_for_sums(response, gold, problem):
    return "+" in problem and zlib.crc32(response.encode()) % 2


def write_questions(path, count=64):
    return write_jsonl(path, [{"problem": question(number), "answer": "1"} for number in range(count)])


def make_forecasting_model(folder):
    make_model(folder)
    selfcast.fit_forecaster(folder, write_questions(Path(folder) / "questions.jsonl"), coin_for_sums, **FIT)
    return str(folder)


if __name__ == "__main__":
    make_forecasting_model(sys.argv[1])

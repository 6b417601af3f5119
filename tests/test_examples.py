"""The jobs in examples/ run as they are written, on a tiny model and made-up rows."""

import json
import runpy
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import datasets
import pytest
from calling_model import make_calling_model
from tiny import make_model

import selfcast
from selfcast.api import dry_run
from selfcast.config.loading import load_config
from selfcast.runs.folder import RunFolder

EXAMPLES = Path(__file__).parent.parent / "examples"
SMALL = {"problems_per_step": 4, "samples": 2, "max_new_tokens": 5, "compute": {"device": "cpu"}}


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run_example(name, model, data, **settings):
        monkeypatch.chdir(tmp_path)
        make_model(tmp_path / model)  # A folder comes before the hub's model of that name.
        train = selfcast.train
        monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: data)
        monkeypatch.setattr(
            selfcast, "train", lambda config, **rest: train(load_config(config, SMALL | settings), **rest)
        )
        names = runpy.run_path(str(EXAMPLES / name))
        return names, RunFolder(tmp_path / names["config"]["out"])

    return run_example


def said(*texts):
    return [[{"role": "assistant", "content": text}] for text in texts]


def test_gsm8k_with_five_rewards(run):
    rows = [{"question": f"Ann has {n} figs and buys 2. How many?", "answer": f"Add.\n#### {n + 2}"} for n in range(11)]
    data = datasets.DatasetDict(train=datasets.Dataset.from_list(rows[:8]), test=datasets.Dataset.from_list(rows[8:]))
    names, folder = run("gsm8k_five_rewards.py", "Qwen/Qwen2.5-1.5B-Instruct", data)
    last = folder.read_metrics()[-1]
    assert (last["step"], last["eval_problems"], last["eval_accuracy"]) == (2, 3, 0)
    assert {f"reward/{reward.__name__}" for reward in names["rewards"]} <= last.keys()
    replies = said("<work>a</work>\n<result>1,200</result>", "So <work>a</work><result>x</result>", "<work>")
    values = [reward(replies, answer=["1200"] * 3) for reward in names["rewards"]]
    assert values == [[1, 0, 0], [1, 0, 0], [1, 0, 0], [1, 1, 0], [1, 1, 0.25]]


def test_prices_are_looked_up_with_a_function(run, monkeypatch):
    def caller(folder):
        make_calling_model(folder, calls=[{"name": "price", "article": "lamp-7"}, {"name": "price", "article": "gong"}])

    monkeypatch.setitem(globals(), "make_model", caller)
    small = {"steps": 1, "max_new_tokens": 200, "eval": {"problems": 2}, "forecast": {"enabled": False}}
    names, folder = run("price_lookup.py", "Qwen/Qwen2.5-0.5B-Instruct", None, **small)
    turns = [turn for record in folder.stored_rollouts() for one in record["solutions"] for turn in one["turns"]]
    results = {turn["text"] for turn in turns if turn.get("name") == "price"}
    assert results == {str(names["PRICES"]["lamp-7"]), "Error: KeyError: 'gong'"}
    assert (folder.final / "model.safetensors").is_file()


def test_countdown_with_a_prefilled_reply(run):
    data = datasets.Dataset.from_list([{"target": 10 + n, "nums": [n, 2, 5]} for n in range(10)])
    names, folder = run("countdown_prefilled.py", "Qwen/Qwen2.5-3B-Instruct", data, steps=2)
    assert folder.read_metrics()[-1]["reward/reaches_target"] == 0
    assert folder.read_settings()[0].lora.rank == 16
    assert (folder.final / "adapter/adapter_config.json").is_file()
    prompts = dry_run(load_config(names["config"], SMALL), reward=[names["reaches_target"], names["ends_well"]])
    assert "assistant:<think>I could start\n--- forecast" in prompts
    answers = ["3 + 2 * 5", "(3 + 2) * 5", "13", "3 ** 2 + 5", "3 + 2 *", "-3 + 2 * 5", "3 (2) 5"]
    replies = said(*(f" so.</think> <answer>{answer}</answer>" for answer in answers))
    assert names["reaches_target"](replies, [[3, 2, 5]] * 7, [13] * 7) == [1, 0, 0, 0, 0, 0, 0]


def test_a_judge_without_a_gold_answer(run, monkeypatch):
    marks = {}

    class Judge(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            summary = json.loads(request["messages"][1]["content"])["summary"]
            marks[summary] = sum(summary.encode()) % 11
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": str(marks[summary])}}]}).encode())

    data = datasets.Dataset.from_list([{"prompt": f"Post {n}.\nTL;DR:", "completion": "-"} for n in range(20)])
    with ThreadingHTTPServer(("127.0.0.1", 0), Judge) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("JUDGE_URL", f"http://127.0.0.1:{server.server_port}/v1")
        monkeypatch.setenv("JUDGE_MODEL", "mock")
        monkeypatch.delenv("JUDGE_KEY", raising=False)
        try:
            _, folder = run("judged_summaries.py", "Qwen/Qwen2.5-0.5B-Instruct", data)
        finally:
            server.shutdown()
    last = folder.read_metrics()[-1]
    assert last["step"] == 2 and last["grad_norm"] > 0
    assert min(marks.values()) / 10 < last["reward"] < max(marks.values()) / 10
    assert "eval_reward" in last and last.get("eval_accuracy") is None

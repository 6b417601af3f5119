import gzip
import json
from datetime import date

import pyarrow as pa
import pytest
from datasets import Dataset
from forecasting_model import make_forecasting_model, question
from pyarrow import ipc, parquet
from tiny import read_jsonl, write_jsonl

import selfcast
from selfcast import SelfcastError

NUMBERS = range(30)  # a third of these questions have signal
KEPT = NUMBERS[::3]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return selfcast.Model(make_forecasting_model(tmp_path_factory.mktemp("forecasting")))


def chat(number):
    return [{"role": "user", "content": question(number)}]


def json_row(number):
    return f'{{"prompt":{json.dumps(chat(number))},  "weight": 1.50e0, "note": "é\\u00e9"}}'


LAYOUTS = {
    "trl.jsonl": lambda numbers: "".join(json_row(number) + "\n" for number in numbers),
    "list.json": lambda numbers: "[\n" + ",\n".join(map(json_row, numbers)) + "\n]\n",
    "sheet.csv": lambda numbers: (
        "\ufeffcode;Question;answer;note\r\n"
        + "".join(f'00{number};{question(number)};2,5;" two\r\n""lines"" "\r\n' for number in numbers)
    ),
    "plain.tsv": lambda numbers: "problem\tnote\n" + "".join(f"{question(number)}\t =1+1 \n" for number in numbers),
}


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("packed", [False, True])
def test_kept_rows_are_written_byte_for_byte(model, tmp_path, name, packed):
    data, out = (tmp_path / f"{start}{name}{'.gz' if packed else ''}" for start in ("", "kept-"))
    data.write_bytes((gzip.compress if packed else bytes)(LAYOUTS[name](NUMBERS).encode()))
    result = model.curate(data, out)
    assert (gzip.decompress if packed else bytes)(out.read_bytes()).decode() == LAYOUTS[name](KEPT)
    assert (result["rows"], result["kept"]) == (30, 10) and result["kept_signal_chance"] > result["signal_chance"]


@pytest.fixture
def verl():
    rows = [
        {"prompt": chat(at % 30), "reward_model": {"ground_truth": "1"}, "extra_info": {"index": at}, "day": date.min}
        for at in range(600)
    ]
    table = pa.Table.from_pylist(rows).append_column("weight", pa.array([0.1] * 600, pa.float32()))
    return table.replace_schema_metadata({"made": "here"})


def test_parquet_and_arrow_keep_their_schema(model, tmp_path, verl):
    parquet.write_table(verl, tmp_path / "verl.parquet")
    with ipc.new_stream(tmp_path / "verl.arrow", verl.schema) as writer:
        writer.write_table(verl, 7)
    for kind, read in (("parquet", parquet.read_table), ("arrow", lambda path: ipc.open_stream(path).read_all())):
        data, out = tmp_path / f"verl.{kind}", tmp_path / f"kept.{kind}"
        model.curate(data, out)
        assert read(out).equals(read(data).take(list(range(0, 600, 3))), check_metadata=True)


def test_a_hub_data_set_becomes_parquet(model, tmp_path, verl, monkeypatch):
    monkeypatch.setattr("datasets.load_dataset", lambda *_: {"train": Dataset(verl)})
    model.curate("someone/problems", tmp_path / "kept.parquet")
    assert parquet.read_table(tmp_path / "kept.parquet").to_pylist() == verl.to_pylist()[::3]


def test_a_folder_becomes_one_file(model, tmp_path):
    (folder := tmp_path / "parts").mkdir()
    for name, numbers in (("a.tsv", NUMBERS[:16]), ("b.tsv", NUMBERS[16:])):
        (folder / name).write_text(LAYOUTS["plain.tsv"](numbers).removesuffix("\n"))
    model.curate(folder, tmp_path / "kept.tsv")
    assert (tmp_path / "kept.tsv").read_text() == LAYOUTS["plain.tsv"](KEPT)
    with pytest.raises(SelfcastError, match="outside that folder"):
        model.curate(folder, folder / "kept.tsv")


def test_unusable_rows_are_reported_and_shift_no_others(model, tmp_path):
    rows = [{"problem": ""}, {"problem": question(1)}, {"other": 1}, {"problem": question(3)}]
    result = model.curate(write_jsonl(tmp_path / "data.jsonl", rows), tmp_path / "kept.jsonl", keep=0.5)
    assert read_jsonl(tmp_path / "kept.jsonl") == rows[3:]
    assert [fault["source"] for fault in result["first_unusable"]] == ["data.jsonl line 1", "data.jsonl line 3"]


def test_nothing_is_written_over_unasked_or_by_half(model, tmp_path):
    data, out, link = tmp_path / "data.jsonl", tmp_path / "kept.jsonl", tmp_path / "link.jsonl"
    data.write_text(text := LAYOUTS["trl.jsonl"](NUMBERS))
    out.write_text("mine")
    link.hardlink_to(data)
    for target, overwrite, message in (
        (out, False, "exists"),
        (data, True, "is the input"),
        (link, True, "is the input"),
        (tmp_path / "kept.csv", True, "can be written as"),
    ):
        with pytest.raises(SelfcastError, match=message):
            model.curate(data, target, overwrite=overwrite)
    assert data.read_text() == text

    def edit(_, done, total):
        if done == total:
            data.write_text(LAYOUTS["trl.jsonl"](range(31, 61)))

    with pytest.raises(SelfcastError, match="changed while"):
        model.curate(data, out, edit, overwrite=True)
    assert out.read_text() == "mine" and len(list(tmp_path.iterdir())) == 3
    model.curate(data, out, overwrite=True)
    assert len(read_jsonl(out)) == 10

"""`selfcast doctor` on CPU, and a GPU that PyTorch cannot use. test_gpu.py has the doctor on a GPU."""

import getpass
import re
import socket
from pathlib import Path

import pytest
import torch
import transformers
from tiny import CPU, make_model

import selfcast
from selfcast.checkup import doctor
from selfcast.checkup.machine import anonymous
from selfcast.models import nvidia
from selfcast.models.hardware import pick_device
from selfcast.sampling.kernel_cache import KernelCache

ON_CPU = "--set", "compute.device=cpu", "--set", "compute.precision=fp32"


@pytest.fixture
def alice(monkeypatch, tmp_path):
    """Her home folder."""
    monkeypatch.setattr(getpass, "getuser", lambda: "alice")
    monkeypatch.setattr(socket, "gethostname", lambda: "node7.lab.example")
    monkeypatch.setenv("HOME", str(home := tmp_path / "wonderland"))
    return home


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """It has one NVIDIA card. The result describes the driver, the card and PyTorch's build."""
    (tmp_path / "nvidia0").touch()
    (tmp_path / "nvidiactl").touch()
    monkeypatch.setattr(nvidia, "DEVICES", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def refuse():
        raise RuntimeError("Error 802: system not yet initialized. See the manual")

    def describe(build=None, driver="13.0", card=None, codes="sm_75 sm_80 sm_90a sm_100"):
        monkeypatch.setattr(torch.version, "cuda", build)
        monkeypatch.setattr(nvidia, "driver_cuda", lambda: driver)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(card))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: int(bool(card)))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _device: card)
        monkeypatch.setattr(torch.cuda, "get_arch_list", codes.split)
        monkeypatch.setattr(torch.cuda, "init", refuse)

    return describe


def test_the_report_has_versions_checks_and_speeds_and_nothing_is_sent(command, monkeypatch):
    connections = []
    monkeypatch.setattr(socket.socket, "connect", lambda _, address: connections.append(address))
    status, report = command("doctor", *ON_CPU)
    assert (status, connections) == (0, [])
    assert re.search(
        rf"torch +{re.escape(torch.__version__)}\n.*transformers +{transformers.__version__}\n", report, re.S
    )
    assert re.search(r"ok +the sampler against the learner: a difference of \d", report)
    assert re.findall(r"(\w+) +[1-9][\d,]* tokens/s", report) == ["decoding", "update"]


def test_a_wrong_sampler_fails_the_command(command, monkeypatch):
    store = KernelCache.store_prefixes
    monkeypatch.setattr(KernelCache, "store_prefixes", lambda *given: store(*given[:3], given[4], given[3]))
    status, report = command("doctor", *ON_CPU)
    assert status == 1 and re.search("FAILED +the sampler against the learner", report)


def test_a_users_model_is_examined_but_not_named(command, alice):
    folder = make_model(alice / "secret-project", "gpt2")
    status, report = command("doctor", "--model", folder, *ON_CPU)
    assert status == 0 and "your gpt2 of " in report and "general, because" in report
    Path(folder, "model.safetensors").unlink()
    status, failure = command("doctor", "--model", folder, *ON_CPU)
    assert status == 1 and "cannot load the weights of <model>" in failure
    assert not re.search("secret|wonderland", report + failure)


def test_an_error_ends_only_its_own_check_and_names_nobody(command, alice, monkeypatch):
    def fail(*_):
        raise OSError(f"alice@node7 cannot open {alice}/.cache/kernel.so")

    monkeypatch.setattr(doctor, "decoding_speed", fail)
    status, report = command("doctor", *ON_CPU)
    assert status == 1 and "decoding: OSError: <user>@<host> cannot open .../kernel.so\n" in report
    assert re.search(r"update +\d", report)


def test_names_go_and_other_words_stay(alice):
    text = f"node7.lab.example: '/tmp/torchinductor_alice' in {alice}, by malice at 5 tokens/s, /opt/team/gcc"
    assert anonymous(text) == "<host>: '.../torchinductor_<user>' in ~, by malice at 5 tokens/s, .../gcc"


@pytest.mark.parametrize("name", ["auto", "cuda"])
@pytest.mark.parametrize(
    ("facts", "message"),
    [
        ({}, "built without CUDA.*--torch-backend=auto"),
        ({"build": "13.0", "driver": "12.4"}, r"runs CUDA 12\.4, and the build needs 13\.0.*--torch-backend=auto"),
        ({"build": "13.0", "driver": None}, "libcuda.so.1 does not load"),
        ({"build": "12.8", "driver": "12.4"}, r"does not start \(Error 802: system not yet initialized\)"),
        ({"build": "13.0", "card": (7, 0)}, r"capability is 7\.0.* built for 7\.5, 8\.0, 9\.0, 10\.0.*backend=cu126"),
        ({"build": "12.6", "card": (12, 0)}, r"capability is 12\.0.*--torch-backend=auto"),
    ],
)
def test_an_unusable_gpu_is_an_error_with_its_cause_and_the_remedies(machine, facts, message, name):
    machine(**facts)
    with pytest.raises(selfcast.SelfcastError, match=f"{message}.*compute.device=cpu") as raised:
        pick_device(name)
    assert "http" not in str(raised.value)
    assert pick_device("cpu") == CPU


@pytest.mark.parametrize(("card", "codes"), [((8, 9), "sm_80"), ((12, 0), "sm_90 compute_90"), ((9, 4), "gfx942")])
def test_a_card_that_the_builds_code_runs_on_is_used(machine, card, codes):
    machine("13.0", card=card, codes=codes)
    assert pick_device("auto").type == "cuda"


@pytest.mark.parametrize(
    ("visible", "hidden"),
    [("", True), ("-1", True), ("NoDevFiles", True), ("1", True), ("0,1", False), ("GPU-a", False)],
)
def test_a_hidden_gpu_is_no_error(machine, monkeypatch, visible, hidden):
    machine()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    if hidden:
        assert pick_device("auto") == CPU
    else:
        with pytest.raises(selfcast.SelfcastError):
            pick_device("auto")


def test_a_driver_without_a_card_is_no_error(machine, tmp_path):
    machine()
    (tmp_path / "nvidia0").unlink()
    assert pick_device("auto") == CPU


def test_training_stops_at_an_unusable_gpu_and_the_doctor_goes_on(machine, settings, command):
    machine()
    with pytest.raises(selfcast.SelfcastError, match="built without CUDA"):
        selfcast.train(settings | {"compute": {}})
    status, report = command("doctor")
    assert status == 1 and re.search(r"FAILED +the GPU: .*built without CUDA.*device +cpu.*tokens/s", report, re.S)

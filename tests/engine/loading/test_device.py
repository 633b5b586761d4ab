"""A GPU that PyTorch cannot use is never passed over in silence."""

import warnings

import pytest
import torch

from s1_engine import LoadError
from s1_engine.loading import device
from s1_server import cli
from s1_server.cli import verify
from support.samples import serve

OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 11040)."
ON_BUS = "sys/bus/pci/devices/0000:01:00.0/modalias"
CARD = "pci:v000010DEd00002330sv000010DEsd000016C1bc03sc02i00"
NVIDIA_BRIDGE = "pci:v000010DEd000022A3sv000010DEsd00001796bc06sc80i00"
OTHER_CARD = "pci:v00008086d000046A6sv00001028sd00000B19bc03sc00i00"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Its driver is too old. The function gives it a file, such as a card's."""

    def init():
        warnings.warn(OLD_DRIVER, stacklevel=1)
        raise RuntimeError(f"{OLD_DRIVER}\nPlease update it.")

    def add(name, content=""):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(content)

    monkeypatch.setattr(device, "SYSTEM_ROOT", tmp_path)
    monkeypatch.setattr(torch.cuda, "init", init)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return add


def warnings_at_start_up(tiny, caplog):
    with serve(tiny, device=None, modality="text") as client:
        assert client.server_info().device == "cpu"
    return caplog.messages


def refusal_of_cuda(tiny):
    with pytest.raises(LoadError) as refusal, serve(tiny, device="cuda"):
        pass
    [line] = str(refusal.value).splitlines()
    return line


@pytest.mark.parametrize("file", [ON_BUS, "dev/nvidia0", "usr/lib/wsl/lib/libcuda.so.1"])
def test_an_old_driver_is_named_once(tiny, machine, caplog, recwarn, file):
    machine(file, CARD)
    [warning] = warnings_at_start_up(tiny, caplog)
    assert "running on the CPU" in warning and OLD_DRIVER in warning
    assert OLD_DRIVER in refusal_of_cuda(tiny)
    assert OLD_DRIVER not in [str(each.message) for each in recwarn]


def test_a_build_without_cuda_is_named(tiny, machine, caplog, monkeypatch):
    machine(ON_BUS, CARD)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    [warning] = warnings_at_start_up(tiny, caplog)
    assert "built without CUDA" in warning and "built without CUDA" in refusal_of_cuda(tiny)


@pytest.mark.parametrize("on_bus", [NVIDIA_BRIDGE, OTHER_CARD])
def test_a_machine_without_a_card_gets_no_warning(tiny, machine, caplog, on_bus):
    machine(ON_BUS, on_bus)
    assert warnings_at_start_up(tiny, caplog) == []


@pytest.mark.parametrize(("visible", "num_warnings"), [("", 0), ("-1", 0), ("7", 1)])
def test_cards_may_be_hidden_on_purpose(tiny, machine, caplog, monkeypatch, visible, num_warnings):
    machine(ON_BUS, CARD)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert len(warnings_at_start_up(tiny, caplog)) == num_warnings
    assert "CUDA_VISIBLE_DEVICES" in refusal_of_cuda(tiny)


def test_verify_warns_once(tiny, machine, caplog, monkeypatch):
    machine(ON_BUS, CARD)
    monkeypatch.setitem(verify._SCREENS, "text", ("text-139",))
    assert cli.main(["verify", f"--model={tiny.model}", "--format=cua", "--modality=text"]) == 0
    assert caplog.text.count(OLD_DRIVER) == 1

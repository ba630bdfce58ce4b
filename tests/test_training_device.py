"""Training never takes the CPU unannounced where there is a GPU."""

import pytest
import torch

from toolkit import ToolkitError
from toolkit.backends import devices
from toolkit.train.hardware import torch_device


@pytest.fixture(autouse=True)
def one_gpu_that_torch_cannot_use(monkeypatch):
    monkeypatch.setattr(devices, "visible_gpus", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def assert_announced(cause, caplog):
    assert torch_device("auto").type == "cpu"
    assert "Training on the CPU" in caplog.text
    assert cause in caplog.text
    with pytest.raises(ToolkitError, match=cause):
        torch_device("cuda")


@pytest.mark.parametrize(
    ("torch_cuda", "driver_cuda", "cause"),
    [(None, (13, 0), "CUDA build of torch"), ("13.0", (12, 4), "CUDA 12.4 at most"), ("12.8", (13, 0), "nvidia-smi")],
)
def test_a_torch_that_finds_no_gpu(monkeypatch, caplog, torch_cuda, driver_cuda, cause):
    monkeypatch.setattr(torch.version, "cuda", torch_cuda)
    monkeypatch.setattr(devices, "driver_cuda_version", lambda: driver_cuda)
    assert_announced(cause, caplog)


def test_a_card_that_torch_has_no_code_for(monkeypatch, caplog):
    def fail(*shape, device):
        raise RuntimeError("CUDA error: no kernel image is available\nAdvice on debugging")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", fail)
    assert_announced("no kernel image is available", caplog)


def test_a_driver_that_does_not_start(monkeypatch, caplog):
    def fail():
        raise devices.DeviceError("The NVIDIA driver does not start")

    monkeypatch.setattr(devices, "visible_gpus", fail)
    assert torch_device("auto").type == "cpu"
    assert "driver does not start" in caplog.text


def test_nothing_is_said_without_a_gpu_or_when_the_cpu_is_chosen(monkeypatch, caplog):
    assert torch_device("cpu").type == "cpu"
    monkeypatch.setattr(devices, "visible_gpus", lambda: 0)
    assert torch_device("auto").type == "cpu"
    assert not caplog.records

import pytest
import torch

from parsearch.evaluate.runtime.device import pick_device


@pytest.mark.parametrize(
    ("gpus", "mps", "rank", "expected"),
    [
        (2, True, None, "cuda"),
        (2, False, "1", "cuda:1"),
        (0, True, None, "mps"),
        (0, True, "1", "cpu"),
    ],
)
def test_the_automatic_device(monkeypatch, gpus, mps, rank, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    launch = {"RANK": "3", "LOCAL_RANK": rank, "WORLD_SIZE": "4", "MASTER_ADDR": "127.0.0.1"}
    for name, value in launch.items() if rank else ():
        monkeypatch.setenv(name, value)
    assert str(pick_device("auto")) == expected

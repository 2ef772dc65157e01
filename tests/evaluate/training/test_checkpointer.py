import os
import signal

import pytest
import torch
from safetensors.torch import save_file

from parsearch import nas
from parsearch.evaluate.training.checkpoint_files import read_checkpoint, write_checkpoint
from parsearch.evaluate.training.trainer import Trainer
from parsearch.search_spaces import InputError

SETTINGS = {"checkpoint.every": 5}


@pytest.fixture
def folder(tmp_path, stop_after):
    """A training of 30 steps, with checkpoints at 10 and 15."""
    with stop_after(17):
        nas.train("sfrf", "smoke", SETTINGS, out=tmp_path / "run")
    return tmp_path / "run"


def saved(folder):
    return {path.name: path.read_bytes() for path in folder.glob("checkpoint/*.safetensors")}


DAMAGE = {
    "truncated": lambda content: content[:-100],
    "empty": lambda content: b"",
    "one bit": lambda content: content[:-9] + bytes([content[-9] ^ 1]) + content[-8:],
    "a digit of its state": lambda content: content.replace(b'taken\\": 15', b'taken\\": 14'),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(damage, folder, trained, outcome):
    assert sorted(saved(folder)) == ["train.10.safetensors", "train.15.safetensors"]
    path = folder / "checkpoint" / "train.15.safetensors"
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    [warning] = nas.train("sfrf", out=folder, resume=True)["warnings"]
    assert "train.15.safetensors" in warning and "from step 10" in warning
    assert outcome(folder) == outcome(trained[0])


def test_two_damaged_checkpoints_are_not_silently_a_new_start(folder):
    for path in folder.glob("checkpoint/*.safetensors"):
        path.write_bytes(b"half")
    with pytest.raises(InputError, match="No checkpoint is left"):
        nas.train("sfrf", out=folder, resume=True)
    assert len(saved(folder)) == 2


def test_a_newer_format_says_so_and_is_not_taken_for_damage(folder):
    path = folder / "checkpoint" / "train.15.safetensors"
    save_file({}, path, {"format_version": "3"})
    with pytest.raises(InputError, match=r"format version 3.*Upgrade"):
        nas.train("sfrf", out=folder, resume=True)
    assert path.exists()
    (folder / "checkpoint" / "run.json").write_text('{"format_version": 2}')
    with pytest.raises(InputError, match=r"format version 2.*Upgrade"):
        nas.train("sfrf", out=folder, resume=True)


@pytest.mark.skipif(os.name != "posix", reason="needs a limit on file sizes")
def test_a_full_disk_leaves_the_last_checkpoint(folder, trained, outcome):
    import resource

    before, limits = saved(folder), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(InputError, match=r"no room.*--resume"):
            nas.train("sfrf", out=folder, resume=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert saved(folder) == before
    assert not list(folder.rglob(".*"))
    nas.train("sfrf", out=folder, resume=True)
    assert outcome(folder) == outcome(trained[0])


@pytest.mark.parametrize(("step", "cause"), [(18, "the loss is nan"), (20, "bias is not finite")])
def test_divergence_never_replaces_a_good_checkpoint(step, cause, folder, monkeypatch):
    real, before = Trainer.step, saved(folder)

    def poisoned(trainer):
        loss = real(trainer)
        if trainer.steps_done == step:
            trainer.network.head.bias.data[0] = torch.nan
        return loss

    monkeypatch.setattr(Trainer, "step", poisoned)
    with pytest.raises(InputError, match=rf"diverged.*{cause}.*train\.lr"):
        nas.train("sfrf", out=folder, resume=True)
    assert saved(folder) == before


@pytest.fixture(params=[signal.default_int_handler, signal.SIG_IGN], ids=["usual", "ignored"])
def ctrl_c(request):
    """A shell starts its background jobs with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, request.param)
    yield request.param
    signal.signal(signal.SIGINT, before)


def test_a_second_ctrl_c_does_not_wait_and_the_handlers_are_put_back(folder, monkeypatch, ctrl_c):
    on_termination = signal.getsignal(signal.SIGTERM)

    def insist(*_):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Trainer, "step", insist)
    with pytest.raises(nas.Interrupted):
        nas.train("sfrf", out=folder, resume=True)
    assert signal.getsignal(signal.SIGINT) is ctrl_c
    assert signal.getsignal(signal.SIGTERM) is on_termination


def test_a_state_comes_back_as_it_was(tmp_path):
    tensors = {
        "scalar": torch.tensor(2.5),
        "none": torch.zeros(0, 3),
        "half": torch.ones(2).bfloat16(),
    }
    plain = {"large": 2**127 + 1, "third": 1 / 3, "nested": [{"a": None}, "é"]}
    write_checkpoint(tmp_path / "state", plain | {"in": [tensors]})
    found = read_checkpoint(tmp_path / "state")
    torch.testing.assert_close(found.pop("in"), [tensors], atol=0, rtol=0)
    assert found == plain

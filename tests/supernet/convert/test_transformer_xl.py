import json
import sys
import types
from argparse import Namespace
from collections import Counter

import pytest
import torch
from safetensors.torch import save_file

from parsearch import nas
from parsearch.search_spaces import InputError
from parsearch.supernet import Memory
from parsearch.supernet.weights import read_tensors

ORACLES = [
    "post_norm",
    "pre_norm",
    "clamp_same_length",
    "odd_heads",
    "adaptive",
    "adaptive_projected",
]


@pytest.fixture
def oracle(reference):
    def read(name):
        state, metadata = read_tensors(reference(f"oracle/{name}.safetensors"))
        return state, json.loads(metadata["config"]), state.pop("tokens"), state.pop("nll")

    return read


def losses(run, tokens, cached=False):
    model, _ = nas.load_model(run)
    memory = Memory(nas.load_config(run).eval_lengths.span, cached)
    segments = zip(tokens[:, :-1].split(5, 1), tokens[:, 1:].split(5, 1), strict=True)
    with torch.no_grad():
        return torch.cat([model.loss(*segment, memory) for segment in segments], 1).double()


@pytest.mark.parametrize("name", ORACLES)
def test_reproduces_the_authors_losses(name, oracle, reference, tmp_path):
    _, _, tokens, expected = oracle(name)
    run = tmp_path / "run"
    result = nas.import_checkpoint(reference(f"oracle/{name}.safetensors"), out=run)
    assert result["architecture"] == "sfsf"
    for cached in False, True:
        assert (losses(run, tokens, cached) - expected).abs().max() < 1e-4

    (tmp_path / "ids.txt").write_text(" ".join(map(str, tokens[1].tolist())))
    scored = nas.evaluate(run, {"data.source": str(tmp_path / "ids.txt"), "eval.batch_size": 1})
    assert (scored["tokens"], scored["settings"]["segment"]) == (20, 5)
    assert scored["loss"] == pytest.approx(expected[1].mean().item(), abs=1e-4)


def test_reads_nvidias_layout_with_its_vocabulary(oracle, tmp_path, monkeypatch):
    state, config, tokens, expected = oracle("adaptive_projected")
    for k in range(len(config["cutoffs"]) + 1):
        state[f"crit.out_layers_biases.{k}"] = state.pop(f"crit.out_layers.{k}.bias")
        state[f"crit.out_layers_weights.{k}"] = state.pop(f"crit.out_layers.{k}.weight")
    module = types.ModuleType("utils.vocabulary")
    module.Vocab = type("Vocab", (), {"__module__": module.__name__})
    vocab = module.Vocab()
    vocab.idx2sym, vocab.counter = [f"w{k}" for k in range(config["n_token"])], Counter("ab")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "utils", types.ModuleType("utils"))
        patch.setitem(sys.modules, module.__name__, module)
        content = {
            "model_state": state,
            "model_config": config,
            "args": Namespace(),
            "vocab": vocab,
        }
        torch.save(content, tmp_path / "checkpoint.pt")
    nas.import_checkpoint(tmp_path / "checkpoint.pt", out=tmp_path / "run")
    assert (losses(tmp_path / "run", tokens) - expected).abs().max() < 1e-4
    assert nas.load_model(tmp_path / "run")[1].encode("w3 w1").tolist() == [3, 1]


def test_bare_weights_take_their_settings_from_the_user(oracle, tmp_path):
    state, config, tokens, expected = oracle("adaptive")
    torch.save(state, path := tmp_path / "bare.pt")
    with pytest.raises(InputError, match=r"model\.cutoffs"):
        nas.import_checkpoint(path, out=tmp_path / "run")
    given = {"model.cutoffs": config["cutoffs"], "train.memory": config["mem_len"]}
    result = nas.import_checkpoint(path, overrides=given, out=tmp_path / "run")
    assert "post-norm is assumed" in result["warnings"][0]
    assert (losses(tmp_path / "run", tokens) - expected).abs().max() < 1e-4


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_vocabulary_file_names_the_tokens(encoding, oracle, reference, tmp_path):
    size, path = oracle("post_norm")[1]["n_token"], reference("oracle/post_norm.safetensors")
    words = tmp_path / "words.txt"
    words.write_text("".join(f"é{k} 7\r\n" for k in range(size)), encoding)
    nas.import_checkpoint(path, vocabulary=words, out=tmp_path / "run")
    assert nas.load_model(tmp_path / "run")[1].encode("é0 é2").tolist() == [0, 2]
    words.write_text("a\nb\n")
    with pytest.raises(InputError, match=f"{size} tokens, but the vocabulary has 2"):
        nas.import_checkpoint(path, vocabulary=words, out=tmp_path / "other")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda state: state.pop("r_w_bias"), "lacks 'r_w_bias'"),
        (lambda state: state.pop("layers.1.dec_attn.o_net.weight"), "blocks.2.out.weight"),
        (lambda state: state.update(extra=torch.zeros(1)), "would be lost: extra"),
        (lambda state: state.update(r_r_bias=torch.zeros(1)), "do not fit"),
    ],
)
def test_no_weight_is_lost_or_left_random(damage, cause, oracle, tmp_path):
    state = oracle("post_norm")[0]
    damage(state)
    save_file(state, tmp_path / "bad.safetensors")
    with pytest.raises(InputError, match=cause):
        nas.import_checkpoint(tmp_path / "bad.safetensors", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_pickle_that_would_run_code_is_refused(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    torch.save({"model_state": Trap()}, tmp_path / "trap.pt")
    with pytest.raises(InputError, match="state_dict"):
        nas.import_checkpoint(tmp_path / "trap.pt", out=tmp_path / "run")
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("content", [b"", b"hello", b"PK\x03\x04", b"\xff" * 8 + b"{"])
def test_other_files_are_refused(content, tmp_path):
    (tmp_path / "file.pt").write_bytes(content)
    with pytest.raises(InputError, match=r"file\.pt"):
        nas.import_checkpoint(tmp_path / "file.pt", out=tmp_path / "run")

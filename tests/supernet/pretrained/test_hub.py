"""Hugging Face models as they come: from a hub that is a folder here, in shards, and damaged."""

import json
import shutil
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
import transformers
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

from parsearch import nas
from parsearch.evaluate.data.files import Input
from parsearch.nas.runs.pretrained import PretrainedEncoder
from parsearch.search_spaces import InputError
from parsearch.supernet.pretrained import loading
from parsearch.supernet.pretrained.hub import optional_file

INDEX = "model.safetensors.index.json"


@pytest.fixture
def hub(make_bert, tmp_path, monkeypatch):
    """Serves a cased BERT under any name. Fetching a file in `down` fails."""

    class Hub:
        folder, asked, down = make_bert(), [], set()

    def download(name, file):
        Hub.asked.append(file)
        if file in Hub.down:
            raise LocalEntryNotFoundError("The connection was reset.")
        if not (Hub.folder / file).exists():
            raise EntryNotFoundError("404")
        return str(Hub.folder / file)

    (Hub.folder / "tokenizer_config.json").write_text('{"do_lower_case": false}')
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    return Hub


def lowercases(name="some/bert"):
    tokenizer = PretrainedEncoder.open(name).tokenizer
    return tokenizer.encode("Good").tolist() == tokenizer.encode("good").tolist()


def test_only_a_tokenizer_config_that_does_not_exist_takes_the_default(hub):
    assert not lowercases()
    (hub.folder / "tokenizer_config.json").write_text('{"do_lower_case": fal')
    with pytest.raises(InputError, match=r"tokenizer_config\.json"):
        lowercases()
    (hub.folder / "tokenizer_config.json").unlink()
    assert lowercases() and lowercases(hub.folder)


@pytest.mark.parametrize("file", ["tokenizer_config.json", "tokenizer.json"])
@pytest.mark.parametrize("read", [PretrainedEncoder.open, loading.load_tokenizer])
def test_a_failed_fetch_is_an_error(file, read, hub):
    hub.down.add(file)
    with pytest.raises(InputError, match=f"Cannot fetch the {file}.*connection was reset"):
        read("some/bert")


@pytest.mark.parametrize("status", [404, 403, 503])
def test_of_a_mirrors_plain_answers_only_404_means_no_such_file(status, hub, monkeypatch):
    def download(name, file):
        answer = OSError(status)
        answer.response = SimpleNamespace(status_code=status)
        raise LocalEntryNotFoundError("Cannot locate the file.") from answer

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with nullcontext() if status == 404 else pytest.raises(InputError, match="Cannot fetch"):
        assert optional_file("some/bert", "tokenizer.json") is None


def test_offline_the_cache_knows_what_does_not_exist(hub, tmp_path):
    hub.down.add("tokenizer.json")
    cached = tmp_path / "cache" / "models--some--bert"
    for folder in "refs", ".no_exist/abc":
        (cached / folder).mkdir(parents=True)
    (cached / "refs" / "main").write_text("abc")
    (cached / ".no_exist" / "abc" / "tokenizer.json").touch()
    assert not lowercases()


def test_a_hub_model_with_only_pickles_is_refused_before_transformers_looks(hub, monkeypatch):
    assert loading.load_original("some/bert").config.num_hidden_layers == 3
    (hub.folder / "model.safetensors").rename(hub.folder / "pytorch_model.bin")
    calls = []
    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", lambda *a: calls.append(a))
    with pytest.raises(InputError, match=r"no model\.safetensors"):
        loading.load_original("some/bert")
    assert not calls and "pytorch_model.bin" not in hub.asked


def shard(folder):
    model = transformers.BertForPreTraining.from_pretrained(folder)
    (folder / "model.safetensors").rename(folder / "whole")
    model.save_pretrained(folder, max_shard_size="9KB")
    return model


def test_a_sharded_bert_is_read_like_a_whole_one(hub, tmp_path):
    whole = PretrainedEncoder.open(hub.folder)
    assert whole.fingerprint == Input("", hub.folder / "model.safetensors").digest
    expected, model = whole.body(), shard(hub.folder)
    for name in hub.folder, "some/bert":
        start = PretrainedEncoder.open(name)
        assert len(start.files) > 2
        torch.testing.assert_close(start.body(), expected)
    nas.import_checkpoint(hub.folder, out=tmp_path / "run")
    ours, tokens = nas.load_model(tmp_path / "run")[0], torch.tensor([[2, 5, 7, 3]])
    torch.testing.assert_close(
        ours(tokens).log_softmax(-1), model(tokens).prediction_logits.log_softmax(-1)
    )
    before = start.fingerprint
    start.files[-1].write_bytes(start.files[-1].read_bytes()[:-4] + b"\1\2\3\4")
    assert start.fingerprint != before


@pytest.mark.parametrize(
    "named",
    ["../a.safetensors", "/a.safetensors", "..\\a.safetensors", "a.bin", 7, "a.safetensors"],
)
def test_an_index_names_only_safetensors_beside_it(named, hub, tmp_path):
    folder = shutil.copytree(hub.folder, tmp_path / "model")
    shutil.copy((folder / "model.safetensors").rename(tmp_path / "a.safetensors"), folder / "a.bin")
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": {"w": named}}))
    for read in PretrainedEncoder.open, lambda name: loading.load_original(name):
        with pytest.raises(InputError, match=INDEX):
            read(str(folder))


COMMANDS = {
    "finetune": nas.finetune,
    "search": lambda name: nas.search(None, {"pretrained": name}),
    "import": nas.import_checkpoint,
    "prune": lambda name: nas.prune(name, None, {"search.budget": 0.8}),
}


@pytest.mark.parametrize("command", COMMANDS)
def test_a_run_folder_that_does_not_exist(command, hub, tmp_path):
    Path("out/first").mkdir(parents=True)
    Path("out/first/result.json").touch()
    for name in "runs/typo", "out/typo", str(tmp_path / "typo"), "../typo", "a/b/c", "my run":
        with pytest.raises(InputError, match=r"no such run|no run folder .* among"):
            COMMANDS[command](name)
    assert not hub.asked
    hub.down.add("config.json")
    with pytest.raises(InputError, match=r"no run folder typo.*hub|Cannot fetch.*no folder typo"):
        COMMANDS[command]("typo")

"""The folder that `prune` writes and `load_pruned` opens."""

import json
import resource
import shutil
import weakref
from contextlib import contextmanager

import pytest
import torch
import transformers

from parsearch import nas
from parsearch.search_spaces import InputError
from parsearch.supernet.pretrained import loading
from parsearch.supernet.pretrained.supernet import PretrainedSupernet

from ...tiny_models import TOKENS, WORDS, edit_config, prune, tiny, tokenizer, without

pytestmark = pytest.mark.usefixtures("empty_pictures")
ONE_ATTENTION = {"prune__drop_attention": 1, "prune__method": "cosine"}


def stock(folder, kind="llama"):
    tiny(kind).save_pretrained(folder / "model")
    tokenizer().save_pretrained(folder / "model")
    (folder / "text.txt").write_text(" ".join(WORDS[5:] * 99))
    return folder / "model"


def again(folder):
    return nas.prune(folder / "model", folder / "run", out=folder / "run", overwrite=True)


@pytest.fixture
def pruned(tmp_path, empty_pictures):
    stock(tmp_path)
    prune(tmp_path, "model", tmp_path / "run", **ONE_ATTENTION)
    return tmp_path / "run"


@pytest.mark.slow
def test_named_chat_templates_are_replaced_with_the_rest(tmp_path):
    model, words = stock(tmp_path), tokenizer()
    words.chat_template = {"default": "{{ messages }}", "tools": "{{ tools }}"}
    words.save_pretrained(model)
    prune(tmp_path, "model", tmp_path / "run", **ONE_ATTENTION)
    words.chat_template["tools"] = "{{ tools }} again"
    words.save_pretrained(model)
    files = again(tmp_path)["files"]
    assert {"additional_chat_templates", "model.safetensors", "README.md"} <= set(files)
    assert "config.yaml" not in files and all((tmp_path / "run" / f).exists() for f in files)
    assert nas.load_pruned(tmp_path / "run")[1].chat_template == words.chat_template


def test_conversations_are_pruned_on_and_not_their_ids(tmp_path):
    stock(tmp_path)
    turns = [{"role": role, "content": " ".join(WORDS[5:])} for role in ("user", "assistant")]
    rows = (json.dumps({"id": f"conv_{k}", "messages": turns}) + "\n" for k in range(60))
    (data := tmp_path / "chats.jsonl").write_text("".join(rows))
    result = prune(tmp_path, "model", tmp_path / "run", data__source=str(data), **ONE_ATTENTION)
    assert result["data"]["tokens"]["train"] > 50 * 2 * len(WORDS[5:])


def test_a_mistral_with_layer_types_is_pruned_as_transformers_runs_it(tmp_path):
    model = stock(tmp_path, "ministral")
    edit_config(model, model_type="mistral", head_dim=None)
    found = loading.load_original(str(model))(TOKENS).logits
    torch.testing.assert_close(found, tiny("ministral")(TOKENS).logits)
    [gone] = prune(tmp_path, "model", tmp_path / "run", **ONE_ATTENTION)["removed"]["attention"]
    kinds = tiny("ministral").config.layer_types
    assert nas.load_pruned(tmp_path / "run")[0].config.layer_types == [
        kind for layer, kind in enumerate(kinds) if layer != gone
    ]


def test_generation_settings_come_along_even_if_idle(tmp_path):
    (stock(tmp_path) / "generation_config.json").write_text('{"temperature": 0.6}')
    prune(tmp_path, "model", tmp_path / "run", **ONE_ATTENTION)
    assert nas.load_pruned(tmp_path / "run")[0].generation_config.temperature == 0.6


def test_no_file_of_a_folder_chooses_code(pruned, tmp_path):
    expected = nas.load_pruned(pruned)[0](TOKENS).logits
    for folder in pruned, tmp_path / "model":
        (folder / "custom_generate").mkdir()
        for name in "own.py", "modeling_pruned.py", "custom_generate/generate.py":
            (folder / name).write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
        edit_config(
            folder,
            architectures=["AutoModel"],
            auto_map={"AutoConfig": "own.Config", "AutoModel": "own.Model"},
            attn_implementation="not a kernel",
            _attn_implementation="not a kernel",
            transformers_weights="adapter_model.bin",
            return_dict=False,
            to_dict=1,
        )
    prune(tmp_path, "model", tmp_path / "other", **ONE_ATTENTION)
    for folder in pruned, tmp_path / "other":
        assert torch.equal(nas.load_pruned(folder)[0](TOKENS).logits, expected)
    (pruned / "tokenizer_config.json").write_text('{"tokenizer_class": "AutoConfig"}')
    with pytest.raises(InputError, match="is no tokenizer"):
        nas.load_pruned(pruned)
    assert not (tmp_path / "ran").exists()


def test_a_copy_that_transformers_saves_opens_again(pruned, tmp_path):
    model, words = nas.load_pruned(pruned)
    model.save_pretrained(tmp_path / "copy")
    words.save_pretrained(tmp_path / "copy")
    assert (tmp_path / "copy" / "modeling_pruned.py").is_file()
    assert torch.equal(nas.load_pruned(tmp_path / "copy")[0](TOKENS).logits, model(TOKENS).logits)


def test_max_window_layers_counts_the_layers_that_are_left():
    slots = PretrainedSupernet(tiny("qwen2", max_window_layers=2))
    assert without(slots, 0, 1).model.config.max_window_layers == 1


def test_a_damaged_config_is_refused(pruned):
    whole = json.loads((pruned / "config.json").read_text())
    for key, value, cause in [
        ("model_type", "t5", "'t5'"),
        ("sublayers", "sf", "sublayers"),
        ("sublayers", "sss" + "f" * 10**6, "sublayers"),
        ("sublayers_version", 3, "Upgrade"),
        ("sublayer_widths", [8], "sublayers"),
        ("vocab_size", 10**10, "its files have"),
        ("quantization_config", {"quant_method": "fp8"}, "quantization_config"),
    ]:
        (pruned / "config.json").write_text(json.dumps(whole | {key: value}))
        with pytest.raises(InputError, match=cause):
            nas.load_pruned(pruned)
    (pruned / "config.json").unlink()
    with pytest.raises(InputError, match=r"no config\.json"):
        nas.load_pruned(pruned)


@contextmanager
def no_room():
    """The system itself refuses to write more than 200 bytes to a file."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(
    ("owner", "name"),
    [("modeling_utils", "safe_save_file"), ("PreTrainedTokenizerFast", "_save_pretrained")],
)
@pytest.mark.slow
def test_a_full_disk_gets_its_message_and_the_old_run_stands(owner, name, pruned, monkeypatch):
    owner, old = getattr(transformers, owner), shutil.copytree(pruned, pruned.parent / "old")
    monkeypatch.setattr(owner, name, no_room()(getattr(owner, name)))
    with pytest.raises(InputError, match="no room to write"):
        again(pruned.parent)
    for name in "result.json", *json.loads((old / "result.json").read_text())["files"]:
        assert (pruned / name).read_bytes() == (old / name).read_bytes()


@pytest.mark.parametrize("settings", [ONE_ATTENTION, {"search__budget": 0.8}])
@pytest.mark.slow
def test_no_other_model_is_held_while_the_saved_one_is_read_back(settings, tmp_path, monkeypatch):
    stock(tmp_path)
    weights, held, load = [], [], loading.load_whole

    def watched(*given):
        held.append(sum(weight() is not None for weight in weights))
        model = load(*given)
        weights.extend(weakref.ref(weight.untyped_storage()) for weight in model.parameters())
        return model

    monkeypatch.setattr(loading, "load_whole", watched)
    prune(tmp_path, "model", tmp_path / "run", prune__heal__steps=1, **settings)
    assert held == [0, 0]

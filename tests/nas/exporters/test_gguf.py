import json
import re
from pathlib import Path

import gguf
import numpy as np
import pytest
import tokenizers
import torch
import transformers
from typer.testing import CliRunner

from parsearch import nas
from parsearch.evaluate.data.tokenization.bpe import learn_bpe
from parsearch.evaluate.measure.runtimes import llama_cpp
from parsearch.nas.cli import app
from parsearch.search_spaces import InputError
from parsearch.supernet.convert import decoders

from ...tiny_models import QUICK, tiny

EXACT = "-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", 1, "--no-warmup", "--no-escape"
ATTENTION = ["s", "s[heads=1]", "s[kv_heads=2]", "s[heads=3,kv_heads=1]"]
FORWARD = ["f", "f", "f[scale=0.5]", "f[inner=50]"]
# Blocks and settings that between them reach every architecture of llama.cpp.
KINDS = [
    ([*ATTENTION, "c", "c", "c[kernel=5]"], {}),
    (ATTENTION, {}),
    (ATTENTION, {"model__tie_embeddings": False}),
    (ATTENTION, {"model__qk_norm": False, "model__scale_embedding": True}),
    ([*ATTENTION[:3], *["d[key_heads=2]"] * 3], {"model__rope_base": 50}),
]


def complete(llama, file, prompt, tokens):
    given = "-p", prompt, "-n", tokens, "--temp", 0, "-no-cnv"
    printed = llama("completion", "-m", file, *given, *EXACT, until=r"\n\n\Z")
    return printed.removesuffix("\n\n").removesuffix(" [end of text]\n")


def field(file, name):
    return gguf.GGUFReader(file).get_field(name).contents()


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.slow
def test_a_drawn_string_writes_the_same_text_and_has_the_same_perplexity(make_run, llama, seed):
    random, (mixers, settings) = np.random.default_rng(seed), KINDS[seed % len(KINDS)]
    architecture = "".join(random.choice(mixers + FORWARD, random.integers(2, 7)))
    folder, model, tokenizer = make_run(architecture, **settings)
    result = nas.export(folder, format="gguf")
    assert result["checked"] and result["largest_difference"] < 1e-3
    greedy = nas.generate(folder, "the 東", tokens=24, temperature=0)["text"]
    ended = re.sub("(?s)\ufffd.*", "\ufffd", greedy)  # It stands in for an end token.
    assert complete(llama, *result["files"], "the 東", 24) == ended

    (folder / "text").write_text(make_run.text[:256], encoding="utf-8")
    last = r"\[8\]([\d.]+),"
    printed = llama(
        "perplexity", "-m", *result["files"], "-bf", folder / "text", "-c", 32, *EXACT, until=last
    )
    rows = torch.tensor(tokenizer.encode(make_run.text[:256])).view(8, 32)
    ours = model.loss(rows[:, :-1], rows[:, 1:])[:, 16:].mean().exp().item()
    assert float(re.search(last, printed)[1]) == pytest.approx(ours, 1e-3)


def test_beside_a_convolution_attention_slides_as_in_generate(make_run, llama):
    folder, _, _ = make_run("sfcfsf", train__segment=8)
    result = nas.export(folder, format="gguf")
    assert (result["stored_as"], result["zero_sublayers"], result["warnings"]) == ("lfm2", 0, [])
    greedy = nas.generate(folder, "the", tokens=300, temperature=0)["text"]
    assert complete(llama, *result["files"], "the", 300) == greedy


@pytest.mark.parametrize(
    "data",
    [
        {"tokenizer": "char"},
        {"tokenizer": "byte", "end_of_document": True},
        {"tokenizer": "bpe", "max_vocabulary": 280},
    ],
    ids=str,
)
def test_tokenizers_give_the_same_ids(make_run, llama, data):
    folder, _, ours = make_run("sf", **{f"data__{key}": value for key, value in data.items()})
    [file] = nas.export(folder, format="gguf")["files"]
    pieces = [*make_run.text[:60].split(" "), *" \n", "  ", "'s"]
    text = "".join(np.random.default_rng(0).choice(pieces, 300))
    (folder / "text").write_text(text, encoding="utf-8")
    found = llama("tokenize", "-m", file, "-f", folder / "text", "--ids", "--no-escape")
    assert json.loads(found) == ours.encode(text).tolist()
    end = field(file, "tokenizer.ggml.eos_token_id")
    assert end == ours.end_of_document or ours.decode([end]) == "\ufffd"


@pytest.mark.parametrize(
    ("precision", "width", "kind"),
    [("float16", 32, "F16"), ("BF16", 32, "BF16"), ("Q8_0", 32, "Q8_0"), ("int8", 48, "F16")],
)
def test_lower_precisions(make_run, llama, precision, width, kind):
    folder, _, _ = make_run("cfsf", model__d_model=width)
    words = ["export", str(folder), "--format", "gguf", "--precision", precision, "--json"]
    result = json.loads(CliRunner().invoke(app, words).stdout)
    assert result["checked"] and 1e-9 < result["divergence"] < 0.01
    types = {t.name: t.tensor_type.name for t in gguf.GGUFReader(*result["files"]).tensors}
    assert (types["blk.1.attn_q.weight"], types["blk.1.attn_norm.weight"]) == (kind, "F32")


@pytest.mark.parametrize(
    ("architecture", "settings", "reason"),
    [
        ("srf", {}, r"no block like 'r'.*--runtime llama\.cpp"),
        ("cdf", {}, "both c and d"),
        ("csf", {"model__qk_norm": False}, "QK-norm"),
        ("cs[heads=6]", {}, "as wide as the model"),
        ("sf", {"model__activation": "relu"}, "model.activation=relu"),
        ("sf", {"data__tokenizer": "word"}, "no tokenizer for words"),
    ],
)
def test_what_it_cannot_hold_is_refused(make_run, tmp_path, architecture, settings, reason):
    with pytest.raises(InputError, match=reason):
        nas.export(make_run(architecture, **settings)[0], format="gguf", out=tmp_path / "a/b.gguf")
    assert not list(tmp_path.iterdir())


def test_a_wrong_file_does_not_replace_the_earlier_one(make_run, llama, tmp_path, monkeypatch):
    folder, _, _ = make_run("sf")
    nas.export(folder, format="gguf", out=tmp_path / "m.gguf")
    before = (tmp_path / "m.gguf").read_bytes()
    monkeypatch.setattr(decoders, "in_halves", lambda rows, width: rows)
    with pytest.raises(InputError, match="predictions are off"):
        nas.export(folder, format="gguf", out=tmp_path / "m.gguf")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [before]


def test_without_llama_cpp_the_file_is_unchecked(make_run, monkeypatch):
    folder, _, _ = make_run("ssf")
    monkeypatch.setenv("PATH", "")
    for _ in range(2):  # The first file is known as ours.
        result = nas.export(folder, format="gguf")
    assert not result["checked"] and "unchecked" in result["warnings"][0]
    assert field(folder / "model.gguf", "openelm.feed_forward_length") == [32, 96]


def pretrained_tokenizer(text, sentencepiece):
    if not sentencepiece:
        inner = tokenizers.Tokenizer.from_str(learn_bpe([text], 280))
    else:
        merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("a", "t"), ("e", "r")]
        tokens = [f"<0x{byte:02X}>" for byte in range(256)] + [*"▁thear", *map("".join, merges)]
        ids = {token: number for number, token in enumerate(tokens)}
        inner = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, byte_fallback=True))
        inner.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(
            prepend_scheme="first", split=False
        )
    special = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": sentencepiece}
    found = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special)
    found.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    return found


_LLAMA3 = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "low_freq_factor": 1.0}
_LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 16}


@pytest.fixture
def pruned(make_run, tmp_path, empty_pictures):
    def make(kind, settings, words=None, **given):
        tiny(kind, vocab_size=288, **settings).save_pretrained(tmp_path / "model")
        words = words or pretrained_tokenizer(make_run.text, kind == "llama")
        words.save_pretrained(tmp_path / "model")
        (tmp_path / "text.txt").write_text(make_run.text, encoding="utf-8")
        given = QUICK | {"data.source": str(tmp_path / "text.txt")} | given
        return nas.prune(tmp_path / "model", None, given, out=tmp_path / "run")

    return make


@pytest.mark.parametrize(
    ("kind", "settings", "stored_as"),
    [
        ("llama", {"rope_parameters": _LLAMA3, "mlp_bias": True, "attention_bias": True}, "deci"),
        ("qwen2", {"sliding_window": 32}, "deci"),
        ("qwen3", {"sliding_window": 32}, "openelm"),
        ("gpt2", {}, "gpt2"),
    ],
)
@pytest.mark.slow
def test_a_pruned_model(pruned, llama, kind, settings, stored_as):
    run = pruned(kind, settings, **{"prune.drop_attention": 2, "prune.method": "cosine"})["out"]
    result = nas.export(run, format="gguf")
    assert result["checked"] and result["stored_as"] == stored_as
    model, tokenizer = nas.load_pruned(run)
    assert field(*result["files"], "tokenizer.chat_template") == tokenizer.chat_template
    tokens, found = llama_cpp.read_text(Path(*result["files"]), "the late Ferry " * 40, 16, 2)
    tokens = torch.tensor(tokens).long()
    tokens[:, 0] = tokenizer.bos_token_id if kind == "llama" else tokens[:, 0]
    wanted = model(tokens).logits.log_softmax(-1)[:, 8:-1]
    torch.testing.assert_close(torch.tensor(found), wanted, atol=0.02, rtol=0)

    copy = nas.export(run, format="transformers")
    assert not copy["stock"] and copy["largest_difference"] == 0
    assert {"modeling_pruned.py", "tokenizer.json"} <= {Path(name).name for name in copy["files"]}


@pytest.mark.parametrize(
    "kind",
    [
        "llama",
        "lfm2",
        *(pytest.param(k, marks=pytest.mark.slow) for k in ("gpt2", "phi3", "qwen3")),
    ],
)
def test_a_narrowed_model(pruned, llama, kind):
    sizes = {"hidden_size": 128, "num_attention_heads": 4}
    sizes |= {} if kind == "gpt2" else {"intermediate_size": 128, "num_key_value_heads": 2}
    alike = {"prune.attention_weight": 1, "prune.own_text": 0.5, "prune.stories": 0}
    run = pruned(kind, sizes, **{"search.budget": 0.6} | alike)  # So it cuts heads too.
    assert any(run["narrowed"].values())
    for precision in "float32", "q8_0":
        assert nas.export(run["out"], format="gguf", precision=precision)["checked"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_pruning_to_a_decoding_budget(pruned, llama, kind):
    sizes = {"hidden_size": 128, "intermediate_size": 512}
    given = {"runtime": "llama.cpp", "search.cost": "decode", "search.budget": 0.7}
    result = pruned(kind, sizes, **given, **{"eval.precision": "q8_0"})
    assert (result["runtime"], result["metric"]) == ("llama.cpp", "decode") and result[
        "cost"
    ] <= 0.7
    assert "generated token" in result["verdict"][0] or "noisy" in result["verdict"][0]
    assert nas.export(result["out"], format="gguf")["precision"] == "int8"


LAST = {"prune.drop_attention": 1, "prune.method": "last"}
CHAT = [{"role": "user", "content": "the heat"}, {"role": "assistant", "content": "there"}]


def with_turns(words, stripping=False, opening="<|turn|>"):
    tokens = ["<unk>", "<|endoftext|>", "<|turn|>", "<|done|>"]
    added = [tokenizers.AddedToken(k, rstrip=stripping and k in tokens[2:]) for k in tokens]
    words.add_tokens(added, special_tokens=True)
    turn = opening + "\n{{ m.content }}<|done|>\n"
    words.chat_template = "{% for m in messages %}" + turn + "{% endfor %}"
    return words


@pytest.mark.parametrize(
    ("sentencepiece", "settings"),
    [(False, {"stripping": True}), (True, {}), (True, {"opening": "the"})],
)
@pytest.mark.slow
def test_a_chat_has_the_tokenizers_own_ids(pruned, make_run, llama, sentencepiece, settings):
    words = with_turns(pretrained_tokenizer(make_run.text, sentencepiece), **settings)
    result = nas.export(pruned("phi3", {}, words, **LAST)["out"], format="gguf")
    [file], template = result["files"], field(*result["files"], "tokenizer.chat_template")
    text = words.apply_chat_template(CHAT, tokenize=False, chat_template=template)
    found = llama("tokenize", "-m", file, "--ids", "--no-bos", "-p", text, until="]")
    assert result["checked"] and json.loads(found) == words.apply_chat_template(CHAT).input_ids


def test_every_end_token_ends_the_text(pruned, make_run, llama):
    words = with_turns(pretrained_tokenizer(make_run.text, False))
    ends = words.convert_tokens_to_ids(["</s>", "<|done|>", "<|turn|>"])
    run = pruned("qwen2", {"eos_token_id": ends}, words, **LAST)["out"]
    [file] = nas.export(run, format="gguf")["files"]
    assert [field(file, f"tokenizer.ggml.{k}_token_id") for k in ("eos", "eot", "eom")] == ends


@pytest.mark.parametrize("normalizer", ["Lowercase", "NFKC", "NFC"])
@pytest.mark.slow
def test_a_normaliser_that_llama_cpp_lacks_is_found(pruned, make_run, llama, normalizer):
    words = pretrained_tokenizer(make_run.text, False)
    words.backend_tokenizer.normalizer = getattr(tokenizers.normalizers, normalizer)()
    run = pruned("llama", {}, words, **LAST)["out"]
    if normalizer == "NFC":
        assert "NFC" in nas.export(run, format="gguf")["notes"][0]
        return
    with pytest.raises(InputError, match="into other tokens"):
        nas.export(run, format="gguf")
    assert not list(Path(run).glob("*.gguf"))

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

from parsearch import nas
from parsearch.evaluate.data.tokenization.special import SpecialTokens
from parsearch.search_spaces import Arrangement, InputError
from parsearch.supernet.convert import hugging_face, stock

BLOCKS = ["s", "s[heads=1]", "s[kv_heads=2]", "r", "r[mean,heads=2]", "w[size=2,dilation=2]"]
BLOCKS += ["c", "c[kernel=5]", "d", "d[key_heads=2]", "f", "f", "f[scale=0.5]"]


def drawn(seed):
    random = np.random.default_rng(seed)
    return "".join(random.choice(BLOCKS, random.integers(1, 7)))


@pytest.fixture(autouse=True)
def private_modules(tmp_path_factory, monkeypatch):
    cache = str(tmp_path_factory.getbasetemp() / "modules")
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", cache)


def load(result):
    given = {
        "pretrained_model_name_or_path": result["out"],
        "trust_remote_code": not result["stock"],
    }
    auto = getattr(transformers, result["auto_class"])
    return auto.from_pretrained(**given), transformers.AutoTokenizer.from_pretrained(**given)


@torch.no_grad()
def assert_same_decoder(model, theirs):
    """In a batch that is padded on the left: at once, and through the cache in uneven steps."""
    tokens = torch.randint(model.vocabulary, (2, 20), generator=torch.Generator().manual_seed(1))
    mask = (torch.arange(20) >= torch.tensor([[0], [6]])).long()
    whole = theirs(tokens, attention_mask=mask, use_cache=False).logits
    cache, steps = transformers.DynamicCache(config=theirs.config), []
    for start, end in (0, 17), (17, 18), (18, 19), (19, 20):
        given = {"attention_mask": mask[:, :end], "past_key_values": cache, "use_cache": True}
        steps.append(theirs(tokens[:, start:end], **given).logits)
    for logits in whole, torch.cat(steps, 1):
        for row, start in (0, 0), (1, 6):
            ours = model(tokens[row : row + 1, start:])[0]
            torch.testing.assert_close(logits[row, start:].log_softmax(-1), ours, atol=1e-4, rtol=0)


@pytest.mark.parametrize("seed", range(20))
def test_a_drawn_string_has_the_same_logits(make_run, seed):
    folder, model, _ = make_run(drawn(seed), ["modern", "tiny"][seed % 2])
    assert_same_decoder(model, load(nas.export(folder, format="transformers"))[0])


@pytest.mark.parametrize(
    ("architecture", "settings", "name"),
    [
        ("sfsf", {"qk_norm": False, "scale_embedding": True, "kv_heads": 2}, "Llama"),
        ("(s[heads=3]f[scale=2])x2", {"tie_embeddings": False, "rope_base": 50}, "Qwen3"),
        ("cfs[kv_heads=1]fcf", {}, "Lfm2"),
        ("d[key_heads=2]fsf", {}, "Qwen3_5"),
        ("sfsf[scale=2]", {}, "Parsearch"),
        ("cfsf", {"qk_norm": False}, "Parsearch"),
        ("cfcf", {}, "Parsearch"),
        ("sf", {"cutoffs": [5, 12], "div_val": 2, "bias": True}, "Parsearch"),
        ("srwf", {"positions": "relative", "norm": "post", "admin": True}, "Parsearch"),
    ],
)
def test_a_stock_class_is_used_where_one_computes_the_same(make_run, architecture, settings, name):
    folder, model, _ = make_run(architecture, **{f"model__{k}": v for k, v in settings.items()})
    result = nas.export(folder, format="transformers")
    theirs, _ = load(result)
    assert type(theirs).__name__ == result["class"] == f"{name}ForCausalLM"
    assert result["stock"] == (name != "Parsearch") == (not list(folder.glob("transformers/*.py")))
    assert_same_decoder(model, theirs)


@pytest.mark.parametrize(
    "data",
    [
        {"tokenizer": "char"},
        {"tokenizer": "byte", "end_of_document": True},
        {"tokenizer": "word"},
        {"tokenizer": "word", "max_vocabulary": 5},
        {"tokenizer": "bpe", "max_vocabulary": 280},
    ],
    ids=str,
)
def test_tokenizers_give_the_same_ids_and_pipelines_the_same_text(make_run, data):
    folder, _, ours = make_run("sf", **{f"data__{key}": value for key, value in data.items()})
    result = nas.export(folder, format="transformers")
    _, theirs = load(result)
    random = np.random.default_rng(0)
    pieces = [
        *make_run.text[:60].split(" "),
        *" \n\t\r\x1c\0\xa0Āé😀\ufffd",
        "ΟΔΟΣ",
        "<|endoftext|>",
    ]
    for text in ("".join(random.choice(pieces, 12)) for _ in range(100)):
        ids = ours.encode(text).tolist()
        assert theirs(text).input_ids == ids
        assert theirs.decode(ids) == ours.decode(ids)
    batch = theirs(["the", "the late, the"], padding=True)
    assert batch.attention_mask[0][0] == 0 and batch.input_ids[0][-1] == ours.encode("the")[-1]
    pipeline = transformers.pipeline("text-generation", result["out"])
    [made] = pipeline("the", do_sample=False, max_new_tokens=9, return_tensors=True)
    greedy = nas.generate(folder, "the", tokens=9, temperature=0)["text"]
    assert ours.decode(made["generated_token_ids"]).removesuffix("<|endoftext|>") == greedy


@pytest.mark.parametrize(
    ("architecture", "settings", "name"),
    [
        ("sfsf", {"model__norm": "post"}, "Bert"),
        ("sf", {"model__norm": "post", "model__tie_embeddings": False}, "Bert"),
        ("srcdw[size=3]f", {}, "Parsearch"),
    ],
)
def test_an_encoder_fills_masks(make_run, architecture, settings, name):
    folder, model, ours = make_run(architecture, "tiny", task="mlm", **settings)
    theirs, tokenizer = load(nas.export(folder, format="transformers"))
    assert type(theirs).__name__ == f"{name}ForMaskedLM"
    marks = SpecialTokens.of(ours)
    batch = tokenizer(["th[MASK] late", "t"], ["Ferry", "e"], padding=True, return_tensors="pt")
    t, e = ours.encode("te")
    assert batch.input_ids[1, :6].tolist() == [
        marks.start,
        t,
        marks.separator,
        e,
        marks.separator,
        marks.padding,
    ]
    assert batch.input_ids[0, 3] == marks.mask
    real = batch.attention_mask.bool()
    wanted = model(batch.input_ids, arrangement=Arrangement(real, batch.token_type_ids))
    found = theirs(**batch).logits.log_softmax(-1)
    torch.testing.assert_close(found[real], wanted[real], atol=1e-4, rtol=0)


@pytest.mark.parametrize("keep", ["(sf)x3", "sff"])
@pytest.mark.parametrize("labels", [["yes", "no"], [0.5, 7.25]])
def test_a_classifier_predicts_the_same_in_a_pipeline(make_bert, tmp_path, labels, keep):
    rows = [
        {"text": text, "label": own} for text, own in zip(["good", "bad film"], labels, strict=True)
    ]
    (tmp_path / "rows.jsonl").write_text(
        "\n".join(
            json.dumps(row | {"text": row["text"] + " ." * k}) for k in range(9) for row in rows
        )
    )
    given = {"task": "classify", "data.source": str(tmp_path / "rows.jsonl"), "finetune.keep": keep}
    run = nas.finetune(str(make_bert()), None, given | {"train.steps": 2}, out=tmp_path / "run")[
        "out"
    ]
    result = nas.export(run, format="transformers")
    assert result["stock"] == (keep == "(sf)x3")
    model, tokenizer = load(result)
    [found] = transformers.pipeline("text-classification", model, tokenizer=tokenizer)("red films")
    [wanted] = nas.predict(run, ["red films"])["predictions"]
    assert found["score"] == pytest.approx(wanted.get("probability", wanted["prediction"]), 1e-4)
    assert "probability" not in wanted or found["label"] == wanted["prediction"]


@pytest.mark.slow
def test_the_folder_generates_without_parsearch(make_run):
    folder, _, _ = make_run("csrdf")
    script = (
        "import sys; sys.modules['parsearch'] = None; from transformers import pipeline\n"
        "write = pipeline('text-generation', sys.argv[1], trust_remote_code=True)\n"
        "assert len(write('the')[0]['generated_text']) <= 32 and write('the', num_beams=2)\n"
        "print(ascii(write('the', do_sample=False, max_new_tokens=20)[0]['generated_text']))"
    )
    out = nas.export(folder, format="transformers")["out"]
    environment = os.environ | {"HF_MODULES_CACHE": str(folder / "modules")}
    found = subprocess.check_output([sys.executable, "-c", script, out], env=environment, text=True)
    assert found.strip() == ascii(nas.generate(folder, "the", tokens=20, temperature=0)["text"])


def test_an_export_replaces_only_an_earlier_one(make_run, tmp_path):
    custom, plain = make_run("ss")[0], make_run("sf")[0]
    (tmp_path / "notes.txt").write_text("mine")
    nas.export(custom, format="transformers", out=tmp_path)
    files = nas.export(plain, format="transformers", out=tmp_path)["files"]
    assert {*map(str, tmp_path.iterdir())} == {*files, str(tmp_path / "notes.txt")}
    (tmp_path / "parsearch-export.json").unlink()
    for out, cause in (tmp_path, "in the way"), (plain, "belongs to"), (files[0], "is a file"):
        with pytest.raises(InputError, match=cause):
            nas.export(plain, format="transformers", out=out)


def test_a_wrong_or_impossible_export_leaves_nothing(make_run, tmp_path, monkeypatch):
    with pytest.raises(InputError, match=r"'b' .* cannot be exported to transformers"):
        nas.export(make_run("bf")[0], format="transformers", out=tmp_path / "a" / "b")

    def wrong(*given):
        right = stock.as_stock(*given)
        right.weights["model.norm.weight"] = right.weights["model.norm.weight"] * 1.01
        return right

    monkeypatch.setattr(hugging_face, "as_stock", wrong)
    with pytest.raises(InputError, match="differs by"):
        nas.export(make_run("sf")[0], format="transformers", out=tmp_path / "a" / "b")
    assert not list(tmp_path.iterdir())

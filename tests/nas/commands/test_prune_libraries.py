"""Settings of models that only their own library knows, which is the judge of every result here."""

import json

import numpy as np
import onnxruntime
import pytest
import tokenizers
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Transformer

from parsearch import nas
from parsearch.evaluate.tasks.classify.pretrained import Labels
from parsearch.search_spaces import InputError

from ...tiny_models import WORDS, tiny, tokenizer
from ...tiny_tasks import prune, save, table, texts

pytestmark = pytest.mark.usefixtures("empty_pictures")


def long_texts(count, seed=0):
    parts = texts(4 * count, seed)
    return [" ".join(parts[k::count]) for k in range(count)]


def scored_pairs(folder, score):
    pairs = list(zip(long_texts(120), long_texts(120, 1), strict=True))
    rows = zip(pairs, score(pairs), strict=True)
    named = [{"query": a, "document": b, "label": float(label)} for (a, b), label in rows]
    return table(folder / "pairs.jsonl", named)


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    """Saved by the library, with a limit of 16 tokens and a residual around its last layer."""
    folder = tmp_path_factory.mktemp("embedder")
    first = Transformer(str(save(folder / "bare", task=None)), max_seq_length=16)
    modules = [first, Pooling(16), Dense(16, 16, use_residual=True)]
    (model := SentenceTransformer(modules=modules, device="cpu")).save(str(folder / "model"))

    def similarities(pairs):
        return model.similarity_pairwise(*map(model.encode, map(list, zip(*pairs, strict=True))))

    return prune(folder / "model", scored_pairs(folder, similarities), folder / "run")


def test_an_embedder_is_cut_and_pooled_as_its_library_does(embedder):
    assert embedder["scored"]["window"] == 16
    assert embedder["metrics_before"]["spearman"] == pytest.approx(1, abs=1e-3)
    assert SentenceTransformer(embedder["out"], trust_remote_code=True).max_seq_length == 16


@pytest.mark.slow
def test_an_embedders_graph_gives_its_librarys_vectors(embedder):
    session = onnxruntime.InferenceSession(nas.export(embedder["out"], format="onnx")["files"][0])
    given = tokenizer()(texts(5), padding=True, return_tensors="np", return_token_type_ids=True)
    wanted = SentenceTransformer(embedder["out"], trust_remote_code=True).encode(texts(5))
    np.testing.assert_allclose(
        session.run(["sentence_embedding"], dict(given))[0], wanted, atol=1e-5
    )


def test_a_reranker_keeps_its_limit_its_activation_and_its_prompt(tmp_path):
    bare = save(tmp_path / "bare", id2label={0: "score"})
    settings = {"activation_fn": torch.nn.Identity(), "max_length": 16, "device": "cpu"}
    settings |= {"prompts": {"ask": "q r "}, "default_prompt_name": "ask"}
    (model := CrossEncoder(str(bare), **settings)).save(str(tmp_path / "model"))
    run = prune(tmp_path / "model", scored_pairs(tmp_path, model.predict), tmp_path / "run")
    assert run["metrics_before"]["pearson"] == pytest.approx(1, abs=1e-5)
    loaded = CrossEncoder(run["out"], trust_remote_code=True)
    assert isinstance(loaded.activation_fn, torch.nn.Identity)
    assert (loaded.default_prompt_name, loaded.max_seq_length) == ("ask", 16)
    [found] = nas.predict(run["out"], [("a b", "c d")])["predictions"]
    assert found["prediction"] == pytest.approx(loaded.predict([("a b", "c d")])[0], abs=1e-5)


@pytest.mark.parametrize(
    "setting",
    [{"activation_fn": "os.system"}, {"model_kwargs": {"trust_remote_code": True}}],
)
def test_a_setting_that_names_code_is_refused(setting, tmp_path):
    model = save(tmp_path / "model", task="embed")
    (model / "config_sentence_transformers.json").write_text(json.dumps(setting))
    with pytest.raises(InputError, match="not followed here"):
        prune(model, table(tmp_path / "a.jsonl", [{"text": "a"}] * 9), tmp_path / "run")


def test_a_difference_from_the_library_stops_the_work(tmp_path, monkeypatch):
    encode = Labels.encode

    def backwards(task, examples):
        return encode(task, [e._replace(texts=(e.texts[0][::-1],)) for e in examples])

    monkeypatch.setattr(Labels, "encode", backwards)
    data = table(tmp_path / "a.jsonl", [{"text": text} for text in texts(30)])
    with pytest.raises(InputError, match="another output in transformers"):
        prune(save(tmp_path / "model"), data, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def tagged(model, count):
    tag = transformers.pipeline("token-classification", str(model), ignore_labels=[])
    pairs = zip(texts(count), tag(texts(count)), strict=True)
    return [{"tokens": text.split(), "tags": [e["entity"] for e in found]} for text, found in pairs]


@pytest.mark.parametrize("kind", ["roberta", "modernbert"])
@pytest.mark.slow
def test_labelled_words_keep_their_spaces_in_a_byte_level_tokenizer(kind, tmp_path):
    pieces = [*WORDS, "Ġ", *(f"Ġ{word}" for word in WORDS[5:])]
    merges = [("Ġ", word) for word in WORDS[5:]]
    inner = tokenizers.Tokenizer(
        tokenizers.models.BPE({p: k for k, p in enumerate(pieces)}, merges)
    )
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.post_processor = tokenizers.processors.RobertaProcessing(("[SEP]", 3), ("[CLS]", 2))
    model = save(tmp_path / "model", kind, "tag", vocab_size=len(pieces))
    named = {"pad_token": "[PAD]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **named).save_pretrained(model)
    run = prune(model, table(tmp_path / "a.jsonl", tagged(model, 80)), tmp_path / "run")
    assert run["metrics_before"]["f1"] == 1


@pytest.mark.parametrize("order", [["B-Y", "I-X", "O", "B-X"], ["B-X", "B-Y", "I-X", "O"]])
def test_tags_that_are_numbered_in_another_order_are_refused(order, tmp_path):
    rows = tagged(model := save(tmp_path / "model", task="tag"), 200)
    numbered = [row | {"tags": list(map(order.index, row["tags"]))} for row in rows]
    with pytest.raises(InputError, match="another order"):
        prune(model, table(tmp_path / "a.jsonl", numbered), tmp_path / "run")


def test_labels_that_the_original_does_not_predict_are_refused(tmp_path):
    drawn = np.random.default_rng(0).choice(["no", "maybe", "yes"], 500)
    rows = [{"text": text, "label": k} for text, k in zip(texts(500), drawn, strict=True)]
    with pytest.raises(InputError, match="where chance is"):
        prune(save(tmp_path / "model"), table(tmp_path / "a.jsonl", rows), tmp_path / "run")


@pytest.mark.slow
def test_only_the_tokens_that_occur_need_rows(tmp_path):
    tiny("gemma3_text").save_pretrained(tmp_path / "model")
    (words := tokenizer()).add_tokens(["<image>"], special_tokens=True)
    words.save_pretrained(tmp_path / "model")
    given = {"prune__window": 12, "prune__scored_windows": 2}
    (data := tmp_path / "a.txt").write_text(" ".join(texts(200)))
    assert prune(tmp_path / "model", str(data), tmp_path / "run", **given)["cost"] <= 0.6
    data.write_text(" <image> ".join(texts(200)))
    with pytest.raises(InputError, match="the token '<image>'"):
        prune(tmp_path / "model", str(data), tmp_path / "other", **given)

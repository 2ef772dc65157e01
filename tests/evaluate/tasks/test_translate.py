import csv
import gzip
import json
import signal

import numpy as np
import pytest
import sacrebleu
import torch
from typer.testing import CliRunner

from parsearch import nas
from parsearch.evaluate.config import TrainConfig
from parsearch.evaluate.data import DataConfig
from parsearch.evaluate.data.notes import Notes
from parsearch.evaluate.tasks.registry import TASKS, pretraining
from parsearch.evaluate.tasks.translate.task import corpus_scores
from parsearch.nas.cli import app
from parsearch.search_spaces import Architecture, InputError
from parsearch.supernet import Memory, Model, ModelConfig

WORDS = {"eins": "one", "zwei": "two", "fünf": "five", "zwölf": "twelve", "rot": "red"}
SMALL = {
    "task": "translate",
    "data.max_vocabulary": 300,
    "model": {"d_model": 32, "n_heads": 2, "d_inner": 32},
    "train": {"steps": 12, "batch_size": 16, "warmup": 3},
    "eval.beams": 2,
    "profile": {"repeats": 3, "sentence": 4},
    "search": {"slots": 10, "encoder_slots": 4, "judging_batches": 2, "steps": 12},
    "search.race": {"entrants": 2, "shortlist": 4},
}


def make_pairs(count, seed=0):
    random = np.random.default_rng(seed)
    rows = (random.choice(list(WORDS), random.integers(4, 6), False) for _ in range(count))
    return [(" ".join(row), " ".join(WORDS[word] for word in row)) for row in rows]


def write_lines(folder, stem, pairs, endings=("de", "en")):
    folder.mkdir(exist_ok=True)
    for ending, side in zip(endings, zip(*pairs, strict=True), strict=True):
        (folder / f"{stem}.{ending}").write_text("\n".join(side) + "\n", encoding="utf-8")
    return folder


def read(source, **given):
    corpus = TASKS["translate"].corpus(DataConfig(source=str(source), tokenizer="byte", **given))
    task, items = pretraining("translate", corpus.tokenizer, corpus.vocabulary), corpus.whole()
    texts = [(items[a + 1 : b], items[b + 1 : c]) for a, b, c in task.index(items)]
    return sorted(tuple(task._text(side) for side in pair) for pair in texts), corpus


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = write_lines(tmp_path_factory.mktemp("pairs"), "train", make_pairs(300))
    return write_lines(write_lines(folder, "val", make_pairs(20, 1)), "test", make_pairs(9, 2))


@pytest.fixture(scope="module")
def translator(data, tmp_path_factory):
    given = SMALL | {
        "data.source": str(data),
        "train.steps": 300,
        "model.positions": "sinusoidal",
        "model.scale_embedding": True,
    }
    return nas.train("sf|sxf", None, given, out=tmp_path_factory.mktemp("run"))


PAIRS = [*make_pairs(5), ('Er sagt "ja", oder?', 'He says "yes", right?')]


def _table(separator, header, encoding="utf-8", **options):
    def write(path):
        with path.open("w", encoding=encoding, newline="") as file:
            csv.writer(file, delimiter=separator, **options).writerows([header, *PAIRS])

    return write


def _hugging_face(path):
    rows = [{"id": str(k), "translation": {"de": a, "en": b}} for k, (a, b) in enumerate(PAIRS)]
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        frame = pytest.importorskip("pandas").DataFrame(rows)
        frame.to_csv(path, index=False) if path.suffix == ".csv" else frame.to_parquet(path)


def _saved_by_windows(folder):
    folder.mkdir()
    german, english = ("\r\n".join(side) for side in zip(*PAIRS, strict=True))
    (folder / "de.txt").write_bytes(german.encode("utf-16"))
    (folder / "en.txt.gz").write_bytes(gzip.compress(f"{english}\r\n\r\n".encode("utf-8-sig")))


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("lines", lambda path: write_lines(path, "corpus.de-en", PAIRS)),
        ("roles", lambda path: write_lines(path, "all", PAIRS, ("src", "tgt"))),
        ("windows", _saved_by_windows),
        ("a.csv", _table(",", ["German", "English"])),
        ("b.csv", _table(";", ["source", "target"], "utf-8-sig")),
        ("a.tsv", _table("\t", ["de", "en"], "utf-16")),
        ("excel.tsv", _table("\t", [])),
        ("quoted.tsv", _table("\t", [], quoting=csv.QUOTE_ALL)),
        ("b.tsv", lambda p: p.write_text("".join(f"{a}\t{b}\n" for a, b in PAIRS), "utf-8")),
        *((f"hub{ending}", _hugging_face) for ending in (".jsonl", ".csv", ".parquet")),
    ],
)
def test_every_way_to_save_pairs_gives_the_same(tmp_path, name, write):
    write(tmp_path / name)
    assert read(tmp_path / name)[0] == sorted(PAIRS)


def test_the_direction_can_be_reversed_and_must_be_named_among_three(tmp_path):
    write_lines(tmp_path, "train", PAIRS)
    assert read(tmp_path, languages="en-de")[0] == sorted(pair[::-1] for pair in PAIRS)
    write_lines(tmp_path, "train", PAIRS, ("fr", "en"))
    with pytest.raises(InputError, match=r"'de', 'en', 'fr'.*data\.languages"):
        read(tmp_path)
    assert "train.fr" in " ".join(read(tmp_path, languages="de,en")[1].notes)


def test_a_language_may_have_a_region(tmp_path):
    write_lines(tmp_path, "train", PAIRS, ("de-CH", "en"))
    assert read(tmp_path, languages="de-CH,en")[0] == sorted(PAIRS)


def test_files_that_do_not_pair_up_are_refused(tmp_path):
    write_lines(tmp_path, "train", PAIRS)
    (tmp_path / "val.de").write_text("eins\n")
    with pytest.raises(InputError, match=r"val\.de has no file for 'en'"):
        read(tmp_path)
    (tmp_path / "val.en").write_text("one\ntwo\n")
    with pytest.raises(InputError, match=r"val\.de has 1 lines, and val\.en has 2"):
        read(tmp_path)
    (tmp_path / "val.en").write_text("one" * 2000)
    with pytest.raises(InputError, match=r"Line 1 of val\.de has 6,000 characters"):
        read(tmp_path)


def test_what_is_left_out_is_named(tmp_path, data):
    pairs, corpus = read(write_lines(tmp_path / "a", "train", [PAIRS[0], ("eins", " "), PAIRS[1]]))
    assert pairs == sorted(PAIRS[:2])
    assert "Left out, as empty in one language: Line 2 of train.de." in corpus.notes
    given = SMALL | {"data.source": str(data), "train.segment": 5, "train.steps": 1}
    long = sum(len(source.split()) == 5 for source, _ in make_pairs(300))
    [warning] = nas.train("|x", None, given | {"data.max_vocabulary": 400}, out=tmp_path / "b")[
        "warnings"
    ]
    assert warning.startswith(f"{long} of 300 training pairs are left out")


def test_multi30k_has_its_published_counts(reference):
    form = TASKS["translate"].form(DataConfig(source=str(reference("data/multi30k"))))
    counts = {name: len(form.read(files, Notes())) for name, files in form.source.files.items()}
    assert counts == {"train": 29_000, "valid": 1_014, "test": 1_000}


@pytest.fixture
def parts(data):
    corpus = read(data)[1]
    task = pretraining("translate", corpus.tokenizer, corpus.vocabulary)
    torch.manual_seed(0)
    model = Model("sf|sxf", ModelConfig(d_model=8, encoder_decoder=True), task.vocabulary)
    torch.nn.init.normal_(model.head.bias)
    return task, corpus.tokens("train"), model


def test_an_epoch_has_every_pair_and_a_cut_splits_none(parts):
    task, items, _ = parts
    batches = task.batches(items, TrainConfig(batch_size=10), 0)
    taken = [batches.take(step, slice(None)) for step in range(batches.per_epoch)]
    texts = [task._text(row[(row >= 0) & (row < 256)]) for batch in taken for row in batch.targets]
    assert sorted(texts) == sorted(target for _, target in make_pairs(300))
    for cut in range(1000, 1070):
        counts = len(task.index(items[:cut])), len(task.index(items[cut:]))
        assert sum(counts) == 300 - (items[cut] != task.start)


def test_the_smoothed_loss_is_pytorchs_however_the_batch_is_split(parts):
    task, items, model = parts
    batches = task.batches(items, TrainConfig(batch_size=40, label_smoothing=0.2), 0)
    whole = batches.take(0, slice(None))
    odds = model(whole.tokens, Memory(source=model.encode(whole.source, whole.arrangement.real)))
    for training, smoothing in (True, 0.2), (False, 0.0):
        expected = torch.nn.functional.cross_entropy(
            odds.mT, whole.targets, ignore_index=-1, label_smoothing=smoothing
        )
        pieces = [batches.take(0, rows) for rows in (slice(0, 7), slice(7, 40))]
        found = sum(piece.losses(model.train(training)).mean() * piece.share for piece in pieces)
        torch.testing.assert_close(found, expected)


def test_it_learns_and_its_scores_are_sacrebleus_of_its_predictions(translator, data, tmp_path):
    assert translator["bleu"] > 80
    given = {"eval.length_penalty": 0, "eval.batch_size": 4}
    scored = nas.evaluate(translator["out"], given, split="test")
    found = nas.predict(translator["out"], overrides=given | {"data.source": str(data)})
    texts = [row["prediction"] for row in found["predictions"]]
    references = [[target for _, target in make_pairs(9, 2)]]
    assert scored["bleu"] == pytest.approx(sacrebleu.corpus_bleu(texts, references).score)
    assert scored["chrf"] == pytest.approx(sacrebleu.corpus_chrf(texts, references).score)
    assert scored["signatures"]["bleu"].startswith("nrefs:1|case:mixed|eff:no|tok:13a")


def test_predict_keeps_each_line_in_its_place(translator, tmp_path):
    (tmp_path / "new.txt").write_text("eins zwei rot fünf\n\nzwölf rot eins zwei\n", "utf-8")
    done = CliRunner().invoke(app, ["predict", translator["out"], "--data", f"{tmp_path}/new.txt"])
    assert done.stdout == "one two red five\n\ntwelve red one two\n"


@pytest.mark.parametrize("method", ["race", "par"])
@pytest.mark.slow
def test_a_search_keeps_one_budget_over_both_stacks(data, tmp_path, method, empty_pictures):
    given = SMALL | {"data.source": str(data), "search.method": method, "search.cost": "flops"}
    found = nas.search(None, given | {"search.budget": 0.8}, out=tmp_path)
    flops = {
        name: nas.show(found[name], str(tmp_path))["flops"] for name in ("architecture", "baseline")
    }
    assert flops["architecture"] <= 0.8 * flops["baseline"]
    assert Architecture(found["architecture"]).crosses and found["encoder_slots"] == 4
    assert np.array(found["probabilities"])[:4, 2:5].max() == 0
    assert ("deep encoder" in str(found["race"])) == (method == "race")
    assert Architecture(nas.export(tmp_path, budget=0.6)["architecture"]).crosses


@pytest.mark.slow
def test_the_decoder_costs_a_step_for_every_token(data, tmp_path):
    given = SMALL | {"data.source": str(data), "profile.sentence": 6, "search.race.first_round": 0}
    found = nas.search(None, given | {"search.budget": 0.9}, out=tmp_path / "search")
    table = json.loads((tmp_path / "search" / "costs.json").read_text())
    assert set(table["blocks"]) == {"s|", "f|", "s", "x", "f"} and table["shapes"]["segment"] == 6
    [row] = nas.profile([found["baseline"]], tmp_path / "search")["results"]
    assert row["decoding"] is None and set(table["blocks"]) < set(row["shares"])


def test_compare_reports_bleu_beside_the_deep_encoder(data, tmp_path, empty_pictures):
    given = SMALL | {"data.source": str(data), "search.cost": "flops", "eval.max_tokens": 40}
    found = nas.compare("sf|sxfsxf", None, given, seeds=1, add=["deep-encoder"], out=tmp_path)
    assert Architecture(found["results"][1]["architecture"]) == Architecture("sfsf|sxf")
    assert all(row["bleus"] == [row["bleu"]] for row in found["results"])
    assert "BLEU" in (tmp_path / "report.html").read_text("utf-8")


def test_a_stopped_training_ends_as_an_unbroken_one(data, tmp_path, stop_after, outcome):
    given = SMALL | {"data.source": str(data), "model.dropout": 0.1, "eval.max_tokens": 40}
    nas.train("sf|sxf", None, given, out=tmp_path / "whole")
    with stop_after(5, signal.SIGTERM):
        nas.train("sf|sxf", None, given, out=tmp_path / "stopped")
    nas.train("sf|sxf", None, given, out=tmp_path / "stopped", resume=True)
    assert outcome(tmp_path / "stopped") == outcome(tmp_path / "whole")


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"data.tokenizer": "word"}, "bpe or byte"),
        ({"data.source": None}, "needs pairs of sentences"),
        ({"train.memory": 8}, "no memory"),
        ({"runtime": "llama.cpp"}, "only in the runtime torch"),
        ({"search.budget": "2ms/token"}, "on a sentence"),
        ({"search.blocks": "sfi", "search.encoder_slots": None}, "a bar"),
        ({"search.blocks": "sf|sfi"}, "must include x"),
        ({"search.budget": 0.01, "search.cost": "flops"}, "No architecture fits"),
    ],
)
def test_settings_that_cannot_work_are_refused(data, tmp_path, given, cause):
    with pytest.raises(InputError, match=cause):
        nas.search(None, SMALL | {"data.source": str(data)} | given, out=tmp_path)


def test_commands_that_cannot_take_a_translator_say_so(translator, data):
    run = translator["out"]
    for call, cause in [
        (lambda: nas.generate(run, "eins"), "predict"),
        (lambda: nas.finetune(run, None, {"task": "classify"}), "is a translator"),
        (lambda: nas.prune(run, None, {"search.budget": 0.8}), "task translate"),
        (lambda: nas.analyze(run), "one stack"),
        (lambda: nas.export(run, format="gguf"), "no export"),
        (lambda: nas.train("(sf)x2", run), "cannot translate"),
    ]:
        with pytest.raises(InputError, match=cause):
            call()


def numbered(count):
    return [(f"Satz {k} hier", f"sentence {k} here") for k in range(count)]


def test_only_a_line_feed_ends_a_line(tmp_path):
    pairs = numbered(20)
    pairs[3], pairs[9] = ("Satz\r3", pairs[3][1]), (pairs[9][0], "sentence\u2028 9\x0c\rhere")
    found = read(write_lines(tmp_path / "pairs", "all", pairs))[0]
    assert len(found) == 20 and all(a.split()[1] == b.split()[1] for a, b in found)


def test_a_tab_within_a_sentence_names_its_row(tmp_path):
    rows = ["\t".join(pair) for pair in numbered(300)]
    rows[250] = "Satz mit\teinem Tab\tsentence with a tab"
    (tmp_path / "a.tsv").write_text("\n".join(rows))
    with pytest.raises(InputError, match=r"Line 251 of a\.tsv"):
        read(tmp_path / "a.tsv")


@pytest.mark.parametrize(("name", "separator"), [("a.tsv", "\t"), ("a.csv", ",")])
@pytest.mark.parametrize("first", [("Guten Morgen", "Good morning"), ("Nein", "No")])
def test_a_first_pair_is_never_taken_for_a_header(tmp_path, name, separator, first):
    (tmp_path / name).write_text("\n".join(map(separator.join, [first, *numbered(5)])))
    with pytest.raises(InputError, match=r"header or an example.*data\.languages"):
        read(tmp_path / name)
    if name == "a.tsv":
        assert read(tmp_path / name, languages="1,2")[0] == sorted([first, *numbered(5)])


def test_pairs_with_one_source_stay_in_one_split(tmp_path):
    pairs = [(a, b + ending) for ending in (".", "!") for a, b in numbered(200)]
    corpus = read(write_lines(tmp_path / "pairs", "all", pairs))[1]
    task = pretraining("translate", corpus.tokenizer, corpus.vocabulary)
    train, valid, test = (
        {task._text(own[a + 1 : b]) for a, b, _ in task.index(own)}
        for own in map(corpus.tokens, ("train", "valid", "test"))
    )
    assert valid and test and len(train) + len(valid) + len(test) == 200


@pytest.mark.parametrize(
    ("names", "languages"),
    [
        (("train.de_DE", "train.en_XX"), None),
        (("train.de", "train.zh-CN"), None),
        (("train.deu_Latn", "train.eng_Latn"), None),
        (("train.de.tok", "train.en.tok"), None),
        (("de.train", "en.train"), None),
        (("x-src.eng.txt", "x-ref.deu.txt"), None),
        (("train.no", "train.en"), "[no, en]"),
    ],
)
def test_usual_names_of_language_files(tmp_path, names, languages):
    (folder := tmp_path / "pairs").mkdir()
    for name, side in zip(names, zip(*numbered(30), strict=True), strict=True):
        (folder / name).write_text("\n".join(side))
    (tmp_path / "a.yaml").write_text(f"data:\n  languages: {languages or 'null'}\n")
    named = nas.load_config(tmp_path / "a.yaml").data.languages
    assert read(folder, languages=named)[0] == sorted(numbered(30))


def test_a_translation_keeps_its_id(translator, tmp_path):
    (tmp_path / "a.csv").write_text("id,de\nx7,eins zwei\nx3,rot\n")
    rows = nas.predict(translator["out"], (), {"data.source": str(tmp_path / "a.csv")})
    assert [row["id"] for row in rows["predictions"]] == ["x7", "x3"]
    (tmp_path / "a.csv").write_text("eins zwei,one two\nrot,red\n")
    with pytest.raises(InputError, match="header or an example"):
        nas.predict(translator["out"], (), {"data.source": str(tmp_path / "a.csv")})


@pytest.mark.parametrize(
    ("language", "wanted", "found"),
    [
        ("zh", "今天下午六点涨潮。", "今天下午七点涨潮。"),
        ("de", "Die Flut kommt heute um sechs.", "Die Flut kommt heute um sieben."),
    ],
)
def test_bleu_is_sacrebleus_for_the_target_language(language, wanted, found):
    theirs = sacrebleu.BLEU(trg_lang=language).corpus_score([found], [[wanted]]).score
    assert corpus_scores([found], [wanted])["bleu"] == theirs > 0


@pytest.mark.parametrize("text", ["今天六点涨潮。", "満潮はきょうの六時です。", "น้ำขึ้นตอนหกโมง"])
def test_a_perfect_translation_without_spaces_has_a_perfect_bleu(text):
    assert corpus_scores([text], [text])["bleu"] == pytest.approx(100)

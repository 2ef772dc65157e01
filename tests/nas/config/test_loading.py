import pytest

from parsearch import nas
from parsearch.nas.config.loading import PRESETS, save_config
from parsearch.search_spaces import InputError


@pytest.mark.parametrize(
    ("architecture", "parameters"), [("(sf)x16", 191_950_298), ("(sfff)x6(f)x8", 199_840_218)]
)
def test_base_has_the_published_size(architecture, parameters):
    assert nas.show(architecture, "wt103-base")["parameters"] == parameters


@pytest.mark.parametrize(
    ("preset", "architecture", "millions"), [("enwik8", "(sf)x12", 41), ("text8", "(sf)x12", 41)]
)
def test_the_character_models_have_the_published_size(preset, architecture, millions):
    assert round(nas.show(architecture, preset)["parameters"] / 1e6) == millions


def test_show_allocates_no_weights():
    huge = {"model.d_model": 2**17, "model.vocabulary": 10}
    assert nas.show("(f)x8", overrides=huge)["parameters"] > 10**12


@pytest.mark.parametrize("preset", sorted(path.stem for path in PRESETS.glob("*.yaml")))
def test_presets_survive_saving(preset, tmp_path):
    save_config(nas.load_config(preset), tmp_path / "config.yaml")
    assert nas.load_config(tmp_path) == nas.load_config(preset)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_overrides_beat_the_file_which_beats_its_preset(encoding, tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_text("preset: smoke\r\ntrain:\r\n  lr: 1e-3\r\n  steps: 7\r\neval:\r\n", encoding)
    config = nas.load_config(path, {"train.steps": "9"})
    assert (config.model.d_model, config.train.lr, config.train.steps) == (16, 0.001, 9)


@pytest.mark.parametrize(
    ("key", "right"),
    [
        ("model.dmodel", "model.d_model"),
        ("d_model", "model.d_model"),
        ("train.dropout", "model.dropout"),
        ("trian.steps", "train.steps"),
        ("search.slot", "search.slots"),
        ("search.recipe.wamup", "search.recipe.warmup"),
    ],
)
def test_a_mistyped_key_names_the_right_one(key, right):
    with pytest.raises(InputError, match=f"Did you mean '{right}'"):
        nas.load_config(overrides={key: 1})


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("train.steps", "many", "train.steps.*integer.*'many'"),
        ("train.lr", "nan", "train.lr"),
        ("train", 3, "group of settings"),
        ("model.n_heads", 5, "multiple of n_heads"),
        ("model.cutoffs", [9, 3], "rising"),
        ("eval.same_length", True, "eval.memory"),
        ("eval.clamp_len", 4, "relative"),
        ("search.blocks", "sq", "'q' is not a block"),
        ("search.blocks", "ssf", "each once"),
        ("search.budget", "fast", "not a budget"),
        ("search.budget", -1, "not a budget"),
        ("search.recipe.lr", 0, "search.recipe.lr"),
        ("search.par.latency_loss", True, "search.method=par"),
    ],
)
def test_a_bad_value_names_its_cause(key, value, cause):
    with pytest.raises(InputError, match=cause):
        nas.load_config(overrides={key: value})


@pytest.mark.parametrize("blocks", ["sfr[mean]", "s, f, r[mean]", ["s", "f", "r[mean]"]])
def test_blocks_may_be_listed(blocks):
    assert nas.load_config(overrides={"search.blocks": blocks}).search.blocks == "sfr[mean=true]"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("train: [", "not valid YAML"),
        ("seed: 1\nseed: 2", "twice"),
        ("- 1", "by name"),
        ("seed: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("format_version: 99", "Upgrade"),
        ("preset: smok", "Did you mean 'smoke'"),
        ("train: &loop {steps: *loop}", "aliases expand"),
        ("#" * 2**21, "too large"),
    ],
    ids=lambda value: value[:12],
)
def test_a_bad_file_names_its_cause(text, cause, tmp_path):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(InputError, match=cause):
        nas.load_config(tmp_path / "bad.yaml")


@pytest.mark.parametrize("key", ["plugins", "preset", "model: {cutoffs"])
def test_nested_aliases_are_refused_before_they_expand(key, tmp_path):
    levels = ["&a0 [x, x]", *(f"&a{k} [{', '.join([f'*a{k - 1}'] * 9)}]" for k in range(1, 30))]
    (tmp_path / "my.yaml").write_text(f"{key}: [{', '.join(levels)}]" + "}" * ("{" in key))
    with pytest.raises(InputError, match="aliases expand"):
        nas.load_config(tmp_path / "my.yaml")


def test_an_ordinary_alias_works(tmp_path):
    (tmp_path / "my.yaml").write_text("train: {batch_size: &rows 3}\neval: {batch_size: *rows}")
    assert nas.load_config(tmp_path / "my.yaml").eval.batch_size == 3


def test_a_run_may_have_a_presets_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stored = nas.train("f", "smoke", {"train.steps": 2}, out="tiny")
    assert nas.evaluate("tiny")["loss"] == pytest.approx(stored["loss"])
    assert nas.load_config("tiny").train.steps == 1000


def test_a_preset_gives_way_to_the_users_tokenizer_and_batch():
    preset = nas.load_config("modern-125m")
    assert preset.train.accumulation > 2 and preset.data.max_vocabulary
    found = nas.load_config("modern-125m", {"data.tokenizer": "byte", "train.batch_size": 2})
    assert found.train.accumulation == 1
    assert found.data.max_vocabulary is None and found.model.vocabulary is None


def test_show_counts_the_vocabulary_of_the_configs_tokenizer(tmp_path):
    (tmp_path / "a.yaml").write_text("preset: modern-125m\ndata:\n  tokenizer: byte\n")
    assert nas.show("sf", tmp_path / "a.yaml")["vocabulary"] == 256

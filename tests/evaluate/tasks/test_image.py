import gzip
import shutil
import signal
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.cluster import KMeans
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from parsearch import nas
from parsearch.evaluate.data import DataConfig
from parsearch.evaluate.data.files import Input
from parsearch.evaluate.data.notes import Notes
from parsearch.evaluate.data.tokenization.palette import Palette
from parsearch.evaluate.tasks.image.pixels import read_image
from parsearch.evaluate.tasks.image.probe import Labelled, logistic_regression, probe_layers
from parsearch.evaluate.tasks.registry import TASKS, pretraining
from parsearch.search_spaces import InputError
from parsearch.supernet import Model, ModelConfig

SIDE = 4
SMALL = {
    "task": "image",
    "data": {"image_size": SIDE, "valid_fraction": 0.2},
    "model": {"d_model": 16, "n_heads": 2},
    "train": {"steps": 10, "batch_size": 8, "warmup": 3},
    "eval.probe_images": 0,
}
COLOURS = np.array([[0, 0, 0], [255, 255, 255], [200, 30, 30], [20, 40, 220]], np.uint8)


def stripes(random, across):
    """Each stripe's colour is random, so a class shows only in how the pixels relate."""
    pixels = COLOURS[random.permutation(4)][:, None].repeat(SIDE, 1)
    return pixels if across else pixels.transpose(1, 0, 2)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root, random = tmp_path_factory.mktemp("images"), np.random.default_rng(0)
    for name in "across", "down":
        (root / name).mkdir()
        for k in range(100):
            Image.fromarray(stripes(random, name == "across")).save(root / name / f"{k}.png")
    return root


@pytest.fixture(scope="module")
def trained(folder, tmp_path_factory):
    given = SMALL | {"data.source": str(folder), "train.steps": 200, "eval.probe_images": 100}
    return nas.train("sfsf", None, given, out=tmp_path_factory.mktemp("run"))


def corpus_of(source, **given):
    return TASKS["image"].corpus(DataConfig(source=str(source), image_size=SIDE, **given))


def images_of(corpus, split=None):
    """Each image's class and pixels."""
    task = pretraining("image", corpus.tokenizer, corpus.vocabulary)
    rows = task.images(corpus.tokens(split) if split else corpus.whole())
    names = [None, *corpus.form.classes]
    size, pixels = corpus.tokenizer.size, corpus.tokenizer.pixels
    return [(names[row[0] - size], pixels(row[1:]).tolist()) for row in rows]


def test_however_an_image_is_saved_it_gives_the_same_pixels(tmp_path):
    grey = np.array([[0, 255, 90, 90], [30, 255, 0, 0], [0, 0, 0, 160], [255, 7, 0, 0]], np.uint8)
    image = Image.fromarray(grey)
    turned = Image.Exif()
    turned[0x0112] = 6  # It is shown turned clockwise.
    clear = np.dstack([grey * (grey < 255)] * 3 + [255 * (grey < 255)]).astype(np.uint8)
    wide = np.pad(grey, [(0, 0), (3, 3)], constant_values=99)
    saved = {
        "grey.png": (image, {}),
        "rgb.bmp": (image.convert("RGB"), {}),
        "indexed.gif": (image, {}),
        "lossless.webp": (image.convert("RGB"), {"lossless": True}),
        "cmyk.tiff": (image.convert("CMYK"), {}),
        "deep.png": (Image.fromarray(grey.astype(np.uint16) * 257), {}),
        "alpha.png": (Image.fromarray(clear), {}),
        "turned.png": (Image.fromarray(np.rot90(grey)), {"exif": turned}),
        "wide.png": (Image.fromarray(wide), {}),
    }
    for name, (each, options) in saved.items():
        each.save(tmp_path / name, **options)
        found = read_image(Input(name, tmp_path / name), SIDE, lambda: 65535, Notes())
        assert found.tolist() == np.dstack([grey] * 3).tolist(), name


def write_idx(path, array):
    header = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
    content = header + array.astype(np.uint8).tobytes()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)


def test_a_zip_a_folder_and_idx_files_give_the_same_images_and_classes(tmp_path):
    grey, labels = (
        np.random.default_rng(0).integers(3, size=(30, SIDE, SIDE)) * 100,
        np.arange(30) % 3,
    )
    for k, (pixels, label) in enumerate(zip(grey, labels, strict=True)):
        (tmp_path / "tree" / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(
            tmp_path / "tree" / str(label) / f"test {k}.png"
        )
    archive = shutil.make_archive(tmp_path / "packed", "zip", tmp_path, "tree")
    (tmp_path / "idx").mkdir()
    write_idx(named := tmp_path / "idx" / "t10k-images-idx3-ubyte.gz", grey)
    write_idx(tmp_path / "idx" / "t10k-labels-idx1-ubyte", labels)
    expected = sorted(
        (str(k), np.dstack([g] * 3).tolist()) for k, g in zip(labels, grey, strict=True)
    )
    for source in tmp_path / "tree", archive, tmp_path / "idx", named:
        assert sorted(images_of(corpus_of(source))) == expected

    write_idx(tmp_path / "idx" / "t10k-labels-idx1-ubyte", labels[:9])
    with pytest.raises(InputError, match=r"30 images, and .* 9 labels"):
        corpus_of(tmp_path / "idx")
    named.write_bytes(gzip.compress(gzip.decompress(named.read_bytes())[:-1]))
    with pytest.raises(InputError, match="not a whole idx file"):
        corpus_of(tmp_path / "idx")


def test_folders_name_the_splits_and_a_class_may_be_called_train(tmp_path, folder):
    for place in "train/train", "train/car", "val/train":
        (tmp_path / place).mkdir(parents=True)
        shutil.copy(folder / "down" / "0.png", tmp_path / place)
    corpus = corpus_of(tmp_path, test_fraction=0)
    assert [name for name, _ in images_of(corpus, "valid")] == ["train"]
    assert {name for name, _ in images_of(corpus, "train")} == {"car", "train"}
    assert {name for name, _ in images_of(corpus_of(tmp_path / "train"))} == {"car", "train"}


def test_every_unreadable_image_is_named(tmp_path, folder):
    shutil.copytree(folder / "down", tmp_path, dirs_exist_ok=True)
    for k in range(7):
        (tmp_path / f"cut {k}.png").write_bytes((folder / "down" / "0.png").read_bytes()[: 9 * k])
    (tmp_path / "notes.txt").write_text("none")
    corpus = corpus_of(tmp_path)
    assert len(images_of(corpus)) == 100
    told = " ".join(corpus.notes)
    assert "notes.txt" in told and all(f"cut {k}.png is not a readable" in told for k in range(7))
    with pytest.raises(InputError, match=r"cut 3\.png is not a readable image"):
        corpus_of(tmp_path / "cut 3.png")


def test_mnist_has_its_published_counts(reference):
    counts = np.unique(
        [name for name, _ in images_of(corpus_of(reference("data/mnist")))], return_counts=True
    )[1]
    assert counts.tolist() == [980, 1135, 1032, 1010, 982, 892, 958, 1028, 974, 1009]


def test_the_palette_is_as_good_as_scikit_learns_and_takes_the_nearest_colour():
    images = (255 * np.random.default_rng(0).beta(0.5, 2, (40, 8, 8, 3))).astype(np.uint8)
    palette, pixels = Palette.learn(list(images), 16), images.reshape(-1, 3).astype(float)
    distances = ((pixels[:, None] - palette.colours) ** 2).sum(-1)
    assert np.array_equal(palette.quantise(images), distances.argmin(1))
    assert distances.min(1).sum() < 1.1 * KMeans(16, n_init=1, random_state=0).fit(pixels).inertia_


def test_the_probe_is_scikit_learns_logistic_regression():
    random = np.random.default_rng(0)
    features = random.normal(3, [1, 5, 0.5, 2], (400, 4)).astype(np.float32)
    labels = 5 + ((features[:, :3] - 3) / [1, 5, 0.5] + random.normal(size=(400, 3))).argmax(1)
    scaled = StandardScaler().fit(features[:200]).transform(features)
    theirs = LogisticRegression(C=1 / (0.01 * 200)).fit(scaled[:200], labels[:200])
    parts = torch.tensor(features[:200]), torch.tensor(labels[:200])
    found = logistic_regression(*parts, 0.01, torch.tensor(features[200:]))
    assert (found.numpy() == theirs.predict(scaled[200:])).mean() > 0.99


def test_the_scored_labels_do_not_choose_the_layer():
    torch.manual_seed(0)
    model = Model("sf", ModelConfig(d_model=8), 5)
    fitted, scored = (
        Labelled(torch.randint(5, (30, 4)), torch.randn(30, 3), torch.randint(2, (30,)))
        for _ in "ab"
    )
    first, flipped = (
        probe_layers(model, fitted, part, 7)
        for part in (scored, scored._replace(labels=1 - scored.labels))
    )
    assert first["probe"]["layer"] == flipped["probe"]["layer"]
    assert first["probe_accuracy"] + flipped["probe_accuracy"] == pytest.approx(1)


def test_it_learns_the_stripes_and_its_probe_reads_what_raw_pixels_do_not_tell(trained):
    # There are 2 × 4! images of 16 pixels.
    assert np.log(48) / 16 * 0.8 < trained["loss"] < 0.45
    probe = trained["probe"]
    assert trained["probe_accuracy"] > 0.85 and len(probe["by_layer"]) == 5
    assert probe["pixel_accuracy"] < 0.8 and (probe["fitted"], probe["scored"]) == (100, 40)
    assert Path(trained["out"], "probe.png").exists()
    again = nas.evaluate(trained["out"])
    assert (again["loss"], again["probe"]) == (pytest.approx(trained["loss"]), probe)


def test_the_loss_covers_every_pixel_of_every_image(trained, folder):
    model, palette = nas.load_model(trained["out"])
    files = sorted((folder / "down").iterdir())
    ids = torch.tensor(np.array([palette.quantise(np.asarray(Image.open(file))) for file in files]))
    tokens = torch.cat([torch.full((100, 1), palette.size), ids[:, :-1]], 1)
    found = nas.evaluate(trained["out"], {"data.source": str(folder / "down")})
    assert found["loss"] == pytest.approx(model.loss(tokens, ids).mean().item(), rel=1e-5)
    assert found["tokens"] == 1600 and "probe" not in found


def test_the_sheet_has_samples_and_completions_that_keep_their_half(trained, folder, tmp_path):
    given = {"data.source": str(folder / "down" / "0.png")}
    [file] = nas.generate(trained["out"], overrides=given, temperature=0, out=tmp_path / "a.png")[
        "files"
    ]
    sheet = np.asarray(Image.open(file))
    sample, _, half, completed, _, whole = (
        sheet[3 + 67 * row : 67 + 67 * row : 16, 3:67:16] for row in range(6)
    )
    assert np.array_equal(whole, np.asarray(Image.open(folder / "down" / "0.png")))
    assert np.array_equal(half[:2], whole[:2]) and np.array_equal(completed, whole)
    assert (sample == sample[:1]).all() or (sample == sample[:, :1]).all()
    with pytest.raises(InputError, match="is an input"):
        nas.generate(trained["out"], out=folder / "down" / "1.png")
    with pytest.raises(InputError, match="no prompt"):
        nas.generate(trained["out"], "a cat")


def test_fine_tuning_classifies(trained, folder, tmp_path):
    given = {"data.source": str(folder), "data.valid_fraction": 0.2}
    tuned = nas.finetune(trained["out"], None, given, out=tmp_path)
    assert tuned["metrics"]["accuracy"] > 0.95
    assert nas.evaluate(tmp_path)["metrics"] == tuned["metrics"]
    [row] = nas.predict(tmp_path, (), {"data.source": str(folder / "down" / "3.png")})[
        "predictions"
    ]
    assert (row["id"], row["prediction"]) == ("3.png", "down")
    one_class = nas.evaluate(tmp_path, {"data.source": str(folder / "down")})
    assert one_class["examples"] == 100 and one_class["metrics"]["accuracy"] > 0.9
    [timed] = nas.profile([tmp_path], None, {"profile.repeats": 3})["results"]
    assert timed["median_ms"] > 0 and timed["decoding"] is None
    with pytest.raises(InputError, match="only learn to classify"):
        nas.finetune(trained["out"], None, given | {"task": "span"})


def test_a_search_and_its_comparison_take_images(folder, tmp_path, empty_pictures):
    given = SMALL | {"data.source": str(folder), "eval.probe_images": 20}
    given |= {"search": {"blocks": "s w[size=5] t[stride=4] c f i", "slots": 4, "cost": "flops"}}
    given |= {"search.race": {"entrants": 2, "shortlist": 4}, "profile.repeats": 3}
    found = nas.search(None, given | {"search.budget": 0.6}, out=tmp_path / "search")
    assert found["cost"] <= 0.6
    rows = nas.compare(tmp_path / "search", seeds=1, out=tmp_path / "compare")["results"]
    assert rows[0]["tokens"] == 40 * 16 and 0 <= rows[0]["probe_accuracy"] <= 1


def test_a_stopped_training_ends_as_an_unbroken_one(folder, tmp_path, stop_after, outcome):
    given = SMALL | {"data.source": str(folder)}
    nas.train("sf", None, given, out=tmp_path / "whole")
    with stop_after(5, signal.SIGTERM):
        nas.train("sf", None, given, out=tmp_path / "stopped")
    nas.train("sf", None, given, out=tmp_path / "stopped", resume=True)
    assert outcome(tmp_path / "stopped") == outcome(tmp_path / "whole")


def fill(root, *folders):
    """Each folder's images have its number as their shade."""
    for shade, name in enumerate(folders):
        (root / name).mkdir(parents=True)
        for k in range(4):
            Image.new("L", (SIDE, SIDE), shade).save(root / name / f"{k}.png")
    return root


def greys(source):
    palette = Palette([[shade] * 3 for shade in range(8)], SIDE)
    return TASKS["image"].corpus(DataConfig(source=str(source), image_size=SIDE), palette)


def contents(corpus, split):
    return {(name, pixels[0][0][0]) for name, pixels in images_of(corpus, split)}


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("training_set", "test_set"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("Training", "Testing"),
    ],
)
def test_usual_names_of_splits_keep_the_test_images_out_of_training(tmp_path, train, test):
    corpus = greys(fill(tmp_path, f"{train}/a", f"{train}/b", f"{test}/a", f"{test}/b"))
    assert contents(corpus, "train") == {("a", 0), ("b", 1)}
    assert contents(corpus, "test") == {("a", 2), ("b", 3)}


def test_a_split_without_classes_is_no_class(tmp_path):
    corpus = greys(fill(tmp_path / "coco", "train2017", "val2017"))
    assert [contents(corpus, k) for k in ("train", "valid")] == [{(None, 0)}, {(None, 1)}]
    corpus = greys(fill(tmp_path / "pets", "train/a", "train/b", "test1"))
    assert contents(corpus, "test") == {(None, 2)} and list(corpus.form.classes) == ["a", "b"]


def test_folders_that_may_be_splits_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"data\.splits=cut"):
        greys(fill(tmp_path, "fit/a", "fit/b", "check/a", "check/b")).whole()


@pytest.mark.parametrize(
    ("name", "dtype", "white"),
    [
        ("a.tif", np.int32, 255),
        ("a.tif", np.float32, 1),
        ("a.png", np.uint16, 4095),
        ("a.png", np.uint16, 65535),
    ],
)
def test_deep_images_are_scaled_by_their_range(tmp_path, name, dtype, white):
    ramp = np.linspace(0, 1, SIDE * SIDE).reshape(SIDE, SIDE)
    Image.fromarray((ramp * white).astype(dtype)).save(tmp_path / name)
    [(_, pixels)] = images_of(corpus_of(tmp_path))
    np.testing.assert_allclose(np.array(pixels)[..., 0], 255 * ramp, atol=1.5)


def test_an_unknown_range_is_refused_until_white_is_named(tmp_path):
    Image.fromarray(np.full((SIDE, SIDE), 1e5, np.float32)).save(tmp_path / "a.tif")
    with pytest.raises(InputError, match=r"data\.image_white"):
        images_of(corpus_of(tmp_path))
    assert images_of(corpus_of(tmp_path, image_white=2e5))[0][1][0][0][0] in (127, 128)


def test_a_dark_image_is_scaled_as_the_training_images_were(tmp_path):
    for folder, value in {"train/a": 60000, "train/b": 1000, "val/a": 1000, "val/b": 1000}.items():
        (tmp_path / "data" / folder).mkdir(parents=True)
        for k in range(4):
            image = Image.fromarray(np.full((SIDE, SIDE), value, np.uint16))
            image.save(tmp_path / "data" / folder / f"{k}.png")
    assert contents(corpus_of(tmp_path / "data"), "valid") == {("a", 3), ("b", 3)}
    given = {"data.source": str(tmp_path / "data"), "train.steps": 2}
    nas.train("sf", None, SMALL | given, out=tmp_path / "run")
    nas.finetune(tmp_path / "run", None, given, out=tmp_path / "tuned")
    assert [nas.load_config(tmp_path / k).data.image_white for k in ("run", "tuned")] == [65535] * 2
    among_all, alone = (
        nas.predict(tmp_path / "tuned", (), {"data.source": str(tmp_path / "data" / name)})
        for name in ("train", "train/b")
    )
    wanted = next(row for row in among_all["predictions"] if row["id"] == "b/0.png")
    assert alone["predictions"][0]["probability"] == pytest.approx(wanted["probability"], abs=1e-6)

"""Translators and image models in ONNX Runtime, beside `predict` and `eval`."""

import json
import re
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

from parsearch import nas
from parsearch.experiments.toy_data import write_toy_data
from parsearch.search_spaces.blocks.attention import strided

pytestmark = [pytest.mark.usefixtures("empty_pictures"), pytest.mark.slow]

SMALL = {"model.d_model": 32, "train.batch_size": 16, "train.warmup": 5}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_toy_data(tmp_path_factory.mktemp("toys"), 300)


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("sf|sxf", {}),
        ("rrf|rx[residual]cx[residual]f", {"model.kv_heads": 2}),
        ("sf|sxf", {"model.positions": "sinusoidal", "data.tokenizer": "byte"}),
        ("f|xf", {"model.qk_norm": False}),
    ],
)
def test_the_manuals_lines_translate_as_predict_does(
    architecture, settings, data, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    given = SMALL | settings | {"data.source": str(data["translate"]), "train.steps": 60}
    nas.train(architecture, "tiny-translate", given | {"eval.beams": 1}, out="run")
    for _ in range(1 + (not settings)):  # The second replaces the first.
        found = nas.export("run", format="onnx", out="model.onnx")
    assert found["files"] == ["model.onnx", "model.encoder.onnx"]
    manual = (Path(__file__).parents[3] / "docs" / "export.md").read_text("utf-8")
    [lines] = [
        part for part in re.findall(r"```python\n(.*?)```", manual, re.DOTALL) if "zwei" in part
    ]
    exec(lines, {"print": (printed := []).append})
    [wanted] = nas.predict("run", ["zwei drei"])["predictions"]
    assert wanted["prediction"] and printed[0].startswith(wanted["prediction"])


def images_of(data):
    content = np.frombuffer(data["image"].read_bytes(), np.uint8, offset=16)
    return content.reshape(-1, 4, 4, 1).repeat(3, 3)


def open_graph(run):
    strided._strided.cache_clear()  # As in a process that has trained nothing.
    session = onnxruntime.InferenceSession(nas.export(run, format="onnx")["files"][0])
    return session, json.loads(session.get_modelmeta().custom_metadata_map["parsearch"])


@pytest.mark.parametrize("architecture", ["sfw[size=6]c", "t[stride=4]fw[size=6]c"])
def test_an_image_model_and_its_classifier(architecture, data, tmp_path):
    given = SMALL | {"data.source": str(data["image"]), "data.image_size": 4, "train.steps": 5}
    nas.train(architecture, "tiny-image", given, out=tmp_path / "drawing")
    (model, palette), pixels = nas.load_model(tmp_path / "drawing"), images_of(data)
    tokens = np.array([[palette.size, *palette.quantise(image)[:-1]] for image in pixels[:7]])
    session, facts = open_graph(tmp_path / "drawing")
    inputs = {"pixels": pixels[:7]}
    if "t" not in architecture:
        pasts = session.get_inputs()[2:]
        inputs = {p.name: np.zeros((7, p.shape[1], 0, p.shape[3]), np.float32) for p in pasts}
        inputs |= {"tokens": tokens, "position": np.array(0)}
        assert facts["start"] == palette.size
    wanted = model(torch.from_numpy(tokens)).detach()
    np.testing.assert_allclose(session.run(None, inputs)[0], wanted, atol=1e-4)
    assert facts["palette"] == palette.colours.tolist()

    nas.finetune(
        tmp_path / "drawing",
        None,
        {"data.source": str(data["image"]), "train.steps": 20},
        out=tmp_path / "tuned",
    )
    wanted = nas.predict(tmp_path / "tuned", (), {"data.source": str(data["image"])})["predictions"]
    session, facts = open_graph(tmp_path / "tuned")
    found = torch.from_numpy(session.run(["logits"], {"pixels": pixels})[0]).softmax(1).max(1)
    assert [facts["labels"][k] for k in found.indices] == [row["prediction"] for row in wanted]
    np.testing.assert_allclose(found.values, [row["probability"] for row in wanted], atol=1e-4)

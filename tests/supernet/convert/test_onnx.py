import json

import numpy as np
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, save
from onnx.numpy_helper import from_array

from parsearch import nas
from parsearch.search_spaces import Arrangement, Span
from parsearch.supernet import Memory, Model, ModelConfig
from parsearch.supernet.convert import onnx_pretrained
from parsearch.supernet.convert.onnx import write_model, write_onnx


def run_in_segments(path, text, sizes):
    session = onnxruntime.InferenceSession(path)
    names = [given.name for given in session.get_inputs()]
    shapes = [given.shape for given in session.get_inputs()[2:]]
    state = [np.array(0), *(np.zeros((len(text), s[1], 0, s[3]), np.float32) for s in shapes)]
    outputs = []
    for part in text.split(sizes, 1):
        output, *state = session.run(None, dict(zip(names, [part.numpy(), *state], strict=True)))
        outputs.append(output)
    return torch.from_numpy(np.concatenate(outputs, 1)), state, session


@torch.no_grad()
@pytest.mark.slow
def test_onnx_with_its_cache_equals_the_model(trained, tmp_path):
    result = nas.export(trained[0], format="onnx", out=tmp_path / "new" / "model.onnx")
    model, _ = nas.load_model(trained[0])
    text = torch.randint(model.vocabulary, (3, 50), generator=torch.Generator().manual_seed(0))
    found, state, session = run_in_segments(result["files"][0], text, [1, 5, 1, 1, 40, 1, 1])
    expected = model(text, Memory(Span(16, same_length=True)))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(found[:, :16], model(text[:, :16]), atol=1e-4, rtol=0)
    assert (state[0], state[1].shape) == (50, (3, 2, 16, 8))
    assert json.loads(session.get_modelmeta().custom_metadata_map["parsearch"])["window"] == 16
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["model.onnx"]
    assert b"site-packages" not in (tmp_path / "new" / "model.onnx").read_bytes()


@pytest.mark.parametrize("positions", ["rotary", pytest.param("learned", marks=pytest.mark.slow)])
@torch.no_grad()
@pytest.mark.slow
def test_an_encoders_graph_takes_any_length(positions, tmp_path):
    config = ModelConfig(d_model=16, encoder=True, positions=positions, max_length=300)
    model, path = Model("scr", config, 30).eval(), tmp_path / "model.onnx"
    names = write_model(model, Span(), 8, path)["inputs"]
    session = onnxruntime.InferenceSession(path)
    for length in 1, 11, 300:
        tokens, types = torch.randint(30, (2, length)), torch.randint(2, (2, length))
        real = torch.arange(length) < torch.tensor([[length], [length // 2 + 1]])
        inputs = tokens.numpy(), real.long().numpy(), types.numpy()
        [output] = session.run(None, dict(zip(names, inputs, strict=True)))
        expected = model(tokens, arrangement=Arrangement(real, types))
        torch.testing.assert_close(torch.from_numpy(output), expected, atol=1e-4, rtol=0)


@pytest.mark.slow
@torch.no_grad()
def test_onnx_holds_transformer_xl(tmp_path):
    config = ModelConfig(d_model=16, positions="relative", norm="post", cutoffs=[9, 20], div_val=2)
    model, span = Model("sfr", config, 30).eval(), Span(6, 4, same_length=True)
    write_onnx(model, span, 8, tmp_path / "model.onnx")
    text = torch.randint(30, (2, 20), generator=torch.Generator().manual_seed(0))
    found, _, _ = run_in_segments(tmp_path / "model.onnx", text, [1, 8, 1, 2, 8])
    torch.testing.assert_close(found, model(text, Memory(span)), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_onnx_carries_the_states_of_a_current_hybrid(tmp_path):
    given = {"train": {"steps": 20, "segment": 16}, "model.d_model": 16, "eval.max_tokens": 99}
    run = nas.train("cs[kv_heads=1]d[key_heads=1]f", "modern", given, out=tmp_path)["out"]
    [path], (model, _) = nas.export(run, format="onnx")["files"], nas.load_model(run)
    text = torch.randint(model.vocabulary, (3, 99), generator=torch.Generator().manual_seed(0))
    found, state, _ = run_in_segments(path, text, [1, 2, 7, 1, 87, 1])
    expected = model(text, Memory(Span(16, same_length=True)))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    sizes = [(1, 1, 2 * 16), (1, 16, 8), (1, 16, 8), (1, 1, 3 * 32), (1, 1, 2 * 8 * 8)]
    assert [part.shape[1:] for part in state[1:]] == sizes


@pytest.mark.slow
def test_onnx_keeps_only_a_windows_keys(tmp_path):
    blocks = "w[size=1]sw[size=2,dilation=2]w[size=40]"
    run = nas.train(blocks, "smoke", {"train.steps": 2}, out=tmp_path)["out"]
    [path], (model, _) = nas.export(run, format="onnx")["files"], nas.load_model(run)
    text = torch.randint(model.vocabulary, (2, 40), generator=torch.Generator().manual_seed(0))
    found, state, _ = run_in_segments(path, text, [1, 2, 7, 1, 28, 1])
    expected = model(text, Memory(Span(16, same_length=True)))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert [keys.shape[2] for keys in state[1::2]] == [1, 16, 4, 16]


def test_a_large_graph_keeps_its_weights_beside_it_in_int8(tmp_path, monkeypatch):
    """No file of protobuf can exceed 2 GiB. Here the limit is lower."""
    weight = np.random.default_rng(0).standard_normal((256, 256), np.float32)
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 256]) for name in "xy")
    nodes, weights = [helper.make_node("MatMul", ["x", "w"], ["y"])], [from_array(weight, "w")]
    graph = helper.make_graph(nodes, "graph", [x], [y], weights)
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])
    save(model, path := tmp_path / "a.onnx", save_as_external_data=True, location="a.onnx.data")
    monkeypatch.setattr(onnx_pretrained, "_LARGEST_INLINE", 2**16)
    onnx_pretrained.quantize(path)
    assert path.stat().st_size < 2**13 and (tmp_path / "a.onnx.data").stat().st_size < 2**17
    [found] = onnxruntime.InferenceSession(path).run(None, {"x": weight[:1]})
    assert np.corrcoef(found, weight[:1] @ weight)[0, 1] > 0.999

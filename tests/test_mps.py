"""A Mac's path, on a device that computes on the CPU and refuses what MPS refuses.

It shows that no such call is made. It cannot show that Metal's kernels are right.
"""

import math
from itertools import compress

import pytest
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils import clip_grad
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from parsearch import nas
from parsearch.search_spaces import kernels, positions, rope
from parsearch.search_spaces.blocks.attention import lsh, strided, window
from parsearch.supernet.pretrained.least_squares import removal_order

MPS, CPU = torch.device("mps"), torch.device("cpu")
ACROSS_DEVICES = {"to", "copy_", "__getitem__", "__setitem__", "_has_compatible_shallow_copy_type"}
ACROSS_DEVICES |= {"__deepcopy__"}  # Its memo holds other tensors.
DROPOUT = {"model.dropout": 0.1, "model.attention_dropout": 0.1}
MODERN = {"model.norm_type": "rms", "model.activation": "swiglu", "model.qk_norm": True}
SHORT = {"train.steps": 3, "train.warmup": 0, "eval.max_tokens": 200}


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def on_mps(tensor):
    return getattr(tensor.untyped_storage(), "on_mps", False)


def device_in(value):
    named = isinstance(value, torch.device) or (isinstance(value, str) and value in ("mps", "cpu"))
    return torch.device(value) if named and str(value) != "meta" else None


class StrictMPS(TorchFunctionMode):
    """A tensor is on the device if its storage is marked, so views and parameters follow it."""

    calls = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.__name__
        if name == "__get__":
            return self.attribute(function, args[0])
        if name == "__set__" or not (tensors([args, kwargs]) or "device" in kwargs):
            return function(*args, **kwargs)
        given = tensors([args, kwargs])
        here = any(map(on_mps, given))
        if here:
            self.calls += 1
            self.refuse(function, given, args, kwargs)
        target = next(filter(None, map(device_in, tree_leaves([args, kwargs]))), None)
        if name == "cpu":
            target = CPU
        elif name == "to" and len(given) == 2:
            target = MPS if on_mps(given[1]) else CPU
        args, kwargs = tree_map(lambda v: CPU if device_in(v) else v, (args, kwargs))
        result = function(*args, **kwargs)
        if name in ("copy_", "__setitem__"):
            return result
        if name in ("to", "cpu") and target and (target == MPS) != on_mps(result):
            result = result.clone()
        if target == MPS or (here and target is None):
            self.place(result)
        return result

    def attribute(self, getter, tensor):
        name, value = getter.__self__.__name__, getter(tensor)
        if not on_mps(tensor):
            return value
        self.place(value)  # such as a gradient
        return {"device": MPS, "is_mps": True, "is_cpu": False}.get(name, value)

    def place(self, result):
        for tensor in tensors(result):
            if tensor.dtype in (torch.float64, torch.complex128):
                raise TypeError("The MPS framework doesn't support float64.")
            tensor.untyped_storage().on_mps = True

    def refuse(self, function, given, args, kwargs):
        name = function.__name__
        if name in ("numpy", "__array__"):
            raise TypeError("Can't convert an mps tensor to numpy.")
        if name in ("cholesky_solve", "cholesky_inverse"):  # in PyTorch 2.11
            raise NotImplementedError(f"{name} is not implemented for the MPS device.")
        if kwargs.get("generator") is not None:
            raise RuntimeError("Expected an 'mps' generator but found 'cpu'.")
        strangers = [tensor for tensor in given if tensor.ndim and not on_mps(tensor)]
        indexed_from_here = name.endswith("item__") and not on_mps(args[0])
        if indexed_from_here or (strangers and name not in ACROSS_DEVICES):
            raise RuntimeError(f"Expected all tensors of {name} to be on the same device.")
        if function is scaled_dot_product_attention:
            drop = args[4] if len(args) > 4 else kwargs.get("dropout_p")
            if drop and not (torch.is_grad_enabled() and any(t.requires_grad for t in args[:3])):
                raise NotImplementedError("Attention for MPS does not support dropout.")


@pytest.fixture
def mac(monkeypatch):
    def forget_tables():
        caches = rope._table, positions._sinusoids, positions._cached_causal_mask
        for cache in *caches, window.window, strided._strided, lsh._band:
            cache.cache_clear()

    def by_device(lists, **options):
        """This is C++, which sees the CPU. PyTorch's own check of `foreach` reads its keys."""
        found = {}
        for device in {tensor.device for tensor in lists[0]}:
            here = [tensor.device == device for tensor in lists[0]]
            own = [list(compress(each, here)) for each in lists]
            found |= {(device, dtype): part for (_, dtype), part in group(own, **options).items()}
        return found

    group = clip_grad._group_tensors_by_device_and_dtype
    monkeypatch.setattr(clip_grad, "_group_tensors_by_device_and_dtype", by_device)
    monkeypatch.setattr(torch.optim.Optimizer, "_group_tensors_by_device_and_dtype", by_device)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "synchronize", lambda: None)
    with StrictMPS() as device:
        yield device
    forget_tables()


def test_the_device_refuses_what_mps_does(mac):
    weight = torch.nn.Linear(4, 4).to("mps").weight
    weight.sum().backward()
    x = weight.detach()[None, None]
    for refused, cause in [
        (lambda: x.double(), "float64"),
        (lambda: torch.zeros(2, dtype=torch.float64, device="mps"), "float64"),
        (lambda: x + torch.ones(4), "same device"),
        (lambda: x.numpy(), "numpy"),
        (lambda: scaled_dot_product_attention(x, x, x, dropout_p=0.1), "dropout"),
        (lambda: torch.nn.utils.clip_grad_norm_([weight], 1.0, foreach=True), "foreach"),
    ]:
        with pytest.raises((TypeError, RuntimeError), match=cause):
            refused()
    assert x.cpu().double().numpy().shape == (1, 1, 4, 4)


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        pytest.param("srfwtpbhkyam", {"train.memory": 8}, marks=pytest.mark.slow),
        ("swf", {"model.positions": "relative", "model.cutoffs": [20], "train.optimizer": "lamb"}),
        pytest.param("slef", {"task": "mlm", "train.optimizer": "nvlamb"}, marks=pytest.mark.slow),
        ("cs[kv_heads=1]df", MODERN | {"train.memory": 8, "train.optimizer": "muon"}),
        ("sf", {"task": "mpnet", "train.optimizer": "sgd"}),
    ],
)
def test_a_training_and_its_score_are_those_of_the_cpu(mac, tmp_path, architecture, settings):
    found = nas.train(architecture, "smoke", SHORT | settings, out=tmp_path / "mac")
    on_cpu = nas.train(architecture, "smoke", SHORT | settings | {"device": "cpu"}, out=tmp_path)
    assert found["hardware"]["device"] == "mps" and mac.calls > 100
    assert found["loss"] == pytest.approx(on_cpu["loss"], abs=1e-3)


def test_a_run_with_dropout_scores_and_generates(mac, tmp_path):
    settings = SHORT | DROPOUT | {"model.norm": "post", "model.admin": True}
    trained = nas.train("swf", "smoke", settings, out=tmp_path)
    assert nas.evaluate(tmp_path)["loss"] == pytest.approx(trained["loss"], abs=1e-5)
    here, on_cpu = (
        nas.generate(tmp_path, "The", tokens=8, overrides={"device": device})["text"]
        for device in ("mps", "cpu")
    )
    assert here == on_cpu


@pytest.mark.parametrize(
    ("method", "blocks"),
    [("race", "sfi"), ("par", "sfi"), pytest.param("par", "wfi", marks=pytest.mark.slow)],
)
def test_a_search_with_dropout(mac, tmp_path, monkeypatch, method, blocks):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
    search = {"method": method, "blocks": blocks, "slots": 2, "cost": "flops", "judging_batches": 1}
    settings = SHORT | DROPOUT | {"search": search, "train.steps": 6, "profile.repeats": 3}
    found = nas.search("smoke", settings, out=tmp_path)
    assert found["hardware"]["device"] == "mps"
    assert math.isfinite(found["supernet_loss"]["discrete"]) and any(found["logits"][0])


@pytest.mark.parametrize("causal", [False, True])
def test_attention_with_dropout_is_pytorchs(mac, causal):
    *given, mask = torch.randn(4, 2, 3, 5, 5, generator=torch.Generator().manual_seed(0))
    mask = None if causal else mask
    torch.manual_seed(1)
    expected = scaled_dot_product_attention(*given, mask, 0.3, is_causal=causal)
    torch.manual_seed(1)
    moved = [None if tensor is None else tensor.to("mps") for tensor in (*given, mask)]
    torch.testing.assert_close(kernels.fused_attention(*moved, 0.3, causal).cpu(), expected)


def test_a_narrowings_least_squares_are_those_of_the_cpu(mac):
    rows, matrix = torch.randn(2, 12, 12, generator=torch.Generator().manual_seed(0))
    gram = rows.T @ rows + torch.eye(12)
    found = removal_order(gram.to("mps"), matrix.to("mps"), 6)
    assert found.cpu().equal(removal_order(gram, matrix, 6))

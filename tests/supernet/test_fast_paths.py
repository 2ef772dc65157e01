"""Every fast path against the plain one."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy, linear
from torch.utils._python_dispatch import TorchDispatchMode

from parsearch.evaluate.measure.latency import TensorBytes
from parsearch.evaluate.streams import Stream
from parsearch.search_spaces import InputError, Span
from parsearch.search_spaces.windows import Window
from parsearch.supernet import Memory, Model, ModelConfig, for_inference, heads
from parsearch.supernet.inference import weight_bytes

positions = pytest.mark.parametrize("positions", ["rotary", "relative"])
cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
TEXT = torch.randint(50, (2, 60), generator=torch.Generator().manual_seed(0))


def build(architecture="sfsrf", vocabulary=50, **settings):
    torch.manual_seed(0)
    return Model(architecture, ModelConfig(**{"d_model": 16} | settings), vocabulary).eval()


@torch.no_grad()
def outputs(model, span, cached, sizes=10, text=TEXT):
    memory = Memory(span, cached)
    return torch.cat([model(part, memory) for part in text.split(sizes, 1)], 1)


def int8(model):
    try:
        return for_inference(model, "int8")
    except InputError as error:
        pytest.skip(str(error))


@given(st.integers(1, 9), st.lists(st.integers(1, 12), min_size=1, max_size=30))
def test_a_window_holds_the_latest_rows(keep, sizes):
    window, rows, end = Window(keep), torch.arange(float(sum(sizes)))[:, None], 0
    for size in sizes:
        found = window.extend(rows[end : end + size])
        assert torch.equal(found, rows[max(0, end - keep) : end + size])
        end += size


def test_a_cache_is_not_copied_each_step():
    window, moves = Window(64), 0
    home = window.extend(torch.zeros(1, 4)).data_ptr()
    for _ in range(640):
        before = window.end
        window.extend(torch.zeros(1, 4))
        moves += window.end != before + 1
    assert (moves, window.buffer.data_ptr()) == (8, home)


@settings(max_examples=25)
@given(st.integers(1, 30), st.integers(0, 20), st.booleans(), st.integers(1, 12))
def test_cached_relative_attention_equals_the_published_way(memory, clamp, same, segment):
    model, span = build("ss", positions="relative"), Span(memory, clamp, same)
    torch.testing.assert_close(*(outputs(model, span, cached, segment) for cached in (True, False)))


@positions
def test_a_copy_for_inference_gives_the_same_outputs_and_leaves_the_model_alone(positions):
    model = build(positions=positions)
    fast, span = for_inference(model), Span(12, same_length=True)
    expected = outputs(model, span, cached=False)
    for cached in True, False:
        torch.testing.assert_close(outputs(fast, span, cached), expected, atol=1e-4, rtol=1e-4)
    assert weight_bytes(fast) == 4 * sum(p.numel() for p in model.parameters() if p.requires_grad)


@positions
@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_lower_precision_is_close_and_smaller(positions, precision):
    model, span = build(d_model=64, positions=positions, cutoffs=[20]), Span(12)
    fast = int8(model) if precision == "int8" else for_inference(model, precision)
    found, expected = outputs(fast, span, True), outputs(model, span, False)
    assert 1e-4 < (found - expected).abs().mean() < 0.03
    torch.testing.assert_close(found.exp().sum(-1), torch.ones(2, 60))
    assert weight_bytes(fast) <= weight_bytes(model) / 2


def test_int8_lets_no_token_see_later_ones_or_other_rows():
    fast, changed = int8(build()), TEXT.clone()
    changed[0, 30:], changed[1] = 0, 1
    before, after = (outputs(fast, Span(), True, 60, text)[0, :30] for text in (TEXT, changed))
    assert torch.equal(before, after)


@positions
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=cuda)])
@pytest.mark.parametrize("span", [Span(), Span(7), Span(6, 4, same_length=True)])
def test_a_replayed_step_equals_the_eager_one(positions, device, span):
    model = build(positions=positions).to(device)
    replayed, eager = Stream(model, span, replay=True), Stream(model, span, cached=False)
    for part in TEXT.split([*[3] * 10, 8, 1, *[3] * 7], 1):
        torch.testing.assert_close(replayed.hidden(part), eager.hidden(part), atol=1e-4, rtol=1e-4)
    assert replayed.replay.calls >= 13


@pytest.fixture
def small_slabs(monkeypatch):
    monkeypatch.setattr(heads, "MOST_LOGITS", 1)


@pytest.mark.parametrize(("casts", "tolerance"), [(False, 1e-4), (True, 0.1)])
def test_slabs_give_the_same_loss_and_gradients(small_slabs, casts, tolerance):
    torch.manual_seed(0)
    shapes = (9, 5), (700, 5), (700,), (3, 5), (3,)
    x, *tables = given = [torch.randn(shape, requires_grad=True) for shape in shapes]
    targets, upstream = torch.tensor([0, 255, 256, 511, 512, 699, 700, 702, 7]), torch.rand(9)
    with torch.autocast("cpu", torch.bfloat16, casts):
        found = heads.linear_cross_entropy(x, [tables[:2], tables[2:]], targets)
    logits = linear(x, torch.cat(tables[::2]), torch.cat(tables[1::2]))
    expected = cross_entropy(logits, targets, reduction="none")
    pair = [[y, *torch.autograd.grad(y, given, upstream)] for y in (found, expected)]
    torch.testing.assert_close(*pair, atol=tolerance, rtol=tolerance)


def test_a_large_vocabularys_logits_are_never_all_held():
    model, text = build("f", vocabulary=40_000), torch.zeros(16, 64, dtype=torch.long)
    with TensorBytes() as tensors:
        model.loss(text, text).mean().backward()
    assert 4 * heads.MOST_LOGITS < tensors.peak < 4 * text.numel() * 40_000 / 3


class Operations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += not function.is_view
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(("vocabulary", "most"), [(8192, 8), (32768, 80)])
def test_the_loss_is_a_few_kernels_on_a_gpu(vocabulary, most):
    with torch.device("meta"):
        model = Model("f", ModelConfig(d_model=256), vocabulary)
        hidden, targets = torch.empty(16, 1024, 256), torch.zeros(16, 1024, dtype=torch.long)
    with torch.no_grad(), Operations() as operations:
        model.token_loss(hidden, targets)
    assert operations.count <= most

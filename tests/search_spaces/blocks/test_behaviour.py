"""What is particular to single blocks, and how blocks meet the other settings."""

import numpy as np
import pytest
import torch
from entmax import entmax_bisect
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from parsearch.evaluate.config import TrainConfig
from parsearch.evaluate.measure.attention_maps import observe
from parsearch.evaluate.measure.latency import TensorBytes
from parsearch.evaluate.streams import Stream
from parsearch.evaluate.training.dataloader import Batch, TextBatches
from parsearch.evaluate.training.trainer import Trainer
from parsearch.search_spaces import Arrangement, Span, positions
from parsearch.search_spaces.architecture import parse_blocks
from parsearch.search_spaces.blocks.attention import lsh, strided, window
from parsearch.search_spaces.blocks.attention.entmax import entmax
from parsearch.search_spaces.blocks.attention.sparse import band
from parsearch.supernet import Memory, Model, ModelConfig, Supernet, for_inference

TOKENS = torch.randint(9, (2, 96), generator=torch.Generator().manual_seed(0))
CAUSAL = [
    "w[size=5]",
    "t",
    "t[pattern=fixed]",
    "y[mixed]",
    "a[ramp=8]",
    "p",
    "h[chunk=4]",
    "m",
    "k",
]


def model(architecture, **settings):
    torch.manual_seed(0)
    return Model(architecture, ModelConfig(**{"d_model": 8, "max_length": 96} | settings), 9).eval()


def streamed(network, span, size, cached=True):
    memory = Memory(span, cached)
    with torch.no_grad():
        return torch.cat([network(part, memory) for part in TOKENS.split(size, 1)], 1), memory


def trainer(network, **recipe):
    recipe = TrainConfig(**{"batch_size": 2, "segment": 24, "warmup": 0} | recipe)
    return Trainer(network, TextBatches(np.arange(900) % 9, recipe, 0))


@given(
    st.integers(1, 150), st.integers(0, 150), st.integers(0, 70), st.booleans(), st.integers(1, 5)
)
def test_a_band_holds_each_query_and_each_of_its_keys_once(n, memory, back, both, dilation):
    rows, columns = band(n, n + memory, back, back * both, dilation)
    assert sorted(rows[rows < n].tolist()) == list(range(n))
    for queries, keys in zip(rows.tolist(), columns.tolist(), strict=True):
        steps = range(-back, back * both + 1)
        wanted = {memory + q + dilation * t for q in queries if q < n for t in steps}
        assert len(set(keys)) == len(keys) and wanted & set(range(n + memory)) <= set(keys)


@pytest.mark.parametrize("block", CAUSAL)
def test_a_sliding_memory_does_not_depend_on_the_cuts_or_the_cache(block):
    network, span = model(block * 2, norm="post").double(), Span(20, same_length=True)
    whole = streamed(network, span, 96)[0]
    for size, cached in (3, True), (32, False):
        torch.testing.assert_close(
            streamed(network, span, size, cached)[0], whole, atol=1e-5, rtol=0
        )


@pytest.mark.parametrize(
    "block", ["w[size=96]", "t[stride=96]", "t[pattern=fixed,summary=8]", "a[limit=96]"]
)
@pytest.mark.parametrize("cached", [False, True])
def test_a_pattern_that_hides_nothing_is_plain_attention_with_relative_positions(block, cached):
    plain, sparse = (model(each, positions="relative") for each in ("s", block))
    sparse.worst_case().load_state_dict(plain.state_dict(), strict=False)
    found, wanted = (streamed(each, Span(40, 30), 16, cached)[0] for each in (sparse, plain))
    torch.testing.assert_close(found, wanted)


def test_linformer_starts_as_plain_attention_at_full_rank():
    plain, projected = (model(each, encoder=True) for each in ("s", "l[rank=96]"))
    projected.load_state_dict(plain.state_dict(), strict=False)
    torch.testing.assert_close(projected(TOKENS), plain(TOKENS))


def test_linformer_keeps_its_stretches_through_the_first_steps():
    own = trainer(network := model("l[rank=8]", encoder=True), segment=96)
    for _ in range(40):
        own.step()
    squares = network.blocks[0].compress.square().unflatten(-1, (8, 12)).sum(-1)
    assert squares.diagonal(0, 1, 2).sum() > 0.95 * squares.sum()


@pytest.mark.parametrize(
    ("block", "kept"), [("w[size=5,dilation=2]", 10), ("a[ramp=16]", 16), ("t", 96)]
)
def test_the_cache_is_bounded_by_the_window(block, kept):
    cache = streamed(model(block), Span(1000), 8)[1].caches[0]
    assert cache["keys"].rows.shape[2] == cache["values"].rows.shape[2] == kept


@pytest.mark.parametrize(
    "block", ["w", "t[stride={root}]", "t[pattern=fixed,stride={root}]", "e", "l", "h", "a"]
)
def test_no_whole_score_matrix_is_built(block):
    peaks = []
    for root in 16, 32:
        network = model(block.format(root=root), encoder=True, max_length=root**2)
        with torch.no_grad(), TensorBytes() as tensors:
            network.hidden(torch.zeros(1, root**2, dtype=torch.long))
        peaks.append(tensors.peak)
    assert peaks[1] / peaks[0] < (9 if block.startswith("t") else 5)


@pytest.mark.parametrize("block", [*CAUSAL, "b", "c", "d", "e", "l", "w[globals=2]"])
def test_lower_precision_and_recomputing_change_little(block):
    encoder = block in ("e", "l", "w[globals=2]")
    losses = []
    for recipe in {}, {"activation_checkpointing": True}, {"precision": "bfloat16"}:
        own = trainer(network := model(block, encoder=encoder), memory=8 * (not encoder), **recipe)
        losses.append([own.step().item() for _ in range(3)])
    assert losses[0] == losses[1] and losses[2] == pytest.approx(losses[0], abs=0.1)
    with torch.no_grad():
        for precision in "bfloat16", "int8":
            change = for_inference(network, precision)(TOKENS) - network.eval()(TOKENS)
            assert change.abs().mean() < 0.05


@pytest.mark.parametrize("block", [*CAUSAL[:-2], "k", "e", "l", "w[globals=2]"])
def test_watching_attention_finds_distributions_and_changes_nothing(block):
    network, outputs = model(block, encoder=True), []
    network.final_norm.register_forward_hook(lambda _, x, y: outputs.append(y))
    network(TOKENS)
    [entropy] = observe(network, [Batch(TOKENS, TOKENS)], Span(), 1000)[0].values()
    assert entropy.shape == (192, 2) and 0 < entropy.mean() <= np.log2(96) + 1e-5
    torch.testing.assert_close(*outputs)


class Uncapturable(TorchDispatchMode):
    """Notes what a CUDA graph cannot hold: reading from the device, and tensors of the host."""

    def __init__(self, device):
        super().__init__()
        self.device, self.found = device, set()

    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        given = [x for x in tree_leaves([args, kwargs]) if isinstance(x, torch.Tensor) and x.ndim]
        reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*function.tags}
        if function is torch.ops.aten.index.Tensor:  # Only an index of flags has to be read.
            reads = any(x.dtype == torch.bool for x in given[1:])
        if reads or "item" in str(function) or any(x.device.type != self.device for x in given):
            self.found.add(function)
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("device", "settings", "blocks"),
    [
        ("meta", {}, "srwtphbkk[form=shaped]cd"),
        ("meta", {"qk_norm": True, "kv_heads": 1}, "srw"),
        ("meta", {"encoder": True}, "w[globals=1]te[residual]lphbk"),
        ("cpu", {"positions": "relative"}, "srwtpk"),
        ("cpu", {}, "a"),
    ],
)
@pytest.mark.slow
def test_a_cuda_graphs_step_needs_nothing_of_the_host(device, settings, blocks):
    network = model(blocks, **settings).to(device)
    stream = Stream(network, Span(0 if network.config.encoder else 20))
    stream.replays = True
    for part in TOKENS.split(12, 1):
        stream.hidden(part)
    for cache in positions._sinusoids, window.window, strided._strided, lsh._band:
        cache.cache_clear()
    with torch.inference_mode(), Uncapturable(device) as watch:
        stream.replay.step()
    assert (not watch.found) == all(block.replayable for block in network.blocks), watch.found


def test_a_span_is_pushed_down_by_its_penalty_and_stays_in_range():
    own = trainer(network := model("a[penalty=10]").worst_case(), lr=0.3, hold=1)
    losses = [own.step().item() for _ in range(5)]
    assert network.blocks[0].share.tolist() == [0, 0] and max(losses) < 5


def test_experts_compute_their_own_tokens_and_are_balanced():
    network, rows = model("m[experts=8,balance=0.5]").train(), []
    [block] = network.blocks
    for expert in block.experts:
        expert.register_forward_hook(lambda _, x, y: rows.append(len(y)))
    network(TOKENS)
    gates = block.router(block.norm(network.embedding(TOKENS))).softmax(-1).flatten(0, 1)
    firsts = torch.eye(8)[gates.argmax(1)].mean(0)
    assert sum(rows) == 2 * TOKENS.numel()
    torch.testing.assert_close(network.take_penalty(), 0.5 * 8 * firsts @ gates.mean(0))


def test_a_soft_slot_weighs_its_blocks_penalties():
    supernet = Supernet(parse_blocks("a[limit=10,penalty=1]f"), 2, ModelConfig(d_model=8), 9)
    supernet.worst_case()(TOKENS, route=supernet.mixture(torch.tensor([[0.2, 0.8], [0.5, 0.5]])))
    assert supernet.take_penalty().item() == pytest.approx(7)


def test_linformers_three_ways_of_sharing():
    def matrices(sharing):
        network = model(f"(l[rank=1,sharing={sharing}])x3", encoder=True)
        return sum(p.numel() for name, p in network.named_parameters() if "compress" in name) // 96

    assert list(map(matrices, ["headwise", "keyvalue", "layerwise"])) == [6, 3, 1]


def test_fixed_synthesizer_logits_and_hash_rotations_are_never_trained():
    network = model("y[form=fixed]y[form=random]h")
    watched = [network.blocks[0].table, network.blocks[1].table, network.blocks[2].rotations]
    before = [weight.clone() for weight in watched]
    trainer(network).step()
    assert list(map(torch.equal, watched, before)) == [True, False, True]


@pytest.mark.parametrize("form", ["sas", "sasp", "shaped", "skipinit"])
def test_skipless_attention_starts_without_mixing_tokens(form):
    network = model(f"k[form={form}]")
    torch.testing.assert_close(network(TOKENS)[:, -1], network(TOKENS[:, -1:])[:, 0])


@given(st.sampled_from([1, 7, 300, 4096]), st.floats(-3, 1.5), st.floats(1.01, 2))
def test_entmax_and_its_gradients_are_those_of_the_authors_library(keys, spread, alpha):
    random = torch.Generator().manual_seed(keys)
    scores, upstream = torch.randn(2, 3, keys, generator=random, dtype=torch.float64)
    scores[0, 1 + keys // 2 :] = -torch.inf
    given = [each.requires_grad_() for each in (scores * 10**spread, scores.new_tensor([[alpha]]))]
    found, wanted = (
        [y, *torch.autograd.grad(y, given, upstream)]
        for y in (entmax(*given), entmax_bisect(given[0], given[1].expand(3, 1)))
    )
    torch.testing.assert_close(found, wanted, atol=1e-6, rtol=1e-5)
    single = entmax(*(each.float() for each in given))
    torch.testing.assert_close(single.double(), wanted[0], atol=2e-5, rtol=0)


def test_long_padding_gives_the_bistable_cell_no_gradient():
    network, tokens = model("b", encoder=True), TOKENS.repeat(1, 6)
    network.blocks[0].gates.bias.data = torch.tensor([2.0] * 8 + [-2.0] * 8)  # 0 is then unstable.
    gradients = []
    for length in 3, 576:
        real = (torch.arange(length) < 3).expand(2, -1)
        loss = network(tokens[:, :length], arrangement=Arrangement(real))[:, :3, 0].sum()
        gradients.append(torch.autograd.grad(loss, list(network.blocks.parameters())))
    torch.testing.assert_close(*gradients)


def test_a_model_that_holds_a_penalty_can_be_copied():
    network = model("am").train()
    network(TOKENS)
    assert for_inference(network).take_penalty() is None and network.take_penalty() > 0


def test_entmax_gives_exact_zeros():
    network, seen = model("p", init_std=1.0), []
    network.blocks[0]._weigh = lambda weights, value, _: seen.append(weights) or weights @ value
    network(TOKENS)
    assert (seen[0][:, :, -1] == 0).float().mean() > 0.5

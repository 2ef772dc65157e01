"""A GPU against the CPU. Where there is one, the commands' tests run on it too."""

import copy
import signal

import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask

from parsearch import nas
from parsearch.evaluate.config import TrainConfig
from parsearch.evaluate.measure.memory import model_footprint
from parsearch.evaluate.streams import Stream
from parsearch.evaluate.training.dataloader import TextBatches
from parsearch.evaluate.training.trainer import Trainer
from parsearch.search_spaces import Architecture, Arrangement, Span, positions
from parsearch.search_spaces.blocks.attention import lsh, strided, window
from parsearch.supernet import Memory, Model, ModelConfig, for_inference
from parsearch.supernet.pretrained.sliding import sliding_attention

from .tiny_models import WORDS, tiny, tokenizer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

TOKENS = torch.randint(11, (3, 150), generator=torch.Generator().manual_seed(0))
GRAPHED = ["s", "r", "w", "w[size=5,dilation=3]", "t", "p", "b", "k[values]", "k[form=shaped]"]
GRAPHED += ["c", "d", "s[kv_heads=1]"]
EAGER = ["t[pattern=fixed]", "y[mixed]", "y[form=random,factorized]", "a", "m"]
MODELS = {
    "rotary": ({}, ["h"]),
    "relative": ({"positions": "relative"}, []),
    "encoder": ({"encoder": True}, ["h", "w[globals=2]", "e[residual]", "l"]),
    "modern": (nas.load_config("modern").model.model_dump(exclude_defaults=True), []),
}


def cases(blocks):
    pairs = [(kind, block) for kind, (_, own) in MODELS.items() for block in blocks + own]
    fitting = [(kind, block) for kind, block in pairs if kind != "modern" or block[0] not in "ky"]
    return pytest.mark.parametrize(("kind", "block"), fitting)


def build(kind, block):
    torch.manual_seed(0)
    config = ModelConfig(d_model=32, max_length=150, **MODELS[kind][0])
    return Model(f"({block}f)x2", config, 11)


def loss_and_gradient(model):
    if model.config.encoder:
        real = torch.arange(150) < torch.tensor([[150], [41], [3]])
        loss = model(TOKENS, arrangement=Arrangement(real))[..., 0].cpu()[real].mean()
    else:
        memory = Memory(Span(60))
        loss = sum(model.loss(part, part.flip(1), memory).mean() for part in TOKENS.split(75, 1))
    found = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
    return loss.item(), torch.cat([part.flatten() for part in found]).cpu()


@cases(GRAPHED + EAGER)
def test_a_block_learns_as_on_the_cpu(kind, block):
    model = build(kind, block)
    loss, gradient = loss_and_gradient(model)
    model = copy.deepcopy(model).cuda()
    for dtype, tolerance in (None, 1e-3), (torch.float16, 0.15), (torch.bfloat16, 0.3):
        with torch.autocast("cuda", dtype, enabled=dtype is not None):
            found = loss_and_gradient(model)
        assert found[0] == pytest.approx(loss, rel=tolerance / 10)
        assert (found[1] - gradient).norm() < tolerance * gradient.norm()


@cases(GRAPHED)
@pytest.mark.parametrize("length", [1, 9])
def test_a_cuda_graph_gives_what_the_cpu_does_and_outlives_the_tables(kind, block, length):
    model, span = build(kind, block), Span(20 * (kind != "encoder"))
    plain, litter = Stream(model, span), []
    graphed = Stream(copy.deepcopy(model).cuda(), span, replay=True)
    for part in TOKENS[:, : 30 + 6 * length].split(length, 1):
        found = graphed.hidden(part).cpu()
        torch.testing.assert_close(found, plain.hidden(part), atol=1e-3, rtol=1e-3)
        for cache in positions._sinusoids, window.window, strided._strided, lsh._band:
            cache.cache_clear()
        litter += [torch.full([2**k], torch.nan, device="cuda") for k in range(7, 13)]
    assert graphed.replay.calls > 4


@cases(GRAPHED + EAGER)
def test_bfloat16_inference_is_close(kind, block):
    model, span = build(kind, block), Span(20 * (kind != "encoder"))
    plain = Stream(model, span)
    fast = Stream(for_inference(copy.deepcopy(model).cuda(), "bfloat16"), span, replay=True)
    for part in TOKENS.split(25, 1):
        assert (fast.hidden(part).cpu() - plain.hidden(part)).abs().mean() < 0.06


@pytest.mark.parametrize(("first", "second"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_run_moves_between_devices(tmp_path, first, second):
    settings = {"train.memory": 8, "checkpoint.every": 10}
    whole = nas.train("sfwf", "smoke", settings | {"device": first}, out=tmp_path)
    scored = nas.evaluate(tmp_path, {"device": second})
    assert whole["hardware"]["device"] == first
    assert scored["loss"] == pytest.approx(whole["loss"], abs=1e-4)


def test_muon_learns_as_on_the_cpu_and_resumes_there(tmp_path, stop_after):
    settings = {"train.optimizer": "muon", "train.memory": 8, "train.precision": "float32"}
    wanted = nas.train("scdf", "smoke", settings | {"device": "cpu"}, out=tmp_path / "cpu")
    with stop_after(20, signal.SIGTERM):
        nas.train("scdf", "smoke", settings, out=tmp_path / "run")
    found = nas.train("scdf", None, {"device": "cpu"}, out=tmp_path / "run", resume=True)
    assert found["loss"] == pytest.approx(wanted["loss"], abs=0.03)


def short_training(string, memory=0, **recipe):
    """In bfloat16, the default. Rows of 300 span several of FlexAttention's squares."""
    recipe |= {"segment": 300, "memory": memory, "batch_size": 2, "warmup": 2, "steps": 6}
    config = nas.load_config("modern", {"model.kv_heads": 1, "train": recipe})
    torch.manual_seed(0)
    text = TOKENS.flatten().repeat(40).numpy()
    trainer = Trainer(Model(string, config.model, 11).cuda(), TextBatches(text, config.train, 0))
    return trainer, [trainer.step() for _ in range(6)]


@pytest.mark.filterwarnings("error:.*failed")
@pytest.mark.parametrize(("string", "memory"), [("w[size=40]cf", 0), ("s", 300)])
def test_the_default_step_is_compiled_learns_as_an_eager_one_and_never_waits(string, memory):
    trainer, found = short_training(string, memory)
    expected = short_training(string, memory, compile=False)[1]
    torch.testing.assert_close(found, expected, atol=0.03, rtol=0)
    assert trainer.compiled.whole and (memory or trainer.graph.graph)
    assert any(isinstance(mask, BlockMask) for mask in trainer.compiled.constants.values())
    torch.cuda.set_sync_debug_mode("error")
    try:
        trainer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.filterwarnings("error:.*failed")
def test_flex_attention_gives_a_pretrained_window_with_sinks():
    torch.manual_seed(0)
    inputs = [torch.randn(1, count, 2048, 64, requires_grad=True) for count in (4, 2, 2)]
    inputs.append(torch.randn(4, requires_grad=True))
    results = []
    for device in "cuda", "cpu":
        *heads, sinks = (each.to(device) for each in inputs)
        output = sliding_attention(*heads, 0.125, 200, sinks, first_tokens=4).cpu()
        results.append([output, *torch.autograd.grad(output.sin().mean(), inputs)])
    for found, expected in zip(*results, strict=True):
        assert (found - expected).norm() < 0.01 * expected.norm()


def test_int8_is_refused_before_the_training(tmp_path):
    with pytest.raises(ValueError, match="x86 CPU"):
        nas.train("sf", "smoke", {"eval.precision": "int8"}, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_tf32_changes_a_training_a_little_and_is_recorded(tmp_path):
    settings = {"model.d_model": 64, "train.precision": "float32"}
    exact, fast = (
        nas.train("sf", "smoke", settings | {"train.tf32": on}, out=tmp_path / str(on))
        for on in (False, True)
    )
    assert (exact["tf32"], fast["tf32"]) == (False, torch.cuda.get_device_capability() >= (8, 0))
    assert abs(fast["loss"] - exact["loss"]) < 0.02
    assert fast["loss"] != exact["loss"] or not fast["tf32"]


@pytest.mark.parametrize("positions", ["rotary", "relative"])
def test_the_estimate_of_memory_follows_the_allocator(positions):
    config = ModelConfig(d_model=256, n_heads=8, attention_dropout=0.1, positions=positions)
    recipe, text = (
        TrainConfig(segment=512, precision="float32", compile=False),
        TOKENS.flatten().repeat(40).numpy(),
    )
    estimate = model_footprint(Architecture("(sf)x8"), config, 11, recipe, 1)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    trainer = Trainer(Model("(sf)x8", config, 11).cuda(), TextBatches(text, recipe, 0))
    for _ in range(2):
        trainer.step()
    peak = torch.cuda.max_memory_allocated() - before
    assert estimate.on(torch.device("cuda")).total == pytest.approx(peak, rel=0.4)


def test_a_search_for_windows_and_its_healing(tmp_path):
    tiny("llama", max_position_embeddings=600).save_pretrained(tmp_path / "model")
    tokenizer().save_pretrained(tmp_path / "model")
    words = torch.randint(5, len(WORDS), (40_000,), generator=torch.Generator().manual_seed(0))
    (text := tmp_path / "text.txt").write_text(" ".join(WORDS[k] for k in words))
    given = {"data.source": str(text), "search.cache_budget": 0.6, "prune.heal.steps": 3}
    given["prune"] = {"context": 600, "sliding_window": 32, "steps": 4, "repeats": 3}
    ours, expected = (
        nas.prune(tmp_path / "model", None, given | {"device": device}, out=tmp_path / device)
        for device in ("cuda", "cpu")
    )
    assert ours["architecture"] == expected["architecture"]
    assert ours["perplexity_after"] == pytest.approx(expected["perplexity_after"], 0.02)

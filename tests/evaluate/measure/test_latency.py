import time

import torch

from parsearch.evaluate.config import Lengths
from parsearch.evaluate.measure.latency import Segments, TensorBytes, time_in_turn
from parsearch.evaluate.streams import Inference
from parsearch.supernet import Model, ModelConfig

SMALL = ModelConfig(d_model=16)


def model(architecture="sf"):
    torch.manual_seed(0)
    return Model(architecture, SMALL, 9).eval()


def test_the_timer_drops_the_warm_up_and_waits_for_the_device(monkeypatch):
    clock, queued, order = [0.0], [], []

    def launch(name, seconds):
        queued.append(seconds if name in order else 99)
        order.append(name)

    def wait():
        clock[0] += sum(queued)
        queued.clear()

    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(torch.cuda, "synchronize", wait)
    calls = [lambda: launch("a", 2), lambda: launch("b", 1)]
    a, b = time_in_turn(calls, 5, torch.device("cuda"))
    assert (a.median_ms, a.p90_ms, a.spread, b.relative_to(a)) == (2000, 2000, 0, 0.5)
    assert all(set(order[k : k + 2]) == {"a", "b"} for k in range(0, len(order), 2))


def test_timing_starts_with_a_full_memory():
    segments = Segments(
        model(), Lengths(batch_size=2, segment=4, memory=10), Inference(cached=False)
    )
    assert segments.stream.memory.inputs[0].shape == (2, 10, 16)


def test_tensors_are_counted_while_they_live_and_views_not_at_all():
    outside = torch.zeros(1000)
    with TensorBytes() as tensors:
        kept = torch.zeros(10), outside[:500].add_(1)
        for _ in range(3):
            torch.zeros(100).view(10, 10)
    assert (tensors.now, tensors.peak, len(kept)) == (40, 440, 2)

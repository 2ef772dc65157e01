import time
from contextlib import nullcontext

import pytest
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


def test_the_hosts_time_is_no_part_of_a_cuda_graphs(monkeypatch):
    """A GPU runs its queue in order, and a kernel no sooner than it was launched."""
    host, gpu = [0.0], [0.0]  # their clocks, in milliseconds

    def launch(milliseconds):
        host[0] += 0.3
        gpu[0] = max(gpu[0], host[0]) + milliseconds

    class Event:
        def __init__(self, enable_timing):
            pass

        def record(self):
            self.at = max(gpu[0], host[0])

        def synchronize(self):
            host[0] = self.at + 2  # A busy host wakes late.

        def elapsed_time(self, end):
            return end.at - self.at

    def pretend(segments):
        for milliseconds in 0.005, 0.02 * len(segments.stream.route), 0.005:
            launch(milliseconds)

    calls = [Segments(model(a), Lengths(batch_size=1, segment=4), Inference()) for a in ("f", "ff")]
    monkeypatch.setattr(Segments, "__call__", pretend)
    monkeypatch.setattr(Segments, "replays", True)
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "_sleep", lambda cycles: launch(cycles / 2e6))
    found = [timing.median_ms for timing in time_in_turn(calls, 5, torch.device("cuda"))]
    assert found == pytest.approx([0.03, 0.05])

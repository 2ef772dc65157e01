"""Times networks side by side, says if a comparison is too noisy, and profiles a step."""

import math
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ...search_spaces import Context
from ...search_spaces.positions import Arrangement
from ...search_spaces.structure import Structure
from ...supernet import Memory
from ...supernet.beam import BeamSearch
from ...supernet.network import Network
from ...supernet.pretrained.families import cache_argument
from ...supernet.route import Route, Slot, run_route, run_slot
from ..config import MASKED_SHARE, Lengths
from ..runtime.rehearsal import shortened
from ..streams import Inference

Summary = Mapping[str, Any]  # what `Timing.summary` gives

ENDS = "embedding and head"  # what `time_shares` calls the time outside the blocks
NOISY_SPREAD = 0.15
_NOISY = "The machine is noisy"
_DISAGREEMENT = 0.05  # between the ratio of the medians and the median of the ratios
PROMPT_AT_ONCE = 512  # tokens, since a kernel may hold all of their scores
_WARM_UP = 4  # rounds; a CUDA graph is captured in the last
_SHORT_MS, _LONG_MS = 50, 250  # On a CPU, one round of long timings is warm-up enough.
_REHEARSED = 3  # rounds of a dry run
_HEAD_START = 8_000_000  # GPU cycles, some 4 ms, in which the host queues the work to be timed


@dataclass(frozen=True)
class Timing:
    samples_ms: np.ndarray  # one for each round
    paired: bool = True  # whether a round is so short that the machine's speed holds through it

    @property
    def median_ms(self) -> float:
        return float(np.median(self.samples_ms))

    @property
    def p90_ms(self) -> float:
        return float(np.percentile(self.samples_ms, 90))

    @property
    def fastest_ms(self) -> float:
        return float(self.samples_ms.min())

    @property
    def spread(self) -> float:
        """The interquartile range, as a share of the median."""
        low, high = np.percentile(self.samples_ms, [25, 75])
        return float(high - low) / self.median_ms

    def summary(self, reference: "Timing") -> dict[str, float]:
        return {
            "median_ms": self.median_ms,
            "p90_ms": self.p90_ms,
            "fastest_ms": self.fastest_ms,
            "spread": self.spread,
            "relative": self.relative_to(reference),
        }

    def with_baseline(self, baseline: "Timing") -> dict[str, float]:
        """This timing and the baseline's in one record, which `timed_pair` takes apart."""
        return self.summary(baseline) | {
            "baseline_ms": baseline.median_ms,
            "baseline_fastest_ms": baseline.fastest_ms,
            "baseline_spread": baseline.spread,
        }

    def relative_to(self, other: "Timing") -> float:
        """The median of the ratios round by round, in which a drift of the machine cancels.

        Unpaired timings compare their fastest rounds instead, since noise only ever adds time.
        """
        if not self.paired:
            return self.fastest_ms / other.fastest_ms
        return float(np.median(self.samples_ms / other.samples_ms))


class Segments:
    """The workload to time. A call scores one more segment, with the memory already full.

    That covers embedding, blocks, head and loss. An encoder predicts as many tokens as would be
    masked, or its labels or spans. With `decoding`, a call is one decoding step instead: one token
    for each row in, the next one's distribution out.
    """

    def __init__(
        self,
        prepared: Network,
        lengths: Lengths,
        inference: Inference,
        route: Route | None = None,
        decoding: bool = False,
    ) -> None:
        self.decoding = decoding
        self.stream = inference.stream(
            prepared, lengths.window if decoding else lengths.span, route
        )
        # Zipf's law, so that an adaptive softmax meets its clusters as often as in real text.
        ranks = np.random.default_rng(0).random((lengths.batch_size, lengths.segment + 1))
        rows = torch.from_numpy((prepared.vocabulary + 1) ** ranks - 1).long()
        parts = [part.contiguous() for part in (rows[:, :-1], rows[:, 1:], rows[:, :1])]
        if prepared.device.type == "cuda":  # Pinning them during a timing may wait for the GPU.
            parts = [part.pin_memory() for part in parts]
        self.tokens, self.targets, self.one_each = parts
        while self.stream.memory.seen < self.stream.memory.span.memory:
            self.stream.hidden(self.tokens)

    @property
    def replays(self) -> bool:
        """Whether its blocks run as a CUDA graph."""
        return self.stream.replays

    def __call__(self) -> None:
        if self.decoding:
            self.stream.next_token(self.one_each)
            return
        network = self.stream.network
        tokens = self.tokens
        with torch.inference_mode():
            hidden = self.stream.hidden(tokens)
            if network.config.head != "tokens":
                network.head(hidden, network.embedding)
            elif network.config.encoder:
                masked = max(1, round(MASKED_SHARE * tokens.shape[1]))
                network.token_loss(hidden[:, :masked], self.targets[:, :masked])
            else:
                network.token_loss(hidden, self.targets)


class Translating(Segments):
    """A call translates sentences of a segment's length into as many tokens, by beam search."""

    replays = False

    def __init__(self, *arguments: Any, beams: int) -> None:
        super().__init__(*arguments)
        self.search = BeamSearch(0, 1, beams, stops=False)

    def __call__(self) -> None:
        rows, length = self.tokens.shape
        limits = [length - 1] * rows  # The end token is a step too.
        self.search.translate(self.stream.network, self.tokens, None, limits, self.stream.route)


class LinkedRows(Segments):
    """A call reads rows of a segment's length, of which a twelfth are global tokens."""

    replays = False

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        rows, length = self.tokens.shape
        structure = Structure.typical(rows, length // 12, length - length // 12)
        self.memory = Memory(structure=structure.to(self.stream.network.device))
        self.arrangement = Arrangement(places=torch.zeros_like(self.tokens))

    @torch.inference_mode()
    def __call__(self) -> None:
        self.stream.network(self.tokens, self.memory, self.stream.route, self.arrangement)


def pretrained_call(model: Any, lengths: Lengths, decoding: bool) -> Callable[[], object]:
    """A call that runs a transformers model on a batch, or decodes one token after each row."""
    shape = lengths.batch_size, lengths.segment
    tokens = torch.randint(model.config.vocab_size, shape).to(model.device)
    run = torch.inference_mode()(partial(model))
    if not decoding:
        return partial(run, input_ids=tokens)
    name = cache_argument(model)
    past: dict[str, Any] = {}
    for part in tokens[:, :-1].split(PROMPT_AT_ONCE, 1):
        cache = getattr(run(input_ids=part, use_cache=True, logits_to_keep=1, **past), name)
        past[name] = cache
    # `crop` would refuse a sliding window that is full.
    states = [dict(vars(layer)) for layer in cache.layers]

    def decode() -> None:
        run(input_ids=tokens[:, -1:], use_cache=True, **past)
        for layer, state in zip(cache.layers, states, strict=True):
            vars(layer).update(state)

    return decode


def time_in_turn(
    calls: Sequence[Callable[[], object]],
    repeats: int,
    device: torch.device,
    advance: Callable[[int], None] = lambda rounds: None,
    in_a_row: int = 1,
) -> list[Timing]:
    """Run all calls in each round, in a new order each time, so that noise hits them alike."""
    random = np.random.default_rng(0)
    graphed = all(isinstance(call, Segments) and call.replays for call in calls)
    clock = _gpu_milliseconds if graphed else _wall_milliseconds
    latest = np.zeros(len(calls))

    def one_round() -> np.ndarray:
        for index in random.permutation(len(calls)):
            # Short calls in a row find the CPU's caches warm.
            for _ in range(in_a_row // 2 if 0 < latest[index] < _SHORT_MS else 0):
                calls[index]()
            latest[index] = clock(calls[index], in_a_row, device) / in_a_row
        return latest.copy()

    for _ in range(_WARM_UP):
        is_long = np.median(one_round()) * in_a_row > _LONG_MS
        advance(0)
        if is_long and device.type == "cpu":
            break
    with shortened(repeats, _REHEARSED) as rounds:
        samples = np.empty((rounds, len(calls)))
        for row in samples:
            row[:] = one_round()
            advance(1)
    return [Timing(column) for column in samples.T]


def _wall_milliseconds(call: Callable[[], object], times: int, device: torch.device) -> float:
    synchronize(device)
    start = time.perf_counter()
    for _ in range(times):
        call()
    synchronize(device)
    return (time.perf_counter() - start) * 1000


def _gpu_milliseconds(call: Callable[[], object], times: int, device: torch.device) -> float:
    """The GPU's own time, by CUDA events. It spins first, until the host has queued all the work.

    A CUDA graph of small blocks takes less time than the launches around it and the wait for its
    end. Those vary with the machine's other work, and would drown the blocks' prices.
    """
    with torch.cuda.device(device):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(_HEAD_START)
        start.record()
        for _ in range(times):
            call()
        end.record()
        end.synchronize()
    return start.elapsed_time(end)


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        getattr(torch, device.type).synchronize()


def time_shares(call: Segments, repeats: int) -> dict[str, float]:
    """Each block letter's share of the time of `call`. The rest is the embedding and the head."""
    network = call.stream.network
    spent = defaultdict[str, float](float)

    def timed(work: Callable[[], Any], name: str) -> Any:
        synchronize(network.device)
        start = time.perf_counter()
        result = work()
        synchronize(network.device)
        spent[name] += time.perf_counter() - start
        return result

    def run(slot: Slot, x: Tensor, context: Context) -> Any:
        suffix = "|" if network.config.encoder_decoder and slot.encodes else ""
        return timed(lambda: run_slot(slot, x, context), slot.blocks[0].letter + suffix)

    call.stream.replays = False  # A CUDA graph cannot be timed in parts.
    call.stream.replay = None
    rounds = []
    with network.routed_by(partial(run_route, run=run)):
        for _ in range(repeats):
            spent.clear()
            timed(call, "all")
            rounds.append({name: seconds / spent["all"] for name, seconds in spent.items()})
    shares = {name: float(np.median([r[name] for r in rounds])) for name in spent if name != "all"}
    return shares | {ENDS: max(0.0, 1 - sum(shares.values()))}


class TensorBytes(TorchDispatchMode):
    """Tracks the bytes of the tensors made inside it, on any device, but no kernel's workspace."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[int, int] = {}
        self.now = self.peak = 0

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        inputs = {id(storage) for storage in _storages([args, kwargs])}
        for storage in _storages(result):
            if id(storage) not in inputs and id(storage) not in self.sizes:
                self.sizes[id(storage)] = storage.nbytes()
                self.now += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage))
        self.peak = max(self.peak, self.now)
        return result

    def _free(self, key: int) -> None:
        self.now -= self.sizes.pop(key)


def _storages(tree: Any) -> list[torch.UntypedStorage]:
    tensors = (leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor))
    return [tensor.untyped_storage() for tensor in tensors]


def _timing_noise(timing: Summary, baseline: Summary) -> str | None:
    """Why two timings from the same rounds are too noisy to compare. None if they are not."""
    if (spread := max(timing["spread"], baseline["spread"])) > NOISY_SPREAD:
        return _describe_spread(spread)
    ratio = timing["median_ms"] / baseline["median_ms"]
    if (gap := _gap(ratio, timing["relative"] / baseline["relative"])) > _DISAGREEMENT:
        return f"the medians' ratio and the ratio round by round differ by {gap:.0%}"
    # On a busy core, the scheduler may hold up one model in most rounds and the other in few.
    if "fastest_ms" in timing and "fastest_ms" in baseline:
        gap = _gap(ratio, timing["fastest_ms"] / baseline["fastest_ms"])
        if gap > NOISY_SPREAD:
            return f"the medians' ratio and that of the fastest rounds differ by {gap:.0%}"
    return None


def describe_speed(timing: Summary, baseline: Summary) -> str | None:
    """Such as "0.79 of the time (819 ms against 1043 ms)". None if the timings are noisy."""
    if _timing_noise(timing, baseline):
        return None
    ours, theirs = (milliseconds(each["median_ms"]) for each in (timing, baseline))
    # From the figures as they are printed, so that a reader's own division agrees.
    return f"{float(ours) / float(theirs):.2f} of the time ({ours} ms against {theirs} ms)"


def speed_warnings(timing: Summary, baseline: Summary, setting: str) -> list[str]:
    """A warning if the timings are noisy. `setting` names the key that adds rounds."""
    cause = _timing_noise(timing, baseline)
    return [_describe_noise(cause, setting)] if cause else []


def noise_warnings(spread: float, setting: str = "profile.repeats") -> list[str]:
    return [_describe_noise(_describe_spread(spread), setting)] if spread > NOISY_SPREAD else []


def timed_pair(record: Summary) -> tuple[Summary, Summary]:
    """The two timings in what `Timing.with_baseline` gives."""
    baseline = {
        "median_ms": record["baseline_ms"],
        "spread": record["baseline_spread"],
        "fastest_ms": record["baseline_fastest_ms"],
        "relative": 1.0,
    }
    return record, baseline


def _describe_spread(spread: float) -> str:
    return f"the middle half of the timings spans {spread:.0%} of the median"


def _describe_noise(cause: str, setting: str) -> str:
    return f"{_NOISY}: {cause}. Close other programs, or raise {setting}."


def noise_once(warnings: list[str]) -> list[str]:
    """`warnings` without duplicates. All about a noisy machine count as the same warning."""
    kinds: dict[str, str] = {}
    for text in warnings:
        kinds.setdefault(_NOISY if text.startswith(_NOISY) else text, text)
    return list(kinds.values())


def _gap(first: float, second: float) -> float:
    return max(first, second) / min(first, second) - 1


def milliseconds(value: float) -> str:
    """To three significant digits at least."""
    return f"{value:.{max(0, 2 - math.floor(math.log10(value)))}f}"

"""Runs calibration text through a model a sublayer at a time, to measure it or to narrow it.

Only the residual stream of that text is kept, and one sublayer's statistics.

Shapes: B windows, n tokens, d model width, T tokens of a batch.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .least_squares import Moments, Nested, lines, nest, ridge
from .modeling_pruned import Sublayer, matrix_of, set_matrix
from .network import PretrainedNetwork
from .sensitivity import Sensitivity

_HELD_OUT = 4  # One token in so many chooses the refit's damping.


class Trace(NamedTuple):
    """One sublayer's work on a batch."""

    after: Tensor  # (B, n, d): the residual stream
    inputs: Tensor  # (T, width): of the output projection
    outputs: Tensor  # (T, d)

    @property
    def weights(self) -> Tensor:
        """(T,). Later norms see an error relative to the stream, which is huge at some tokens."""
        return 1 / self.after.flatten(0, 1).float().square().mean(1).clamp(min=1e-12)


def trace(network: PretrainedNetwork, slot: int, x: Tensor) -> Trace:
    recorded: list[Tensor] = []

    def record(_: Any, args: tuple[Tensor], output: Tensor) -> None:
        recorded.extend(t.flatten(0, 1).to(x.device, torch.float32) for t in (args[0], output))

    with network.sublayers[slot].matrices[-1].register_forward_hook(record), network.autocast():
        return Trace(network.blocks[slot](x), *recorded)


@torch.no_grad()
def nest_each(
    network: PretrainedNetwork, batches: Sequence[Tensor], sensitivities: Sequence[Sensitivity] = ()
) -> Iterator[Nested]:
    """Each slot's terms, for these batches of tokens. By default all errors count alike."""
    stream = list(map(network.embedding, batches))
    for slot, sublayer in enumerate(network.sublayers):
        moments, projection = Moments(), sublayer.matrices[-1]
        sensitivity = sensitivities[slot] if sensitivities else None
        for k, x in enumerate(stream):
            traced = trace(network, slot, x)
            weights = sensitivity.tokens[k].to(traced.inputs) if sensitivity else traced.weights
            moments.add(traced.inputs, weights)
            stream[k] = traced.after
        matrix = matrix_of(projection).T.to(moments.gram)
        directions = sensitivity.directions if sensitivity else None
        yield nest(moments, matrix, sublayer.units, projection.bias is not None, directions)


@torch.no_grad()
def narrowed(
    original: PretrainedNetwork,
    units: Sequence[Tensor],
    batches: Sequence[Tensor],
    advance: Callable[[], None],
    first_token_weights: Sequence[float] = (),
) -> PretrainedNetwork:
    """A copy whose slots have only their `units`. A slot with none is passed over, but stays.

    Behind the first cut, each output projection is refitted: to do the work of the units that it
    lost, and to bring the residual stream back to the original's.
    """
    student = original.copy()
    original_stream = list(map(original.embedding, batches))
    stream = list(original_stream)
    behind_a_cut, last_norm = False, None
    for slot, kept in enumerate(units):
        behind_a_cut |= len(kept) < original.sublayers[slot].units
        first_weight = first_token_weights[slot] if first_token_weights else 1
        if behind_a_cut and len(kept):
            kept = kept.sort().values
            _refit(original, student, slot, kept, original_stream, stream, first_weight)
            _run_slot(student, slot, stream)
        elif behind_a_cut:
            _run_slot(original, slot, original_stream)
        else:
            _run_slot(original, slot, original_stream)
            stream = list(original_stream)
        if len(kept):
            last_norm = _closing_norm(student, slot, stream[0])
        elif last_norm:
            _refit_norm(last_norm, original_stream, stream, first_weight)
        advance()
    return student


def _run_slot(network: PretrainedNetwork, slot: int, stream: list[Tensor]) -> None:
    """In place, so that only one copy of the stream is held."""
    with network.autocast():
        for k, x in enumerate(stream):
            stream[k] = network.blocks[slot](x)


def _closing_norm(network: PretrainedNetwork, slot: int, x: Tensor) -> nn.LayerNorm | None:
    """The norm whose output is the slot's, as in a post-norm model."""
    outputs: dict[Any, Tensor] = {}
    with ExitStack() as hooks, network.autocast():
        for norm in network.blocks[slot].modules():
            if isinstance(norm, nn.LayerNorm) and norm.bias is not None:
                hook = norm.register_forward_hook(lambda module, _, y: outputs.update({module: y}))
                hooks.enter_context(hook)
        after = network.blocks[slot](x[:1])
    return next((norm for norm, y in outputs.items() if y is after), None)


def _refit_norm(
    norm: nn.LayerNorm, original_stream: list[Tensor], stream: list[Tensor], first_weight: float
) -> None:
    """An empty slot takes its norm with it, so the one before must give the stream that scale."""

    def batch(x: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        weights = torch.ones(x.shape[:2], device=x.device)
        weights[:, 0] = first_weight
        return x.flatten(0, 1).float(), weights.flatten(), wanted.flatten(0, 1).to(weights)

    slope, shift = lines(map(batch, stream, original_stream))
    norm.weight.mul_(slope)
    norm.bias.mul_(slope).add_(shift)
    for k, x in enumerate(stream):
        stream[k] = torch.addcmul(shift, slope, x).to(x)


def _refit(
    original: PretrainedNetwork,
    student: PretrainedNetwork,
    slot: int,
    units: Tensor,
    original_stream: list[Tensor],
    stream: list[Tensor],
    first_weight: float,
) -> None:
    """Narrow the student's slot, and fit it. `original_stream` moves on behind the slot."""
    sublayer = student.sublayers[slot]
    if len(units) < sublayer.units:
        sublayer.narrow(units)
        _share_rows(sublayer, original.sublayers[slot])
    projection, fitted, held_out = sublayer.matrices[-1], Moments(), Moments()
    for k, x in enumerate(stream):
        wanted, actual = trace(original, slot, original_stream[k]), trace(student, slot, x)
        targets = wanted.outputs - actual.outputs
        if len(sublayer.parts) < 3:  # A norm behind the projection would rescale this.
            targets += (original_stream[k] - x).flatten(0, 1).to(targets)
        weights = wanted.weights
        weights[:: x.shape[1]] *= first_weight
        # A run of tokens, since neighbours are too much alike to check each other.
        is_held = torch.arange(len(targets)) * _HELD_OUT // len(targets) == k % _HELD_OUT
        for moments, rows in (fitted, ~is_held), (held_out, is_held):
            moments.add(actual.inputs[rows], weights[rows], targets[rows])
        original_stream[k] = wanted.after
    weight, bias = projection.weight, projection.bias
    change, shift = (t.to(weight.device) for t in ridge(fitted, held_out, bias is not None))
    new_bias = None if bias is None else (bias + shift).to(bias)
    set_matrix(projection, (matrix_of(projection) + change.T).to(weight), new_bias)


def _share_rows(narrow: Sublayer, whole: Sublayer) -> None:
    """If the units that stay are the first, a matrix that computes them needs no memory of its own.

    That fails for one that is fused or stored transposed.
    """
    for layer, source in zip(narrow.matrices[:-1], whole.matrices, strict=False):
        if torch.equal(layer.weight, rows := source.weight[: len(layer.weight)]):
            layer.weight.data = rows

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
from .sensitivity import Sensitivity
from .supernet import PretrainedSupernet

_HELD_OUT = 4  # One token in so many chooses the refit's damping.


class Trace(NamedTuple):
    """One sublayer's work on a batch."""

    after: Tensor  # (B, n, d): the residual stream
    inputs: Tensor  # (T, width): of the last matrix
    outputs: Tensor  # (T, d)

    @property
    def weights(self) -> Tensor:
        """(T,). Later norms see an error relative to the stream, which is huge at some tokens."""
        return 1 / self.after.flatten(0, 1).float().square().mean(1).clamp(min=1e-12)


def trace(supernet: PretrainedSupernet, slot: int, x: Tensor) -> Trace:
    found: list[Tensor] = []

    def note(_: Any, given: tuple[Tensor], output: Tensor) -> None:
        found.extend(each.flatten(0, 1).to(x.device, torch.float32) for each in (given[0], output))

    with supernet.sublayers[slot].matrices[-1].register_forward_hook(note), supernet.autocast():
        return Trace(supernet.step(slot, x), *found)


@torch.no_grad()
def nest_each(
    supernet: PretrainedSupernet, batches: Sequence[Tensor], felt: Sequence[Sensitivity] = ()
) -> Iterator[Nested]:
    """Each slot's terms, for these batches of tokens. Without `felt`, all errors count alike."""
    stream = [supernet.embed(tokens) for tokens in batches]
    for slot, own in enumerate(supernet.sublayers):
        moments, last = Moments(), own.matrices[-1]
        for k, x in enumerate(stream):
            found = trace(supernet, slot, x)
            weights = felt[slot].tokens[k].to(found.inputs) if felt else found.weights
            moments.add(found.inputs, weights)
            stream[k] = found.after
        matrix, directions = matrix_of(last).T, felt[slot].directions if felt else None
        yield nest(moments, matrix.to(moments.gram), own.units, last.bias is not None, directions)


@torch.no_grad()
def narrowed(
    original: PretrainedSupernet,
    units: Sequence[Tensor],
    batches: Sequence[Tensor],
    advance: Callable[[], None],
    firsts: Sequence[float] = (),
) -> PretrainedSupernet:
    """A copy whose slots have only their `units`. One with none stays as it is, and is passed over.

    Behind the first cut, each last matrix is refitted: to do the work of the units that it lost,
    and to bring the stream back to the original's. `firsts` has each slot's `Sensitivity.first`.
    """
    student = original.copy()
    whole = [original.embed(tokens) for tokens in batches]
    stream = list(whole)
    is_cut, norm = False, None
    for slot, kept in enumerate(units):
        is_cut |= len(kept) < original.sublayers[slot].units
        first = firsts[slot] if firsts else 1
        if is_cut and len(kept):
            _refit(original, student, slot, kept.sort().values, whole, stream, first)
        with original.autocast():
            for k, x in enumerate(stream):
                if not (is_cut and len(kept)):
                    whole[k] = original.step(slot, whole[k])
                stream[k] = student.apply(slot, x, len(kept)) if is_cut else whole[k]
        if len(kept):
            norm = _closing_norm(student, slot, stream[0])
        elif norm:
            _refit_norm(norm, whole, stream, first)
        advance()
    return student


def _closing_norm(supernet: PretrainedSupernet, slot: int, x: Tensor) -> nn.LayerNorm | None:
    """The norm whose output is the slot's, as in a post-norm model."""
    outputs: dict[Any, Tensor] = {}
    with ExitStack() as hooks, supernet.autocast():
        for own in nn.ModuleList(supernet.modules(slot)).modules():
            if isinstance(own, nn.LayerNorm) and own.bias is not None:
                hooks.enter_context(
                    own.register_forward_hook(lambda m, _, y: outputs.update({m: y}))
                )
        after = supernet.step(slot, x[:1])
    return next((own for own, y in outputs.items() if y is after), None)


def _refit_norm(
    norm: nn.LayerNorm, whole: list[Tensor], stream: list[Tensor], first: float
) -> None:
    """An empty slot takes its norm with it, so the one before must give the stream that scale."""

    def batch(x: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        weights = torch.ones(x.shape[:2], device=x.device)
        weights[:, 0] = first
        return x.flatten(0, 1).float(), weights.flatten(), wanted.flatten(0, 1).to(weights)

    slope, shift = lines(map(batch, stream, whole))
    norm.weight.mul_(slope)
    norm.bias.mul_(slope).add_(shift)
    for k, x in enumerate(stream):
        stream[k] = torch.addcmul(shift, slope, x).to(x)


def _refit(
    original: PretrainedSupernet,
    student: PretrainedSupernet,
    slot: int,
    units: Tensor,
    whole: list[Tensor],
    stream: list[Tensor],
    first: float,
) -> None:
    """Narrow the student's slot. `whole`, the original's stream, moves on behind it."""
    own = student.sublayers[slot]
    if len(units) < own.units:
        own.narrow(units)
        _share_rows(own, original.sublayers[slot])
    last, fitted, held_out = own.matrices[-1], Moments(), Moments()
    for k, x in enumerate(stream):
        theirs, ours = trace(original, slot, whole[k]), trace(student, slot, x)
        targets = theirs.outputs - ours.outputs
        if len(own.parts) < 3:  # A norm behind the matrix would rescale this.
            targets += (whole[k] - x).flatten(0, 1).to(targets)
        weights = theirs.weights
        weights[:: x.shape[1]] *= first
        given = ours.inputs, weights, targets
        # A run of tokens, since neighbours are too much alike to check each other.
        held = torch.arange(len(targets)) * _HELD_OUT // len(targets) == k % _HELD_OUT
        fitted.add(*(each[~held] for each in given))
        held_out.add(*(each[held] for each in given))
        whole[k] = theirs.after
    change, shift = ridge(fitted, held_out, last.bias is not None)
    change, shift = change.to(last.weight.device), shift.to(last.weight.device)
    bias = None if last.bias is None else (last.bias + shift).to(last.bias)
    set_matrix(last, (matrix_of(last) + change.T).to(last.weight), bias)


def _share_rows(own: Sublayer, whole: Sublayer) -> None:
    """If the units that stay are the first, a matrix that computes them needs no memory of its own.

    That fails for one that is fused or stored transposed.
    """
    for layer, source in zip(own.matrices[:-1], whole.matrices, strict=False):
        if torch.equal(layer.weight, rows := source.weight[: len(layer.weight)]):
            layer.weight.data = rows

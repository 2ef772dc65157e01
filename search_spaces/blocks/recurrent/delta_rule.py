"""The gated delta rule: token by token for decoding, and in chunks for training.

For each token, a head's state S (w, w) decays, is corrected towards the value, and is read:

    S ← exp(g) · S;    S ← S + β · k (v − Sᵀk)ᵀ;    o = Sᵀq

Shapes: B batch, H heads, n tokens, w head width, N chunks of C tokens.

The chunked form: Yang et al., "Parallelizing Linear Transformers with the Delta Rule over Sequence
Length", 2024, arXiv:2406.06484.
"""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...kernels import delta_rule_kernel

CHUNK = 32
_LEAST_LOG_DECAY = -30.0  # Less is 0 to any precision, and would make slow, subnormal numbers.


def gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    beta: Tensor,
    log_decay: Tensor,
    state: Tensor | None,
    precision: torch.dtype = torch.float32,
) -> tuple[Tensor, Tensor]:
    """Q, K and V are (B, H, n, w), and β and g (B, H, n). Returns outputs and last state.

    A library's kernel may multiply in the model's `precision`. The state keeps its own.
    """
    if state is None:
        state = key.new_zeros(*key.shape[:2], key.shape[3], value.shape[3])
    given = query, key, value, beta, log_decay
    if torch.compiler.is_exporting():
        return _scanned(given, state)
    with _without_autocast(key.device.type):
        if key.shape[2] > 1:
            return delta_rule_kernel(_chunked, key.device, precision, key.shape[3])(*given, state)
        state, output = _step(state, tuple(part[:, :, 0] for part in given))
        return output[:, :, None], state


def _step(state: Tensor, token: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
    """One token, whose tensors lack the axis n. Returns the next state and the output."""
    query, key, value, beta, log_decay = token
    state = state * log_decay.exp()[..., None, None]
    correction = beta[..., None, None] * (value[..., None, :] - key[..., None, :] @ state)
    state = state + key[..., None] * correction
    return state, (query[..., None, :] @ state)[..., 0, :]


def _scanned(given: tuple[Tensor, ...], state: Tensor) -> tuple[Tensor, Tensor]:
    """For ONNX, which has no triangular solver, but a loop of any length: its operator Scan."""
    from torch._higher_order_ops import scan

    state, outputs = scan(_step, state.contiguous(), tuple(part.movedim(2, 0) for part in given))
    return outputs.movedim(0, 2), state


def _chunked(
    query: Tensor, key: Tensor, value: Tensor, beta: Tensor, log_decay: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Within a chunk the corrections solve a triangular system. Only the state takes a loop."""
    batch, heads, length, _ = key.shape
    size = min(CHUNK, length)

    def in_chunks(x: Tensor) -> Tensor:
        """(B, H, n, ·) to (N, B · H, C, ·). Padding has β = g = 0, and so leaves the state."""
        if length % size:
            x = pad(x, (0, 0, 0, -length % size))
        return x.unflatten(2, (-1, size)).movedim(2, 0).contiguous().flatten(1, 2)

    query, key, value = map(in_chunks, (query, key, value))
    beta, summed = in_chunks(beta[..., None]), in_chunks(log_decay[..., None]).cumsum(2)
    since_start, until_end = _decay(summed), _decay(summed[:, :, -1:] - summed)
    between = _decay((summed - summed.mT).tril()).tril()  # (N, B · H, C, C): from j to i

    # The decay is a similarity transform of the system, so it can be applied to the inverse.
    # The solver reads only what lies below the diagonal.
    identity = torch.eye(size, dtype=key.dtype, device=key.device)
    inverse = torch.linalg.solve_triangular(
        beta * (key @ key.mT), identity, upper=False, unitriangular=True
    )
    weights = inverse * between * beta.mT
    # A chunk's corrections are `fresh - read @ state`, with the state at its start.
    fresh, read = weights @ value, weights @ (key * since_start)

    state = state.flatten(0, 1)
    states, corrections = [], []
    chunks = fresh, read, (key * until_end).mT, since_start[:, :, -1:]
    for chunk_fresh, chunk_read, written, kept in zip(*(x.unbind() for x in chunks), strict=True):
        states.append(state)
        corrections.append(torch.baddbmm(chunk_fresh, chunk_read, state, alpha=-1))
        state = torch.baddbmm(state * kept, written, corrections[-1])

    within = ((query @ key.mT) * between) @ torch.stack(corrections)
    outputs = torch.addcmul(within, since_start, query @ torch.stack(states))
    outputs = outputs.unflatten(1, (batch, heads)).movedim(0, 2).flatten(2, 3)
    return outputs[:, :, :length], state.unflatten(0, (batch, heads))


def _decay(log_decay: Tensor) -> Tensor:
    return log_decay.clamp(min=_LEAST_LOG_DECAY).exp()


def _without_autocast(device_type: str) -> AbstractContextManager:
    if torch.amp.is_autocast_available(device_type):
        return torch.autocast(device_type, enabled=False)
    return nullcontext()

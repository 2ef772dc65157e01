"""The one choice among the libraries' kernels. parsearch has none of its own.

    Work                              On CUDA                  Elsewhere, and as the reference
    attention                         SDPA                     SDPA
    a window, a memory or a sink      FlexAttention            SDPA with a mask, in tiles
    the gated delta rule              flash-linear-attention   delta_rule.py

A CUDA kernel that fails gives way to the reference, with one warning.

Shapes: B batch, H heads, G key-value heads, n queries, k keys, w head width.
"""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import cache, lru_cache
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from torch.nn.functional import dropout, scaled_dot_product_attention

_FLEX_WIDTHS = range(16, 257)  # of a head
_FLEX_BLOCK = 128  # tokens on each side of a square that FlexAttention computes or skips
# Dynamo counts all graphs of a function, and one function runs every block. A plug-in that needs a
# new graph in every step must still come to an end.
_RECOMPILE_LIMIT = 256

DeltaRule = Callable[..., tuple[Tensor, Tensor]]

_failed: set[str] = set()  # the kernels that are not tried again


def has_triton(device: torch.device) -> bool:
    """Whether torch.compile can make kernels for this GPU."""
    return _capability(device) >= (7, 0) and find_spec("triton") is not None


def has_bfloat16(device: torch.device) -> bool:
    """Whether this is a GPU with instructions for it: Ampere or later."""
    return _capability(device) >= (8, 0)


def _capability(device: torch.device) -> tuple[int, int]:
    is_there = device.type == "cuda" and torch.cuda.is_available()
    return torch.cuda.get_device_capability(device) if is_there else (0, 0)


def compiler_settings() -> AbstractContextManager:
    """For calls that may compile. The backward pass is compiled at once, so it cannot fail late."""
    from torch._dynamo import config as dynamo  # It takes seconds to import.
    from torch._functorch import config as aot

    limits = dict.fromkeys(["recompile_limit", "accumulated_recompile_limit"], _RECOMPILE_LIMIT)
    with ExitStack() as stack:
        # Under DDP, Dynamo would cut graphs where gradients are reduced. A block is small enough.
        switches = {"optimize_ddp": False, "fail_on_recompile_limit_hit": True}
        stack.enter_context(dynamo.patch(limits | switches))
        stack.enter_context(aot.patch(force_non_lazy_backward_lowering=True))
        return stack.pop_all()


def first_error(error: Exception) -> str:
    """The C++ compiler's own line, such as that Python.h is missing, or else the first line."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    from_compiler = [line.partition(" error: ")[2] for line in lines if " error: " in line]
    return [*from_compiler, *lines, type(error).__name__][0].rstrip(".")


def for_each_head(grouped: Tensor, query: Tensor) -> Tensor:
    """Keys or values (B, G, k, w) to (B, H, k, w). Neighbouring query heads share one."""
    repeats = query.shape[1] // grouped.shape[1]
    if repeats == 1:
        return grouped
    return grouped[:, :, None].expand(-1, -1, repeats, -1, -1).flatten(1, 2)


def fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    drop: float,
    causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """`scaled_dot_product_attention`, on every device. `mask` is added to the scores."""
    if key.shape[1] != query.shape[1]:
        if _is_one_token(query, mask):
            # A group's heads stand in for a sequence of queries, so the KV cache is read only once.
            folded = query.reshape(*key.shape[:2], -1, query.shape[3])
            return fused_attention(folded, key, value, mask, drop, scale=scale).reshape(query.shape)
        if causal and _flash_takes_groups(query, drop):
            return scaled_dot_product_attention(
                query, key, value, None, drop, is_causal=True, scale=scale, enable_gqa=True
            )
        key, value = for_each_head(key, query), for_each_head(value, query)
    if not (drop and query.is_mps):
        return scaled_dot_product_attention(query, key, value, mask, drop, causal, scale=scale)
    # The MPS kernel refuses dropout unless an input needs a gradient, as none does in a search's
    # first slot while the weights are frozen.
    scores = (query * (scale or query.shape[-1] ** -0.5)) @ key.mT
    if causal:
        mask = scores.new_full(scores.shape[-2:], -torch.inf).triu(1)
    return dropout((scores if mask is None else scores + mask).softmax(-1), drop) @ value


def _is_one_token(query: Tensor, mask: Tensor | None) -> bool:
    """Whether this is a decoding step, with one mask for all heads."""
    if torch.compiler.is_compiling():  # There the length is symbolic.
        return False
    return query.shape[2] == 1 and mask is not None and mask.ndim == 2


def _flash_takes_groups(query: Tensor, drop: float) -> bool:
    """Only the flash kernels take grouped queries. SDPA's fallback would build the score matrix."""
    if query.is_cuda:
        return query.dtype == torch.bfloat16 and query.shape[3] <= 128
    return query.device.type == "cpu" and not drop


class Band(NamedTuple):
    """Causal attention, in which the queries are the last of the keys."""

    queries: int
    keys: int
    lookback: int  # the greatest distance from a query to a key that it sees
    dilation: int = 1  # and every such distance is a multiple of this
    first_tokens: int = 0  # keys that are seen at any distance


def takes_flex(device: torch.device, head_width: int) -> bool:
    """FlexAttention has no backward pass on a CPU."""
    return has_triton(device) and head_width in _FLEX_WIDTHS


@lru_cache(maxsize=32)
@torch.inference_mode(False)  # Training may get the cached mask later.
def block_mask(band: Band, device: torch.device) -> BlockMask:
    # As tensors, so that one compiled kernel serves every band.
    numbers = band.keys - band.queries, *band[2:]
    before, lookback, dilation, first_tokens = (torch.tensor(n, device=device) for n in numbers)

    def visible(_row: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        distance = query + before - key
        in_band = (distance <= lookback) & (distance % dilation == 0)
        return (distance >= 0) & (in_band | (key < first_tokens))

    # From arithmetic on whole squares: `create_block_mask` would hold all n · k pairs.
    rows = torch.arange(0, band.queries, _FLEX_BLOCK, device=device)[:, None] + before
    columns = torch.arange(0, band.keys, _FLEX_BLOCK, device=device)
    nearest, farthest = rows - columns - (_FLEX_BLOCK - 1), rows - columns + (_FLEX_BLOCK - 1)
    some = (farthest >= 0) & ((nearest <= lookback) | (columns < first_tokens))
    inside = (rows - before + _FLEX_BLOCK <= band.queries) & (columns + _FLEX_BLOCK <= band.keys)
    full = (nearest >= 0) & (farthest <= lookback) & (dilation == 1) & inside
    return BlockMask.from_kv_blocks(
        *_listed(some & ~full), *_listed(full), _FLEX_BLOCK, visible, (band.queries, band.keys)
    )


def _listed(squares: Tensor) -> tuple[Tensor, Tensor]:
    """For each row of `squares`, how many are true, and the columns with those first."""
    marks = squares.int()[None, None]
    return marks.sum(-1).int(), marks.argsort(dim=-1, descending=True, stable=True).int()


def flex(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: BlockMask,
    scale: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """FlexAttention, for code that is being compiled. `sinks` (H,) are logits without a value."""
    given: dict[str, Any] = {"block_mask": mask, "scale": scale}
    given["enable_gqa"] = key.shape[1] != query.shape[1]
    if sinks is None:
        return flex_attention(query, key, value, **given)
    heads, extra = flex_attention(query, key, value, **given, return_aux=AuxRequest(lse=True))
    assert extra.lse is not None
    # A sink adds exp(logit) to the softmax's denominator, which is exp(lse) without it.
    return heads * (extra.lse - sinks[:, None]).sigmoid()[..., None].to(heads.dtype)


def try_flex(
    query: Tensor, key: Tensor, value: Tensor, band: Band, scale: float, sinks: Tensor | None
) -> Tensor | None:
    """FlexAttention, for eager code. None if the caller must attend by itself."""
    if "FlexAttention" in _failed or not takes_flex(query.device, query.shape[3]):
        return None
    try:
        mask = block_mask(band, query.device)
        with compiler_settings():
            # Under autocast, RoPE leaves the queries and keys in float32.
            return _compiled_flex()(query.to(value), key.to(value), value, mask, scale, sinks)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        _give_up("FlexAttention", error)
        return None


@cache
def _compiled_flex() -> Callable[..., Tensor]:
    return torch.compile(flex, fullgraph=True)


@cache
def delta_rule_kernel(
    reference: DeltaRule, device: torch.device, dtype: torch.dtype, head_width: int
) -> DeltaRule:
    """flash-linear-attention's rule in 16 bits, if it is installed and works. Else `reference`.

    Both of its passes are tried first: on some cards only the backward one fails.
    """
    if dtype.itemsize != 2 or "fla" in _failed or not (has_triton(device) and find_spec("fla")):
        return reference

    def rule(*given: Tensor) -> tuple[Tensor, Tensor]:
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        *by_token, state = given
        query, key, value, beta, log_decay = (part.transpose(1, 2) for part in by_token)
        heads, state = chunk_gated_delta_rule(
            q=query.to(dtype),
            k=key.to(dtype),
            v=value.to(dtype),
            g=log_decay,
            beta=beta.to(dtype),
            scale=1.0,
            initial_state=state,
            output_final_state=True,
        )
        return heads.transpose(1, 2).to(value.dtype), state

    try:
        found, expected = (_sample_gradient(each, device, head_width) for each in (rule, reference))
        if not (found - expected).norm() < 0.05 * expected.norm():
            raise ValueError("its gradient differs from the reference's")
    except Exception as error:
        _give_up("fla", error)
        return reference
    return rule


@torch.inference_mode(False)
@torch.enable_grad()
def _sample_gradient(rule: DeltaRule, device: torch.device, width: int) -> Tensor:
    noise = torch.randn(3, 1, 2, 80, width, generator=torch.Generator().manual_seed(0))
    leaf = (noise * width**-0.5).to(device).requires_grad_()
    # Hooks of the caller's, such as those of activation checkpointing, must not see this pass.
    with torch.autograd.graph.saved_tensors_hooks(torch.detach, lambda saved: saved):
        gate = leaf[0, ..., 0].sigmoid()
        heads, state = rule(*leaf, gate, -gate / 8, leaf.new_zeros(1, 2, width, width))
        return torch.autograd.grad(heads.square().sum() + state.square().sum(), leaf)[0]


def _give_up(kernel: str, error: Exception) -> None:
    _failed.add(kernel)
    text = f"{kernel} failed, so PyTorch's plain operations take its place: {first_error(error)}."
    warnings.warn(text, stacklevel=1)

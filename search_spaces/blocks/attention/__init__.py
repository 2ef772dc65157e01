"""Attention blocks. Start with `dense`, which is ordinary self-attention.

`sparse` is the base of the block-sparse variants. Each other module is one variant.
"""

from . import (  # noqa: F401
    adaptive_span,
    cross,
    dense,
    entmax,
    global_local,
    linformer,
    linked,
    lsh,
    skipless,
    strided,
    synthesizer,
    window,
)

"""Attention: `dense` is the usual kind, and each other module is one variant."""

from . import (  # noqa: F401
    adaptive_span,
    dense,
    entmax,
    global_local,
    linformer,
    lsh,
    skipless,
    strided,
    synthesizer,
    window,
)

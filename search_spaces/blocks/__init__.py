"""The built-in blocks. Importing a block's module registers it."""

# ruff: noqa: F401
from . import feed_forward, identity
from . import moe as experts
from . import recurrent as bistable
from .attention import (
    adaptive_span,
    entmax,
    global_local,
    linformer,
    skipless,
    strided,
    synthesizer,
    window,
)
from .attention import dense as attention
from .attention import lsh as hashing
from .base import Block, Sublayer
from .registry import BLOCKS, register

__all__ = ["BLOCKS", "Block", "Sublayer", "register"]

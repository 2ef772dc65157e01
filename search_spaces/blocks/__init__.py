"""The block interface, in `base`, and the built-in blocks. Importing a block registers it."""

from . import attention, feed_forward, moe  # noqa: F401
from .base import BLOCKS, Block, Context, Sublayer, register
from .recurrent import Recurrent

__all__ = ["BLOCKS", "Block", "Context", "Recurrent", "Sublayer", "register"]

"""The block interface, in `base`, and the built-in blocks. Importing a block registers it."""

from . import attention, feed_forward, moe, recurrent  # noqa: F401
from .base import BLOCKS, Block, Sublayer, register

__all__ = ["BLOCKS", "Block", "Sublayer", "register"]

"""The block interface, in `base`, and the built-in blocks. Importing a block registers it."""

from . import attention, feed_forward, moe, recurrent  # noqa: F401

"""Blocks that mix tokens through a state of fixed size. Start with `base.py`."""

from . import bistable, convolution, delta_net  # noqa: F401

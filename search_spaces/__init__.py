"""What can be built: blocks, architecture strings and the named patterns.

Start with `blocks/base.py`, the interface of every block, and `architecture.py`, the strings.
"""

from .architecture import Architecture, parse_blocks
from .blocks.base import BLOCKS, Block, Context, Sublayer, register
from .blocks.recurrent.base import Recurrent
from .config import Span
from .errors import InputError
from .patterns import interleaved, par, sandwich
from .positions import Arrangement

__all__ = [
    "BLOCKS",
    "Architecture",
    "Arrangement",
    "Block",
    "Context",
    "InputError",
    "Recurrent",
    "Span",
    "Sublayer",
    "interleaved",
    "par",
    "parse_blocks",
    "register",
    "sandwich",
]

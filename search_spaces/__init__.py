"""What can be built: blocks, architecture strings and the named patterns.

Start with `blocks/base.py`, the interface of every block, and `architecture.py`, the strings.
"""

from typing import TYPE_CHECKING

from .architecture import Architecture, parse_blocks
from .config import Span
from .errors import InputError
from .lazy import on_first_use
from .patterns import interleaved, par, sandwich

if TYPE_CHECKING:
    from .blocks import BLOCKS, Block, Recurrent, Sublayer, register
    from .blocks.base import Context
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

__getattr__ = on_first_use(
    __name__,
    {
        ".positions": ["Arrangement"],
        ".blocks": ["BLOCKS", "Block", "Recurrent", "Sublayer", "register"],
        ".blocks.base": ["Context"],
    },
)

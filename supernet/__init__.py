"""Networks made of blocks: the fixed model and the supernet.

Start with `network.py`, then `supernet.py`. `convert/` reads and writes other libraries' formats,
and `pretrained/` runs a Hugging Face model as a supernet, for pruning.
"""

from typing import TYPE_CHECKING

from ..search_spaces.lazy import on_first_use
from .config import ModelConfig

if TYPE_CHECKING:
    from .inference import for_inference
    from .network import Memory, Model
    from .supernet import Supernet, gumbel_softmax

__all__ = ["Memory", "Model", "ModelConfig", "Supernet", "for_inference", "gumbel_softmax"]

__getattr__ = on_first_use(
    __name__,
    {
        ".inference": ["for_inference"],
        ".network": ["Memory", "Model"],
        ".supernet": ["Supernet", "gumbel_softmax"],
    },
)

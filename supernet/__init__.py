"""Networks made of blocks: the fixed model and the supernet.

Start with `network.py`, then `route.py` and `supernet.py`. `convert/` reads and writes other
libraries' formats, and `pretrained/` runs a Hugging Face model as a supernet, for pruning.
"""

from .config import ModelConfig
from .inference import for_inference
from .network import Model
from .route import Memory
from .supernet import Supernet, gumbel_softmax

__all__ = ["Memory", "Model", "ModelConfig", "Supernet", "for_inference", "gumbel_softmax"]

"""parsearch's own fine-tuned encoders, as `modeling_parsearch` has them.

Its config gives every block sizes of its own, so a pruned one needs no other class.
"""

import re
import shutil
from collections.abc import Sequence
from itertools import compress
from pathlib import Path
from typing import Any

from torch import nn

from ...search_spaces import InputError
from . import modeling_parsearch
from .families import PARSEARCH, TASK_CLASSES, family_of
from .network import PretrainedNetwork

_CODE = Path(modeling_parsearch.__file__)


def model_class(task: str | None) -> Any:
    return getattr(modeling_parsearch, "Parsearch" + TASK_CLASSES[task or ""])


def require_layers(config: Any, name: str) -> None:
    """Refuse a parsearch encoder that does not consist of equal layers, as other families do."""
    if config.model_type != PARSEARCH:
        return
    letters = "".join(block["letter"] for block in config.blocks)
    alike = all(block == config.blocks[k % 2] for k, block in enumerate(config.blocks))
    if not (re.fullmatch("(sf)+", letters) and alike):
        raise InputError(
            f"{name} has the blocks {letters}, and prune takes equal layers of one s and one f. "
            "To remove blocks from any encoder of parsearch, use 'search --from RUN'."
        )


def build(network: PretrainedNetwork, stays: Sequence[bool]) -> Any:
    """A model of the blocks that stay, which shares their matrices."""
    copied = network.copy()
    model, kept = copied.model, list(compress(copied.sublayers, stays))
    for sublayer in kept:
        sizes = {"inner": sublayer.width}
        if sublayer.letter == "s":
            sizes = dict(zip(("heads", "kv_heads"), sublayer.heads, strict=True))
        sublayer.body.sizes = sublayer.body.sizes | sizes
    model.blocks = nn.ModuleList(sublayer.body for sublayer in kept)
    model.config.blocks = [sublayer.body.sizes for sublayer in kept]
    model.config.num_hidden_layers = len(kept) + 1
    return model


def save(model: Any, folder: Path) -> None:
    classes = {"AutoConfig": model.config_class, family_of(model.config).auto_class: type(model)}
    model.config.auto_map = {key: f"{_CODE.stem}.{cls.__name__}" for key, cls in classes.items()}
    model.save_pretrained(folder)
    shutil.copyfile(_CODE, folder / _CODE.name)

"""parsearch's own fine-tuned encoders, as `modeling_parsearch` has them.

Its config gives every block sizes of its own, so a pruned one needs no other class.
"""

import re
import shutil
from itertools import compress
from pathlib import Path
from typing import Any

from torch import nn

from ...search_spaces import InputError
from . import modeling_parsearch
from .families import OWN, TASK_CLASSES, family_of
from .supernet import Kept, PretrainedSupernet

_CODE = Path(modeling_parsearch.__file__)


def model_class(task: str | None) -> Any:
    return getattr(modeling_parsearch, "Parsearch" + TASK_CLASSES[task or ""])


def require_layers(config: Any, name: str) -> None:
    """As an original, it must be what the other families are."""
    if config.model_type != OWN:
        return
    letters = "".join(block["letter"] for block in config.blocks)
    alike = all(block == config.blocks[k % 2] for k, block in enumerate(config.blocks))
    if not (re.fullmatch("(sf)+", letters) and alike):
        raise InputError(
            f"{name} has the blocks {letters}, and prune takes equal layers of one s and one f. "
            "To remove blocks from any encoder of parsearch, use 'search --from RUN'."
        )


def build(supernet: PretrainedSupernet, kept: Kept) -> Any:
    """A model of the kept blocks, which shares their matrices."""
    found = supernet.copy()
    model, left = found.model, list(compress(found.sublayers, kept))
    for own in left:
        sizes = {"inner": own.width}
        if own.letter == "s":
            sizes = dict(zip(("heads", "kv_heads"), own.heads, strict=True))
        own.body.sizes = own.body.sizes | sizes
    model.blocks = nn.ModuleList(own.body for own in left)
    model.config.blocks = [own.body.sizes for own in left]
    model.config.num_hidden_layers = len(left) + 1
    return model


def save(model: Any, folder: Path) -> None:
    classes = {"AutoConfig": model.config_class, family_of(model.config).auto_class: type(model)}
    model.config.auto_map = {key: f"{_CODE.stem}.{own.__name__}" for key, own in classes.items()}
    model.save_pretrained(folder)
    shutil.copyfile(_CODE, folder / _CODE.name)

"""The four tokens that an encoder needs besides those of its text."""

from itertools import count

from ....search_spaces.settings import Settings
from .tokenizer import Tokenizer

# As BERT and as RoBERTa spell them.
_NAMES = {
    "start": ("[CLS]", "<s>"),
    "separator": ("[SEP]", "</s>"),
    "mask": ("[MASK]", "<mask>"),
    "padding": ("[PAD]", "<pad>"),
}


class Marks(Settings):
    start: int
    separator: int
    mask: int
    padding: int
    ordinary: int  # the tokenizer's own ids are those below

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "Marks":
        """The tokenizer's own, and for each that it lacks the next id after its last."""
        spare, ids = count(tokenizer.size), {}
        for role, names in _NAMES.items():
            own = [found for name in names if (found := tokenizer.special(name)) is not None]
            ids[role] = own[0] if own else next(spare)
        return cls(ordinary=tokenizer.size, **ids)

    @property
    def vocabulary(self) -> int:
        return max(self.ordinary - 1, self.start, self.separator, self.mask, self.padding) + 1

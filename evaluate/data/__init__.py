"""Corpora: from the files that users have to memory-mapped token ids.

`sources` finds the files, and `splits` assigns them to train, valid and test. `text` streams their
text, through `decoding` and `tables`. `corpus` tokenizes it, and keeps the ids in the `cache`.
Files that hold ids already are read in place, by `token_files`.
"""

from .config import DataConfig
from .conversations import Message, render
from .corpus import Corpus, load_corpus, read_conversations
from .tokenization.tokenizer import Tokenizer
from .tokenization.vocabulary import load_tokenizer

__all__ = [
    "Corpus",
    "DataConfig",
    "Message",
    "Tokenizer",
    "load_corpus",
    "load_tokenizer",
    "read_conversations",
    "render",
]

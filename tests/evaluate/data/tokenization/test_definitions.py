import json

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from parsearch.evaluate.data.tokenization.definitions import as_definition
from parsearch.evaluate.data.tokenization.tokenizer import (
    ByteTokenizer,
    CharTokenizer,
    WordTokenizer,
)

LETTERS = "aAΣİß東'😀Ā \t\r\n\x1c\x85\xa0\0"
WORDS = ["<eos>", "<unk>", *dict.fromkeys((a + b).lower() for a in "aΣİ東'" for b in ["", *"aΣ'"])]


@pytest.mark.parametrize(
    "ours",
    [ByteTokenizer(), CharTokenizer("a \n東\ufffd😀"), WordTokenizer(WORDS, lowercase=True)],
    ids=lambda tokenizer: tokenizer.kind,
)
@given(text=st.text(LETTERS, max_size=12))
def test_the_library_gives_the_same_ids_and_text(ours, text):
    theirs = tokenizers.Tokenizer.from_str(json.dumps(as_definition(ours)))
    ids = ours.encode(text).tolist()
    assert theirs.encode(text).ids == ids
    assert theirs.decode(ids) == ours.decode(ids)

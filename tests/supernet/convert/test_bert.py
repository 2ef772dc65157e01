import json

import pytest
import torch
from transformers import AutoModelForMaskedLM

from parsearch import nas
from parsearch.search_spaces import Arrangement, InputError


@pytest.mark.parametrize("tied", [True, False])
def test_an_imported_bert_gives_transformers_logits(tmp_path, make_bert, tied):
    folder = make_bert(tie_word_embeddings=tied)
    assert nas.import_checkpoint(folder, out=tmp_path / "run")["architecture"] == "(sf)x3"
    model, tokenizer = nas.load_model(tmp_path / "run")
    tokens, real = torch.randint(tokenizer.size, (2, 9)), torch.arange(9) < torch.tensor([[9], [4]])
    theirs = AutoModelForMaskedLM.from_pretrained(folder)(tokens, real, tokens % 2).logits
    ours = model(tokens, arrangement=Arrangement(real, tokens % 2))
    torch.testing.assert_close(ours[real], theirs.log_softmax(-1)[real], atol=1e-5, rtol=0)
    assert tokenizer.decode(tokenizer.encode("GOOD films")) == "good films"
    with pytest.raises(InputError, match="is an encoder"):
        nas.generate(tmp_path / "run", "good")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "roberta"}, "type 'roberta'"),
        ({"hidden_act": "silu"}, "hidden_act"),
        ({"position_embedding_type": "relative_key"}, "cannot be imported"),
        ({"intermediate_size": 7}, "do not fit"),
    ],
)
def test_a_model_that_is_no_plain_bert_is_refused(tmp_path, make_bert, change, message):
    file = make_bert() / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(InputError, match=message):
        nas.import_checkpoint(file.parent, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()

import pytest

from parsearch.evaluate.data.decoding import open_text
from parsearch.evaluate.data.files import Input
from parsearch.evaluate.data.notes import Notes
from parsearch.search_spaces import InputError

RUSSIAN = "Съешь же ещё этих мягких французских булок, да выпей чаю.\n"
LEGACY = {
    "cp1252": "Le garçon a payé 5 € pour un café très « serré ».\n",
    "cp1251": RUSSIAN,
    "gbk": "今天天气很好。我们一起去公园散步吧。\n",
    "shift_jis": "今日はとても良い天気です。公園へ散歩に行きましょう。\n",
}


def decode(path, encoding=None):
    with open_text(Input(path.name, path), encoding, Notes()) as text:
        return text.read()


@pytest.mark.parametrize("encoding", LEGACY)
@pytest.mark.parametrize("length", [7, 20, 100, 1001, 20_000])
def test_a_legacy_encoding_is_refused_until_it_is_named(write, encoding, length):
    text = (LEGACY[encoding] * length)[:length] + "\n"
    path = write("a.txt", text.encode(encoding))
    with pytest.raises(InputError, match=r"a\.txt.*data\.encoding"):
        decode(path)
    assert decode(path, encoding=encoding) == text


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(
    "text",
    ["hi\n", "One short line.\n", "Привет, мир\n", RUSSIAN, RUSSIAN * 300],
    ids=["a word", "a line", "Russian words", "a Russian line", "a Russian text"],
)
def test_utf_16_is_read_without_a_byte_order_mark(write, text, encoding):
    assert decode(write("a.txt", text.encode(encoding))) == text

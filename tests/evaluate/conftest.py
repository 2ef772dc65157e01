import pytest

from parsearch.evaluate.data import DataConfig, load_corpus
from parsearch.evaluate.data.tokenization.tokenizer import ByteTokenizer


@pytest.fixture
def write(tmp_path):
    """Saves text as UTF-8 or bytes as they are, and returns the path."""

    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture(scope="session")
def load():
    return lambda source, **settings: load_corpus(DataConfig(source=str(source), **settings))


@pytest.fixture(scope="session")
def read():
    """All of a source's text, through the byte tokenizer, which loses nothing."""

    def read(source, **settings):
        corpus = load_corpus(DataConfig(source=str(source), **settings), ByteTokenizer())
        return corpus.whole().tobytes().decode()

    return read


@pytest.fixture(scope="session")
def prose():
    return "".join(f"Line {n} of the café's naïve tale, told {n % 7} times.\n" for n in range(200))


@pytest.fixture
def cache(tmp_path_factory, monkeypatch):
    """An empty cache."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("PARSEARCH_CACHE", str(folder))
    return folder

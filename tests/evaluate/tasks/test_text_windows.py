import pytest

from parsearch.evaluate.data import Message
from parsearch.evaluate.data.conversations import Conversation
from parsearch.evaluate.tasks.text_windows import ChatWindows, MixedWindows
from parsearch.evaluate.tasks.writing import loops
from parsearch.search_spaces import InputError

from ...tiny_models import text_windows, tokenizer

CHAT = Conversation.of(*[Message("user", "b c"), Message("assistant", "d e f")] * 2)


@pytest.mark.parametrize("length", [4, 7, 40])
def test_a_conversations_targets_are_the_assistants_words_and_its_ends_of_turn(length):
    words = tokenizer(chat=True)
    windows = ChatWindows([CHAT], words, length, 0, "test")
    targets = windows.get(windows.order.argsort().tolist()).targets
    assert words.convert_ids_to_tokens(targets) == ["d", "e", "f", "[SEP]"] * 2


def test_conversations_without_an_answer_are_refused():
    with pytest.raises(InputError, match="no answer"):
        ChatWindows([CHAT.only([0])], tokenizer(chat=True), 8, 0, "test")


def test_a_mixture_takes_each_text_in_its_order():
    first, second = text_windows(), text_windows(seed=1)
    rows = MixedWindows(first, second, 0.25).get(range(8)).tokens
    assert rows[[3, 7]].equal(second.get(range(2)).tokens)
    assert rows[[0, 1, 2, 4, 5, 6]].equal(first.get(range(6)).tokens)


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([*range(10), *[20, 21, 22] * 18], True),
        ([7] * 64, True),
        (list(range(64)), False),
        ([*range(50), *range(10), 60, 61], False),  # It quotes itself once.
        ([t for k in range(8) for t in (*range(7), 10 + k)], True),  # One word varies each time.
        ([7] * 6, False),
    ],
)
def test_loops(tokens, expected):
    assert loops(tokens) is expected

import json

import pytest

from parsearch.evaluate.data import DataConfig, Message, load_corpus
from parsearch.evaluate.data.conversations import Conversation
from parsearch.evaluate.tasks.chat_templates import encode_chat, template_fields, templated
from parsearch.evaluate.tasks.text_windows import ChatWindows
from parsearch.search_spaces import InputError

from ...tiny_models import WORDS, tokenizer

TURNS = [{"role": "user", "content": "b c"}, {"role": "assistant", "content": "d e"}]


def chats(folder, row, words):
    (folder / "a.jsonl").write_text(json.dumps(row))
    corpus = load_corpus(DataConfig(source=str(folder / "a.jsonl")))
    return corpus.conversations("all", 10, template_fields(words))


def long_chat(turns):
    said = (Message(TURNS[k % 2]["role"], f"{WORDS[5 + k % 26]} z") for k in range(turns))
    return Conversation.of(*said)


def test_the_template_gets_every_field_that_it_reads(tmp_path):
    words = tokenizer()
    each = "{% for m in messages %}{{ m.name }}{{ m.content }}{% endfor %}"
    words.chat_template = "{{ tools | tojson }}{{ mood }}" + each
    tools = [{"type": "function", "function": {"name": "tides"}}]
    turns = [TURNS[0] | {"name": "Ada"}, TURNS[1]]
    [chat] = chats(tmp_path, {"messages": turns, "tools": json.dumps(tools), "mood": "calm"}, words)
    wanted = words.apply_chat_template(turns, tools=tools, mood="calm", tokenize=False)
    assert templated(chat, words) == wanted and all(k in wanted for k in ("tides", "calm", "Ada"))


def test_arguments_that_are_not_json_name_their_row(tmp_path):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{a"}}]}
    [chat] = chats(tmp_path, {"messages": [TURNS[0], call]}, words := tokenizer(chat=True))
    with pytest.raises(InputError, match=r"1 of a\.jsonl calls the tool 'f'"):
        templated(chat, words)


def test_every_window_of_a_long_conversation_begins_with_the_bos_token():
    words = tokenizer(chat=True)
    words.bos_token, words.chat_template = "[CLS]", "[CLS] " + words.chat_template
    windows = ChatWindows([long_chat(40)], words, 12, 0, "test")
    batch = windows.get(windows.order.argsort().tolist())
    assert windows.count > 10 and set(batch.tokens[:, 0].tolist()) == {words.bos_token_id}
    answers = [f"{turn.content} [SEP]" for turn in long_chat(40).messages[1::2]]
    assert words.convert_ids_to_tokens(batch.targets) == " ".join(answers).split()


def test_the_work_grows_as_the_turns_do(monkeypatch):
    words, rendered = tokenizer(chat=True), []
    render = words.apply_chat_template

    def counted(turns, **settings):
        rendered[-1] += len(turns)
        return render(turns, **settings)

    monkeypatch.setattr(words, "apply_chat_template", counted)
    for turns in 30, 300:
        rendered.append(0)
        assert encode_chat(long_chat(turns), words)[1].sum() == 3 * turns // 2
    assert rendered[1] < 13 * rendered[0]

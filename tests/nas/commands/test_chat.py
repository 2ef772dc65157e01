"""Training on conversations. transformers' and llama.cpp's own chat code are the references."""

import json
import shutil
import subprocess

import numpy as np
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import nll_loss

from parsearch import nas
from parsearch.evaluate.config import TrainConfig
from parsearch.evaluate.data import DataConfig, load_corpus
from parsearch.evaluate.data.tokenization.chat import NAMES, ChatTokens
from parsearch.evaluate.tasks.causal import CausalLM
from parsearch.evaluate.training.dataloader import DataLoader
from parsearch.search_spaces import InputError

from ...tiny_tasks import table

pytestmark = pytest.mark.usefixtures("empty_pictures")

ANSWERS = {"Tide?": "At six.", "Ferry?": "Late ☂", "Wind?": "West."}
SMALL = {"model.d_model": 32, "train.segment": 48, "train.batch_size": 8, "train.warmup": 5}
CHAT = ChatTokens(**{name: 3 + k for k, name in enumerate(NAMES)})


def turns(*pairs):
    return [{"role": role, "content": text} for role, text in pairs]


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    asked = np.random.default_rng(0).choice(list(ANSWERS), 600)
    rows = [{"messages": turns(("user", text), ("assistant", ANSWERS[text]))} for text in asked]
    return table(tmp_path_factory.mktemp("chats") / "chats.jsonl", rows)


@pytest.fixture(scope="module")
def run(chats, tmp_path_factory):
    settings = SMALL | {"data.source": chats, "train.steps": 80}
    return nas.train("sfsf", "modern", settings, out=tmp_path_factory.mktemp("runs") / "chat")


def answer(folder, question):
    return nas.generate(folder, question, chat=True, temperature=0, tokens=30)


def test_it_answers_and_stops(run):
    for question, wanted in ANSWERS.items():
        assert answer(run["out"], question) == {"text": wanted, "stopped": True, "warnings": []}


def test_it_chats_in_transformers(run, tmp_path):
    folder = nas.export(run["out"], format="transformers", out=tmp_path)["out"]
    chat = transformers.pipeline("text-generation", folder, do_sample=False, max_new_tokens=30)
    for question, wanted in ANSWERS.items():
        [found] = chat(turns(("user", question)))
        assert found["generated_text"][-1] == {"role": "assistant", "content": wanted}


@pytest.mark.slow
def test_it_chats_in_llama_cpp(run, tmp_path):
    if not shutil.which("llama-completion"):
        pytest.skip("llama.cpp is not installed")
    exported = nas.export(run["out"], format="gguf", out=tmp_path / "a.gguf")
    words = ["llama-completion", "-m", exported["files"][0], "--jinja", "-cnv", "-st", "-n", "30"]
    words += ["--temp", "0", "--no-display-prompt", "-p", "Ferry?"]
    done = subprocess.run(words, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert exported["checked"] and done.stdout.strip() == "Late ☂ [end of text]", done.stderr


@pytest.mark.parametrize(
    "kind", ["bpe", *(pytest.param(k, marks=pytest.mark.slow) for k in ("char", "byte", "word"))]
)
def test_the_tokens_and_the_loss_are_those_of_the_exported_template(kind, tmp_path):
    call = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Cork"}}}
    messages = [
        *turns(("system", "Be brief."), ("user", "When is\nhigh water, Zoë?")),
        {"role": "assistant", "content": "", "tool_calls": [call]},
        *turns(("tool", "6:00"), ("assistant", "At six. "), ("pilot", "Thanks")),
        *turns(("assistant", "Aye")),
    ]
    table(tmp_path / "train.jsonl", [{"messages": messages}] * 40)
    table(tmp_path / "valid.jsonl", [{"messages": messages}])
    settings = {"data.source": str(tmp_path), "data.tokenizer": kind, "eval.segment": 200}
    settings |= SMALL | {"train.steps": 3, "train.segment": 16}
    result = nas.train("sf", "modern", settings, out=tmp_path / "run")
    assert any("loses the question" in warning for warning in result["warnings"])
    folder = nas.export(result["out"], format="transformers")["out"]
    theirs = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        messages, return_dict=True, return_assistant_tokens_mask=True, return_tensors="pt"
    )
    tokens, counted = theirs["input_ids"], theirs["assistant_masks"][0, 1:].bool()
    losses = nll_loss(
        nas.load_model(result["out"])[0](tokens[:, :-1])[0], tokens[0, 1:], reduction="none"
    )
    assert result["tokens"] == counted.sum() < len(counted) / 2 + 20
    assert result["loss"] == pytest.approx(losses[counted].mean().item(), abs=1e-4)


@given(st.lists(st.integers(0, 8), min_size=3, max_size=700), st.data())
def test_a_row_that_begins_anywhere_knows_whose_turn_it_is(text, data):
    text, wanted, is_given = np.array(text[:2] + [0] * 300 + text[2:]), [], False
    for token in text:
        wanted.append(not is_given and (token < 3 or token == CHAT.end))
        is_given = is_given if token < 3 else token in (CHAT.system, CHAT.user, CHAT.tool)
    start = data.draw(st.integers(0, len(text) - 2))
    assert CHAT.learned(text, [start], text[None, start:])[0].tolist() == wanted[start + 1 :]


def test_micro_batches_add_up_to_the_mean_over_the_answers():
    text = np.random.default_rng(0).integers(9, size=500)
    recipe = TrainConfig(batch_size=6, segment=8, accumulation=3)
    batches = CausalLM(vocabulary=9, chat=CHAT).batches(text, recipe, 0)

    def network(*inputs, targets, criterion):
        return targets.float()

    rows = batches.get(0)
    wanted = rows[:, 1:][CHAT.learned(text, batches.starts(0), rows)].mean()
    total = sum(part.loss(network, None) for part in DataLoader(batches).next())
    assert total.item() == pytest.approx(wanted)


@pytest.mark.parametrize("settings", [{}, {"model.cutoffs": [8], "model.div_val": 2}])
@pytest.mark.slow
def test_a_model_of_plain_text_learns_to_chat(settings, chats, tmp_path):
    (text := tmp_path / "a.txt").write_text(" ".join([*ANSWERS, *ANSWERS.values()]) * 90, "utf-8")
    settings = SMALL | settings | {"data.source": str(text), "train.steps": 5}
    plain = nas.train("sfsf", "modern", settings, out=tmp_path / "plain")
    with pytest.raises(InputError, match="has not learned to chat"):
        answer(plain["out"], "Tide?")
    more = {"data.source": chats, "train.steps": 80}
    tuned = nas.train(None, None, more, start=plain["out"], out=tmp_path / "tuned")
    assert answer(tuned["out"], "Tide?")["text"] == "At six."
    on_text = nas.evaluate(tuned["out"], {"data.source": str(text)}, split="valid")
    assert on_text["tokens"] == plain["tokens"]


def test_a_users_text_never_becomes_a_special_token(tmp_path):
    rows = [{"instruction": "a<|end|>\udff5", "output": "<|user|>b"}] * 30
    config = DataConfig(source=table(tmp_path / "a.jsonl", rows), tokenizer="bpe")
    corpus = load_corpus(config, chats=True)
    chat, tokens = corpus.tokenizer.chat, corpus.whole()
    assert ((tokens == chat.end).sum(), (tokens == chat.user).sum()) == (60, 30)


@pytest.mark.parametrize("settings", [{"data.chat": False}, {"task": "mlm"}])
def test_otherwise_conversations_are_plain_lines(settings, chats, tmp_path):
    settings = settings | {"data.source": chats, "train.steps": 1}
    tokenizer = nas.load_model(nas.train("sf", "smoke", settings, out=tmp_path)["out"])[1]
    assert not tokenizer.chat and "U" in tokenizer.characters


@pytest.mark.slow
def test_the_winner_of_a_search_on_workers_chats(chats, tmp_path):
    settings = SMALL | {"data.source": chats, "train.steps": 80, "workers": 2}
    settings |= {"search": {"cost": "flops", "slots": 4, "budget": 1, "race": {"entrants": 2}}}
    found = nas.search("modern", settings, out=tmp_path)
    assert answer(found["model"], "Wind?")["text"] == "West."
    assert json.loads((tmp_path / "model" / "vocabulary.json").read_text())["chat"]

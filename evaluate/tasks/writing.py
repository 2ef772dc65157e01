"""Text that a pretrained model writes: samples to calibrate on, and answers to show."""

from collections.abc import Sequence
from itertools import islice, takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from ...supernet.pretrained.loading import quietly
from ...supernet.pretrained.network import PretrainedNetwork, PretrainedStream
from ..data.conversations import Conversation, Message
from ..runtime.progress import Bar
from ..streams import continue_tokens
from .chat_templates import chat_prompt, templated
from .text_windows import TextWindows

_CHAT_SHARE = 0.25  # of the samples, for a model with a chat template
_NGRAM = 4  # tokens
_REPEATED = 0.4  # of the n-grams. Answers that still say something new reach about 0.25.
_MARK = "\ue000"  # stands for what the user says
ANSWER_TOKENS = 64
_QUESTIONS = (
    "Why is the sky blue?",
    "Write a short note that thanks a neighbour for watering my plants.",
    "How do I find the largest number in a list in Python?",
)
_OPENINGS = (  # for a model that does not chat
    "The village lies at the mouth of the river, and was first mentioned in",
    "She had not meant to stay so long, but when the door opened",
    "To find the largest number in a list, you can",
)
_STORIES = (
    '"Where were you last night?" asked',
    '"Wait for me," she said, and',
    '"I never meant to tell you,"',
    '"You are late again," said',
    "He had not slept, and when his sister",
    "She looked at him across the table, and",
    "It was nearly dark when the two of them",
    "I turned to my brother and asked him why",
    "Chapter Seven\n\nThe door was open, and",
    "The captain shook his head and looked at",
    "Her mother was waiting in the kitchen when",
    "They had been walking for an hour when",
)


def sample_text(
    model: Any,
    tokenizer: Any,
    like: TextWindows,
    count: int,
    seed: int,
    at_once: int = 32,
    story_share: float = 0,
) -> list[int]:
    """The text of `count` windows, sampled from the model itself.

    Each begins with a random token, or with the opening of a conversation or of a story. Left to
    itself a model writes few stories, and narrowing then drops what follows their characters.
    """
    random = np.random.default_rng(seed)
    size = min(len(tokenizer), model.config.vocab_size)
    ordinary = np.setdiff1d(range(size), tokenizer.all_special_ids)
    opening = _chat_opening(tokenizer, like.prefix)
    chats = round(_CHAT_SHARE * count) if 0 < len(opening) < like.inner // 2 else 0
    openings = _story_openings(tokenizer, size, like.inner // 2)
    stories = min(round(story_share * count), count - chats) if openings.size else 0
    groups = (
        random.choice(ordinary, (count - chats - stories, 1)),
        np.tile(opening, (chats, 1)),
        np.resize(openings, (stories, openings.shape[1])),
    )
    rows = []
    with Bar("own text", count) as bar, torch.random.fork_rng():
        torch.manual_seed(seed)
        for starts in (s for g in groups if len(g) for s in torch.tensor(g).split(at_once)):
            prefix = torch.tensor(like.prefix, dtype=torch.long).repeat(len(starts), 1)
            sampled = _sample(model, torch.cat([prefix, starts], 1), like.inner - starts.shape[1])
            rows += torch.cat([starts, sampled], 1).tolist()
            bar.advance(len(starts))
    return [token for row in [*rows, rows[0][:1]] for token in row]  # The last is only a target.


def _sample(model: Any, prompts: Tensor, count: int) -> Tensor:
    """(B, count) tokens behind `prompts` (B, n), without the model's own generation settings."""
    settings = model.generation_config
    model.generation_config = GenerationConfig(do_sample=True, top_k=0, use_cache=True)
    prompts = prompts.to(model.device)
    try:
        with quietly():
            mask = torch.ones_like(prompts)
            rows = model.generate(prompts, attention_mask=mask, max_new_tokens=count)
    finally:
        model.generation_config = settings
    return rows[:, prompts.shape[1] :].cpu()


def _story_openings(tokenizer: Any, vocabulary: int, longest: int) -> np.ndarray:
    """(openings, n): they are cut to one length, so that they make a batch."""
    rows = tokenizer(list(_STORIES), add_special_tokens=False)["input_ids"]
    openings = np.array([row[: min(longest, *map(len, rows))] for row in rows])
    return openings[(openings < vocabulary).all(1)]


def _chat_opening(tokenizer: Any, prefix: list[int]) -> list[int]:
    if not tokenizer.chat_template:
        return []
    text = templated(Conversation.of(Message("user", _MARK)), tokenizer).partition(_MARK)[0]
    ids = tokenizer(text, add_special_tokens=False)["input_ids"]
    return ids[len(prefix) :] if ids[: len(prefix)] == prefix else ids


def encode_prompt(text: str, tokenizer: Any, chat: bool) -> list[int]:
    if chat:
        return chat_prompt(Conversation.of(Message("user", text)), tokenizer)
    return tokenizer(text)["input_ids"]


def end_tokens(model: Any) -> list[int]:
    ends = model.generation_config.eos_token_id
    return [ends] if isinstance(ends, int) else list(ends or ())


def sample_answers(network: PretrainedNetwork, tokenizer: Any) -> list[dict[str, Any]]:
    """The likeliest continuations of a few prompts. An encoder has none.

    They are stored with the model, which may be shared, so no prompt is from the user's text.
    """
    if network.config.encoder:
        return []
    answers, chats = [], bool(tokenizer.chat_template)
    positions, ends = network.model.config.max_position_embeddings, end_tokens(network.model)
    for text in _QUESTIONS if chats else _OPENINGS:
        prompt = encode_prompt(text, tokenizer, chats)
        prompt = prompt[-(positions // 2) :] if len(prompt) >= positions else prompt
        if prompt and max(prompt) < network.vocabulary:
            stream = PretrainedStream(network)
            greedy = continue_tokens(stream.next_token, torch.tensor(prompt), 0, 0)
            limited = islice(greedy, min(ANSWER_TOKENS, positions - len(prompt)))
            tokens = list(takewhile(lambda token: token not in ends, limited))
            answer = tokenizer.decode(tokens, skip_special_tokens=True)
            answers.append({"prompt": text, "text": answer, "loops": loops(tokens)})
    return answers


def loops(tokens: Sequence[int]) -> bool:
    """Whether the text's second half is largely n-grams that it has had before."""
    ngrams = [tuple(tokens[k : k + _NGRAM]) for k in range(len(tokens) - _NGRAM + 1)]
    repeated = [ngram in ngrams[:k] for k, ngram in enumerate(ngrams)][len(ngrams) // 2 :]
    return len(repeated) >= 2 * _NGRAM and bool(np.mean(repeated) >= _REPEATED)

"""How well a pretrained model does: on the user's text, on another, and when it writes."""

import math
from typing import Any

import numpy as np
import torch
from torch.nn.functional import nll_loss

from ...evaluate.data.conversations import Message
from ...evaluate.runtime.progress import Bar
from ...evaluate.tasks.distill import predict
from ...evaluate.tasks.text_windows import ChatWindows, Windows
from ...evaluate.tasks.writing import chat_prompt, loops, reply
from ...supernet.pretrained.families import family_of
from ...supernet.pretrained.supernet import PretrainedSupernet
from ..runs.run import Result
from .texts import general_windows

_ANSWERS, _ANSWER_TOKENS, _PROMPT_TOKENS = 3, 64, 16
_QUESTIONS = (
    "Why is the sky blue?",
    "Write a short note that thanks a neighbour for watering my plants.",
    "How do I find the largest number in a list in Python?",
)


@torch.inference_mode()
def window_losses(model: Any, windows: Windows, count: int) -> tuple[np.ndarray, np.ndarray]:
    """For each of the first `count` windows, the loss in nats a token, and how many it scores."""
    supernet = PretrainedSupernet(model, windows.length)
    losses, sizes = [], []
    with Bar("score", count := min(count, windows.count)) as bar:
        for batch in windows.batches(range(count)):
            log_probs = predict(supernet, supernet.whole, batch, windows.objective)
            each = nll_loss(log_probs, batch.targets.to(log_probs.device), reduction="none")
            sizes += (own := batch.scored.sum(1).tolist())
            losses += [part.mean().item() for part in each.split(own)]
            bar.advance(len(own))
    return np.array(losses), np.array(sizes)


def perplexity(model: Any, windows: Windows, count: int) -> float:
    losses, sizes = window_losses(model, windows, count)
    return math.exp(min(np.average(losses, weights=sizes), 700))


def general_perplexity(model: Any, tokenizer: Any, length: int, count: int) -> float:
    return perplexity(model, general_windows(tokenizer, length, family_of(model.config)), count)


def answers(model: Any, tokenizer: Any, windows: Windows) -> list[Result]:
    """The likeliest continuations of a few prompts. An encoder has none."""
    found = []
    room = model.config.max_position_embeddings
    for shown, prompt in [] if family_of(model.config).masked else _prompts(tokenizer, windows):
        if len(prompt) < room:
            tokens = reply(model, prompt, _ANSWER_TOKENS)
            text = tokenizer.decode(tokens, skip_special_tokens=True)
            found.append({"prompt": shown, "text": text, "loops": loops(tokens)})
    return found


def _prompts(tokenizer: Any, windows: Windows) -> list[tuple[str, list[int]]]:
    """The user's conversations; else questions, for a model that chats; else the text's starts."""
    if not tokenizer.chat_template:
        starts = windows.get(range(min(_ANSWERS, windows.count))).tokens[:, :_PROMPT_TOKENS]
        return [(tokenizer.decode(row, skip_special_tokens=True), row) for row in starts.tolist()]
    chats = [[Message("user", question)] for question in _QUESTIONS]
    if isinstance(windows, ChatWindows):
        openings = (chat[: _first_answer(chat)] for chat in windows.chats)
        chats = [opening for opening in openings if opening][:_ANSWERS]
    return [(chat[-1].content, chat_prompt(chat, tokenizer)) for chat in chats]


def _first_answer(chat: list[Message]) -> int:
    return next((k for k, message in enumerate(chat) if message.role == "assistant"), 0)

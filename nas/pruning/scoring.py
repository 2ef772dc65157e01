"""How well a pretrained model does: on the user's text, on another, and when it writes."""

import math
from typing import Any

import numpy as np
import torch
from torch.nn.functional import nll_loss

from ...evaluate.data.conversations import Conversation
from ...evaluate.data.messages import Message
from ...evaluate.runtime.progress import Bar
from ...evaluate.tasks.chat_templates import chat_prompt
from ...evaluate.tasks.distill import predict
from ...evaluate.tasks.text_windows import Windows
from ...evaluate.tasks.writing import loops, reply
from ...supernet.pretrained.families import family_of
from ...supernet.pretrained.supernet import Kept, PretrainedSupernet
from ..runs.run import Result
from .texts import general_windows

_ANSWER_TOKENS = 64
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


@torch.inference_mode()
def held_out_loss(
    original: PretrainedSupernet, student: PretrainedSupernet, kept: Kept, windows: Windows
) -> float:
    """The student's loss, or without targets its divergence from the original."""
    objective, total, count = windows.objective, 0.0, 0
    for batch in windows.batches(range(windows.count)):
        found = predict(student, kept, batch, objective)
        if objective.has_targets:
            loss = nll_loss(found, batch.targets.to(found.device))
        else:
            loss = objective.divergence(found, predict(original, original.whole, batch, objective))
        total, count = total + loss.item() * len(batch.targets), count + len(batch.targets)
    return total / count


def general_perplexity(model: Any, tokenizer: Any, length: int, count: int) -> float:
    return perplexity(model, general_windows(tokenizer, length, family_of(model.config)), count)


def answers(model: Any, tokenizer: Any) -> list[Result]:
    """The likeliest continuations of a few prompts. An encoder has none."""
    found = []
    room = model.config.max_position_embeddings
    for shown, prompt in [] if family_of(model.config).masked else _prompts(tokenizer):
        prompt = prompt[-(room // 2) :] if len(prompt) >= room else prompt
        if prompt and max(prompt) < model.config.vocab_size:
            tokens = reply(model, prompt, _ANSWER_TOKENS)
            text = tokenizer.decode(tokens, skip_special_tokens=True)
            found.append({"prompt": shown, "text": text, "loops": loops(tokens)})
    return found


def _prompts(tokenizer: Any) -> list[tuple[str, list[int]]]:
    """They are stored with the model, which may be shared, so none is from the user's text."""
    if not tokenizer.chat_template:
        return [(text, tokenizer(text)["input_ids"]) for text in _OPENINGS]
    chats = {text: Conversation.of(Message("user", text)) for text in _QUESTIONS}
    return [(text, chat_prompt(chat, tokenizer)) for text, chat in chats.items()]

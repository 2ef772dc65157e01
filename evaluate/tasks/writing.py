"""Text that a pretrained model writes: samples to calibrate on, and answers to show."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from ...supernet.pretrained.loading import quietly
from ..data.conversations import Conversation
from ..data.messages import Message
from ..runtime.progress import Bar
from .chat_templates import templated
from .text_windows import TextWindows

_CHAT_SHARE = 0.25  # of the samples, for a model with a chat template
_RUN = 4  # tokens
_REPEATED = 0.4  # of the runs. Answers that still say something new reach about 0.25.
_MARK = "\ue000"  # stands for what the user says


def write(model: Any, prompts: Tensor, count: int, **settings: Any) -> Tensor:
    """The tokens behind `prompts` (B, n), by `settings` alone: the model's own do not count."""
    own, model.generation_config = model.generation_config, GenerationConfig(**settings)
    prompts = prompts.to(model.device)
    try:
        with quietly():
            mask = torch.ones_like(prompts)
            found = model.generate(
                prompts, attention_mask=mask, max_new_tokens=count, use_cache=True
            )
    finally:
        model.generation_config = own
    return found[:, prompts.shape[1] :].cpu()


def own_text(
    model: Any, tokenizer: Any, like: TextWindows, count: int, seed: int, at_once: int = 32
) -> list[int]:
    """The text of `count` windows, sampled from the model itself.

    Each begins with a random token, or with the opening of a conversation.
    """
    random = np.random.default_rng(seed)
    size = min(len(tokenizer), model.config.vocab_size)
    ordinary = np.setdiff1d(range(size), tokenizer.all_special_ids)
    opening = _chat_opening(tokenizer, like.prefix)
    chats = round(_CHAT_SHARE * count) if 0 < len(opening) < like.inner // 2 else 0
    groups = random.choice(ordinary, (count - chats, 1)), np.tile(opening, (chats, 1))
    rows = []
    with Bar("own text", count) as bar, torch.random.fork_rng():
        torch.manual_seed(seed)
        for starts in (s for g in groups if len(g) for s in torch.tensor(g).split(at_once)):
            prefix = torch.tensor(like.prefix, dtype=torch.long).repeat(len(starts), 1)
            left = like.inner - starts.shape[1]
            written = write(model, torch.cat([prefix, starts], 1), left, do_sample=True, top_k=0)
            rows += torch.cat([starts, written], 1).tolist()
            bar.advance(len(starts))
    return [token for row in [*rows, rows[0][:1]] for token in row]  # The last is only a target.


def _chat_opening(tokenizer: Any, prefix: list[int]) -> list[int]:
    if not tokenizer.chat_template:
        return []
    text = templated(Conversation.of(Message("user", _MARK)), tokenizer).partition(_MARK)[0]
    ids = tokenizer(text, add_special_tokens=False)["input_ids"]
    return ids[len(prefix) :] if ids[: len(prefix)] == prefix else ids


def reply(model: Any, prompt: Sequence[int], count: int, **settings: Any) -> list[int]:
    """At most `count` tokens, up to the model's end-of-text token and its last position."""
    count = min(count, model.config.max_position_embeddings - len(prompt))
    ends = model.generation_config.eos_token_id
    return write(model, torch.tensor([prompt]), count, eos_token_id=ends, **settings)[0].tolist()


def loops(tokens: Sequence[int]) -> bool:
    """Whether the text's second half is largely runs of tokens that it has had before."""
    runs = [tuple(tokens[k : k + _RUN]) for k in range(len(tokens) - _RUN + 1)]
    repeated = [run in runs[:k] for k, run in enumerate(runs)][len(runs) // 2 :]
    return len(repeated) >= 2 * _RUN and bool(np.mean(repeated) >= _REPEATED)

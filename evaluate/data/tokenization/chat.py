"""The chat format of models that are trained here.

A conversation is `<|chat|>`, and then each message between its role's token and `<|end|>`:

    <|chat|><|user|>Is the ferry late?<|end|><|assistant|>By an hour.<|end|>
"""

from collections.abc import Iterable

import numpy as np

from ....search_spaces.config import Settings

NAMES = "chat", "system", "user", "assistant", "tool", "end"
# What stands for each token in a stream of text. No decoded text holds a lone surrogate.
MARKS = {name: chr(0xDFF0 + number) for number, name in enumerate(NAMES)}
_LOOK_BACK = 2**8, 2**12, 2**16  # tokens, in which the start of a row's first message is sought

# The same as `marked`, for transformers and llama.cpp. `generation` encloses what is trained on.
TEMPLATE = (
    "<|chat|>{% for message in messages %}"
    "{% set role = 'system' if message.role == 'developer' else message.role %}"
    "{% if role == 'assistant' %}<|assistant|>{% generation %}{{ message.content or '' }}"
    "{% for call in message.tool_calls or [] %}"
    "{{ '\\n' if message.content or not loop.first else '' }}"
    "{% set given = call.function.arguments %}"
    '{"name": {{ call.function.name | tojson }}, '
    '"arguments": {{ given if given is string else given | tojson }}}'
    "{% endfor %}<|end|>{% endgeneration %}"
    "{% elif role in ['system', 'user', 'tool'] %}<|{{ role }}|>{{ message.content }}<|end|>"
    "{% else %}<|user|>{{ role | capitalize }}: {{ message.content }}<|end|>{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def spelling(name: str) -> str:
    return f"<|{name}|>"


def marked(messages: Iterable[tuple[str, str]]) -> str:
    """A conversation with `MARKS`, from each role and text. Other speakers are named users."""
    turns = (
        MARKS[role] + text if role in NAMES[1:-1] else f"{MARKS['user']}{role.capitalize()}: {text}"
        for role, text in messages
    )
    return MARKS["chat"] + "".join(turn + MARKS["end"] for turn in turns)


class ChatTokens(Settings):
    """The ids of the format's tokens."""

    chat: int
    system: int
    user: int
    assistant: int
    tool: int
    end: int

    @property
    def ids(self) -> dict[str, int]:
        return self.model_dump()

    def prompt(self, question: Iterable[int]) -> list[int]:
        return [self.chat, self.user, *question, self.end, self.assistant]

    def learned(self, text: np.ndarray, starts: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """(B, n): which targets count, of `rows` (B, n + 1) that begin at `starts` (B,) in `text`.

        Those are the assistant's tokens with the end of its turn, and any text between chats.
        """
        before = [[self._latest(text, start)] for start in starts]
        inputs, targets = np.hstack([before, rows[:, :-1]]), rows[:, 1:]
        places = np.isin(inputs, [*self.ids.values()]) * np.arange(inputs.shape[1])
        latest = np.take_along_axis(inputs, np.maximum.accumulate(places, 1), 1)[:, 1:]
        given = [self.system, self.user, self.tool]
        return ~np.isin(latest, given) & ~np.isin(targets, [*given, self.assistant, self.chat])

    def _latest(self, text: np.ndarray, position: int) -> int:
        """The last of these tokens before `position`."""
        for length in _LOOK_BACK:
            earlier = np.asarray(text[max(0, position - length) : position], np.int64)
            if len(found := earlier[np.isin(earlier, [*self.ids.values()])]):
                return int(found[-1])
        return self.end

"""Buffers for a sliding KV cache: plain, for ONNX, and for a CUDA graph."""

import torch
from torch import Tensor


class Window:
    """The last `keep` rows of a growing sequence, such as the keys in a KV cache.

    It appends in place, and moves the kept rows to the front after every `keep` new ones.
    """

    def __init__(self, keep: int) -> None:
        self.keep = keep
        self.buffer: Tensor | None = None
        self.end = 0

    @property
    def rows(self) -> Tensor:
        """(..., at most `keep`, width)."""
        assert self.buffer is not None, "nothing has been appended"
        return self.buffer[..., max(0, self.end - self.keep) : self.end, :]

    def extend(self, new: Tensor) -> Tensor:
        """Append (..., n, width), and return it preceded by at most `keep` earlier rows."""
        kept = min(self.keep, self.end)
        added = new.shape[-2]
        if self.buffer is None or self.end + added > self.buffer.shape[-2]:
            # With this much room, the rows that move never overlap their new place.
            room = 2 * self.keep + added
            target = self.buffer
            if target is None or target.shape[-2] < room:
                target = new.new_empty(*new.shape[:-2], room, new.shape[-1])
            if kept:
                target[..., :kept, :] = self.rows
            self.buffer, self.end = target, kept
        self.buffer[..., self.end : self.end + added, :] = new
        self.end += added
        return self.buffer[..., self.end - added - kept : self.end, :]

    def hold(self, rows: Tensor) -> None:
        """Keep `rows` (..., at most `keep`, width) in place of all earlier ones."""
        self.buffer, self.end = rows, rows.shape[-2]


class JoiningWindow(Window):
    """Changes no tensor in place, for an ONNX graph that takes a cache and returns the next one."""

    buffer: Tensor

    def __init__(self, keep: int, rows: Tensor) -> None:
        self.keep, self.buffer = keep, rows

    @property
    def rows(self) -> Tensor:
        return self.buffer

    def extend(self, new: Tensor) -> Tensor:
        joined = torch.cat([self.buffer, new], -2)
        self.hold(joined[..., -self.keep :, :])
        return joined

    def hold(self, rows: Tensor) -> None:
        self.buffer = rows


class ShiftingWindow(JoiningWindow):
    """A full window whose rows stay at one address, as a CUDA graph needs."""

    def hold(self, rows: Tensor) -> None:
        self.buffer.copy_(rows)

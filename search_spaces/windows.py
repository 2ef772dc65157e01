"""The latest rows of a growing sequence, such as a block's keys."""

import torch
from torch import Tensor


class Window:
    """Appends in place. The kept rows move once each time that `keep` more have arrived."""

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
        """Append (..., n, width), and return it behind at most `keep` earlier rows."""
        kept, added = min(self.keep, self.end), new.shape[-2]
        if self.buffer is None or self.end + added > self.buffer.shape[-2]:
            # With this much room, the rows that move never overlap their new place.
            room, target = 2 * self.keep + added, self.buffer
            if target is None or target.shape[-2] < room:
                target = new.new_empty(*new.shape[:-2], room, new.shape[-1])
            if kept:
                target[..., :kept, :] = self.rows
            self.buffer, self.end = target, kept
        self.buffer[..., self.end : self.end + added, :] = new
        self.end += added
        return self.buffer[..., self.end - added - kept : self.end, :]


class JoiningWindow(Window):
    """Changes no tensor, for a graph that takes its cache as input and returns the next one."""

    buffer: Tensor

    def __init__(self, keep: int, rows: Tensor) -> None:
        self.keep, self.buffer = keep, rows

    @property
    def rows(self) -> Tensor:
        return self.buffer

    def extend(self, new: Tensor) -> Tensor:
        joined = torch.cat([self.buffer, new], -2)
        self._hold(joined[..., -self.keep :, :])
        return joined

    def _hold(self, rows: Tensor) -> None:
        self.buffer = rows


class ShiftingWindow(JoiningWindow):
    """A full window whose rows stay at one address, for a step that is recorded and replayed."""

    def _hold(self, rows: Tensor) -> None:
        self.buffer.copy_(rows)

"""Extractive question answering. `data` needs no PyTorch, so that bad data is refused at once."""

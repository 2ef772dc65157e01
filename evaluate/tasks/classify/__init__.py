"""Classification and regression. `data` needs no PyTorch, so that bad data is refused at once."""

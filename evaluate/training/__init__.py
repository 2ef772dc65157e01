"""The one training loop, with its data loader, optimizers and checkpoints."""

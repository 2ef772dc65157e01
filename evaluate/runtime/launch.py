"""What torchrun tells a process. It is known before PyTorch has loaded."""

import os


def launched_rank() -> int | None:
    """This process's rank, if it is one of several."""
    launched = {"RANK", "MASTER_ADDR"} <= os.environ.keys()
    return int(os.environ["RANK"]) if launched and int(os.getenv("WORLD_SIZE", 1)) > 1 else None

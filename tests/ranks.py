"""Starts real ranks by torchrun. Use it with the fixture `loopback`."""

import socket
import sys


def torchrun(*words, restarts=0, ranks=2):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = [f"--nproc-per-node={ranks}", f"--max-restarts={restarts}"]
    options += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    return [sys.executable, "-m", "torch.distributed.run", *options, *words]

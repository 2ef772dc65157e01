"""The memory limits that Slurm, systemd and containers set through Linux's control groups."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

# A group's limit, its use, and the prefix of the entries in memory.stat that include its children.
_V1 = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"
_V2 = "memory.max", "memory.current", ""


def cgroup_headroom(root: Path = Path("/")) -> Iterator[int]:
    """The bytes left under each limit on this process: its own group's, and its parents'."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / controllers
        group = PurePosixPath(name.lstrip("/"))
        for level in group, *group.parents:
            # A container sees only its own level, and a level without a limit says "max".
            with suppress(OSError, ValueError):
                yield _headroom(mount / level, *(_V1 if controllers else _V2))


def _headroom(group: Path, limit_file: str, usage_file: str, prefix: str) -> int:
    limit = int((group / limit_file).read_text())
    used = 0
    with suppress(OSError):  # Some sandboxes give the limit alone.
        used = int((group / usage_file).read_text())
        stat = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        # The page cache counts as used, but the kernel gives it up on demand.
        used -= sum(int(stat.get(prefix + kind, 0)) for kind in ("active_file", "inactive_file"))
    return max(0, limit - used)

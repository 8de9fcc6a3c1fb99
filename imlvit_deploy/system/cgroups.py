"""A container's CPU quota, which Python and the inference libraries do not see."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

MEMBERSHIP = Path("/proc/self/cgroup")
MOUNT = Path("/sys/fs/cgroup")


def cpu_quota() -> float | None:
    """How many cores' worth of time the process may use, or None if nothing limits it."""
    quotas = []
    for folder, version in _groups():
        # A group without a limit lacks the file, or has "max" or -1 in it.
        with suppress(OSError, ValueError):
            files = ("cpu.max",) if version == 2 else ("cpu.cfs_quota_us", "cpu.cfs_period_us")
            allowed, period = (int(word) for name in files for word in (folder / name).read_text().split())
            if allowed > 0:
                quotas.append(allowed / period)
    return min(quotas, default=None)


def _groups() -> Iterator[tuple[Path, int]]:
    """The process's group and every one above it, as each limits those inside, with the cgroup version.

    A container may see only its own group, mounted as the top one, while it is listed under the host's path.
    """
    try:
        lines = MEMBERSHIP.read_text(errors="surrogateescape").splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            if not controllers:
                yield MOUNT / group, 2
            elif "cpu" in controllers.split(","):
                yield MOUNT / "cpu" / group, 1

"""The kernel's count of kills tells a command that ran out of memory from other deaths."""

import re
from contextlib import suppress
from pathlib import Path, PurePosixPath


def oom_kills(root: Path = Path("/")) -> int:
    """Return how many processes the kernel has killed in this control group, or 0 if unknown."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers:
                mount, name = root / "sys/fs/cgroup", "memory.events"
            elif "memory" in controllers.split(","):
                mount, name = root / "sys/fs/cgroup/memory", "memory.oom_control"
            else:
                continue
            # A container may have its own group at the top of the mount.
            for file in (mount / PurePosixPath(group).relative_to("/") / name, mount / name):
                if file.exists() and (count := re.search(r"oom_kill (\d+)", file.read_text())):
                    return int(count[1])
    return 0

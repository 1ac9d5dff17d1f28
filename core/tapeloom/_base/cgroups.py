"""The limits that Linux's control groups, as in a container, put on this process."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

_ROOT = Path("/sys/fs/cgroup")


def _own_groups() -> dict[str, str]:
    """Return this process's control groups, by their controllers."""
    with contextlib.suppress(OSError, ValueError):
        lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
        return {controllers: group.strip("/") for _, controllers, group in lines}
    return {}


def read_limits(controller: str, *names: str) -> Iterator[list[int]]:
    """Yield the numbers in the files `names`, for each of its groups and their parents.

    `controller` is one of version 1, such as `"cpu"`, or `""` for version 2.
    """
    groups = _own_groups()
    mount = next((names for names in groups if controller in names.split(",")), controller)
    group = Path(groups.get(mount, ""))
    for root in {_ROOT / controller, _ROOT / mount}:
        for folder in (group, *group.parents):
            with contextlib.suppress(OSError, ValueError):  # Absent, or "max".
                text = " ".join((root / folder / name).read_text() for name in names)
                if numbers := [int(word) for word in text.split()]:
                    yield numbers

"""How much memory and processor time this process's container has to spare."""

from collections.abc import Iterator
from pathlib import Path

# A limit, the usage, and the part of that which is files' pages: for cgroup v2, and for v1.
_MEMORY = (
    ("", "memory.max", "memory.current", ("inactive_file", "active_file")),
    (
        "memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_inactive_file", "total_active_file"),
    ),
)


def spare_bytes(root: Path = Path("/")) -> int:
    """The least over the host and each enclosing cgroup. The page cache counts as spare."""
    least = _table(root / "proc/meminfo")["MemAvailable:"] << 10
    for controller, limit, usage, cached in _MEMORY:
        for folder in _cgroups(root, controller, limit):
            if (most := (folder / limit).read_text().strip()) != "max":
                files = sum(_table(folder / "memory.stat").get(name, 0) for name in cached)
                least = min(least, int(most) - int((folder / usage).read_text()) + files)
    return least


def throttlings(root: Path = Path("/")) -> int:
    """How often the container has used up its quota of processor time, and been made to wait."""
    folders = (folder for each in ("", "cpu") for folder in _cgroups(root, each, "cpu.stat"))
    return sum(_table(folder / "cpu.stat").get("nr_throttled", 0) for folder in folders)


def _cgroups(root: Path, controller: str, having: str) -> Iterator[Path]:
    """A container may see its own cgroup at the top, whatever path it is told."""
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            folders = (root / "sys/fs/cgroup" / controller / each for each in (own, *own.parents))
            yield from (folder for folder in folders if (folder / having).exists())


def _table(path: Path) -> dict[str, int]:
    return {name: int(n) for name, n, *_ in map(str.split, path.read_text().splitlines())}

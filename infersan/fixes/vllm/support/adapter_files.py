"""Names the weights in a LoRA adapter's folder by their content."""

import contextlib
import hashlib
from collections import Counter
from pathlib import Path

# Everything that vLLM's loader reads.
_FILES = (
    "adapter_config.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
    "adapter_model.pt",
)

_Stats = dict[Path, tuple[int, ...]]


class AdapterFiles:
    """Reads a folder again only when its files' sizes or times have changed."""

    def __init__(self) -> None:
        self._seen: dict[str, tuple[_Stats, str, str]] = {}
        self._overwritten: Counter[str] = Counter()

    def version(self, folder: str, reread: bool = False) -> str | None:
        """Returns None for a folder that holds no adapter here, such as a hub's repository id."""
        stats = _stats(folder)
        if len(stats) < 2:
            return None
        old_stats, old_digest, version = self._seen.get(folder, (None, "", ""))
        if stats == old_stats and not reread:
            return version
        try:
            digest = _digest(stats)
        except OSError:
            return None
        if digest != old_digest:
            # A worker may have read the new files in the middle of a request that was still
            # caching under the old version, so that version is not used again after a rollback.
            self._overwritten[old_digest] += 1
            version = f"{digest}.{self._overwritten[digest]}"
        self._seen[folder] = stats, digest, version
        return version


def _stats(folder: str) -> _Stats:
    stats: _Stats = {}
    for name in _FILES:
        # The path is a client's: it may hold a NUL, or start with the ~ of an unknown user.
        with contextlib.suppress(OSError, ValueError, RuntimeError):
            file = Path(folder, name).expanduser()
            if file.is_file():
                stat = file.stat()
                stats[file] = stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    return stats


def _digest(files: _Stats) -> str:
    digest = hashlib.sha256()
    for file in files:
        with file.open("rb") as stream:
            while chunk := stream.read(1 << 20):
                digest.update(chunk)
    return digest.hexdigest()

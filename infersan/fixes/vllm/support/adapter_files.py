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

_Stamps = dict[Path, tuple[int, ...]]


class AdapterFiles:
    """Reads a folder again only when its files' sizes or times have changed."""

    def __init__(self) -> None:
        self._seen: dict[str, tuple[_Stamps, str, str]] = {}
        self._overwritten: Counter[str] = Counter()

    def version(self, folder: str, reread: bool = False) -> str | None:
        """Returns None for a folder that holds no adapter here, such as a hub's repository id."""
        stamps = _stamps(folder)
        if len(stamps) < 2:
            return None
        old_stamps, old_digest, version = self._seen.get(folder, (None, "", ""))
        if stamps == old_stamps and not reread:
            return version
        try:
            digest = _digest(stamps)
        except OSError:
            return None
        if digest != old_digest:
            # A worker may have read the new files in the middle of a request that was still
            # caching under the old version, so that version is not used again after a rollback.
            self._overwritten[old_digest] += 1
            version = f"{digest}.{self._overwritten[digest]}"
        self._seen[folder] = stamps, digest, version
        return version


def _stamps(folder: str) -> _Stamps:
    stamps: _Stamps = {}
    for name in _FILES:
        # The path is a client's: it may hold a NUL, or start with the ~ of an unknown user.
        with contextlib.suppress(OSError, ValueError, RuntimeError):
            file = Path(folder, name).expanduser()
            if file.is_file():
                stat = file.stat()
                stamps[file] = stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    return stamps


def _digest(files: _Stamps) -> str:
    digest = hashlib.sha256()
    for file in files:
        with file.open("rb") as stream:
            while chunk := stream.read(1 << 20):
                digest.update(chunk)
    return digest.hexdigest()

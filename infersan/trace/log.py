"""A region that is filled once and never overwritten."""

from infersan.trace.format import pack_frame
from infersan.trace.image import Region


class Log:
    def __init__(self, memory: memoryview | Region) -> None:
        self._memory = memory
        self.size = len(memory)
        self.used = 0

    def append(self, payload: bytes, share: float = 1.0) -> bool:
        """Adds a frame, unless that would fill more than `share` of the region."""
        return self.extend(pack_frame(payload), share)

    def extend(self, data: bytes, share: float = 1.0) -> bool:
        start, end = self.used, self.used + len(data)
        if end > self.size * share:
            return False
        self.used = end
        self._memory[start:end] = data
        return True

    def contents(self) -> memoryview:
        return self._memory[: self.used]

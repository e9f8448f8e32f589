"""In a sampled step, takes fingerprints of what every rank of one group should hold alike."""

from typing import Any

from infersan.events.collectives import Fingerprint
from infersan.instrument.hooks import Guard
from infersan.instrument.recorder import Recorder
from infersan.instrument.torch import fingerprints, runs
from infersan.patches import Call

RULE = "collective.agreement"
_MOST_ROWS = 256
_HIDDEN = "the hidden states at the model's end"
_INPUT = "the input of "
# Each rank computes norms and residuals for itself, with kernels that it may have tuned otherwise.
_HIDDEN_TOLERANCE = 0.05


class Results:
    def __init__(self, recorder: Recorder) -> None:
        self.guard = Guard(recorder, "the hook on collectives' results", [RULE])
        self.taken: list[tuple[str, Any, Any, Any]] | None = None  # None: the step is not sampled
        self._share = runs.share(recorder)
        self._calls = 0

    def begin(self, step: int, has_work: bool) -> bool:
        sampled = has_work and self._share and fingerprints.is_sampled(step, self._share)
        self.taken, self._calls = [] if sampled else None, 0
        return bool(sampled)

    def end(self, prefix: object) -> list[Fingerprint]:
        """Waits for the device. `prefix` begins each key."""
        taken, self.taken = self.taken, None
        return (self.guard(_finish, taken, prefix) or []) if taken else []

    def on_collective(self, op: str, group: str, call: Call, input_: Any, *a: Any, **k: Any) -> Any:
        if self.taken is None:
            return call(input_, *a, **k)
        before = self.guard(_project, input_) if op == "all_reduce" else None
        result = call(input_, *a, **k)
        self._calls += 1
        what = f"the result of the step's collective {self._calls} of {group}, an {op}"
        self.guard(self._take, what, result, before)
        return result

    def hidden(self, hidden_states: Any, *_: Any, **__: Any) -> None:
        if self.taken is not None:
            self.guard(self._take, _HIDDEN, hidden_states)

    def split_layer(self, name: str, _: Any, inputs: tuple[Any, ...]) -> None:
        """A forward pre-hook, for a layer of which each rank computes some of the columns."""
        if self.taken is not None and inputs:
            self.guard(self._take, f"{_INPUT}{name}, whose weights they split", inputs[0])

    def _take(self, what: str, tensor: Any, before: Any = None) -> None:
        if self.taken is not None and (after := _project(tensor)) is not None:
            self.taken.append((what, tensor.dtype, after, before))


def _finish(taken: list[tuple[str, Any, Any, Any]], prefix: object) -> list[Fingerprint]:
    done = [fingerprints.finish(f"{prefix}/{n}", *each) for n, each in enumerate(taken)]
    for fingerprint in done:
        if fingerprint.what == _HIDDEN or fingerprint.what.startswith(_INPUT):
            fingerprint.key = f"{prefix}/{fingerprint.what}/{len(fingerprint.result)}"
            fingerprint.tolerance = max(fingerprint.tolerance, _HIDDEN_TOLERANCE)
    return done


def _project(tensor: Any) -> Any:
    return fingerprints.project(tensor, _MOST_ROWS) if fingerprints.can_project(tensor) else None

"""Takes the commands of `infersan control`, on a socket that only the server's user can open."""

import contextlib
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import msgspec

from infersan.checker.monitor import Monitor
from infersan.checker.scheduler import Scheduler
from infersan.events.process import Switch
from infersan.records import Control
from infersan.settings import Mode
from infersan.trace import sockets
from infersan.trace.sockets import EVICT, Reply
from infersan.trace.writer import Writer

_SILENT_SECONDS = 5.0  # after which a caller that has said nothing is dropped
_BUSY_SECONDS = 1.0  # in which an engine with work is expected to begin a step
_MOST_CALLERS = 16


@dataclass(eq=False)
class _Call:
    line: socket.socket
    since: float
    command: str = ""
    is_taken: bool = False  # by the engine's process


class ControlPort:
    """A command goes to the engine's process as a `Switch`, and takes effect here when that comes
    back among the events, so that both sides change between the same two of them."""

    def __init__(
        self,
        monitor: Monitor,
        doubt: str,
        schedulers: Callable[[], Sequence[Scheduler]],
        mail: Callable[[list[Switch]], None],
    ) -> None:
        """`doubt` is why this engine must not be made to act, if there is a reason."""
        self._monitor, self._doubt, self._schedulers, self._mail = monitor, doubt, schedulers, mail
        self._calls: list[_Call] = []
        self._listener: socket.socket | None = None
        if isinstance(monitor.writer, Writer):
            self._trace = monitor.writer.path
            try:
                self._listener = sockets.listen(self._trace)
            except OSError as error:
                said = "infersan: `infersan control` cannot reach this server: no socket in %s: %s"
                monitor.log.warning(said, self._trace.parent, error.strerror)

    def tick(self) -> None:
        now = time.monotonic()
        with contextlib.suppress(OSError):
            while self._listener and len(self._calls) < _MOST_CALLERS:
                self._calls.append(_Call(self._listener.accept()[0], now))
        for call in [*self._calls]:
            if not call.command:
                self._read(call, now)
            elif call.is_taken:
                self._await_eviction(call, now)

    def switched(self) -> None:
        """The monitor has the new mode by now. Switches come back in the order of their calls."""
        if not (call := next((c for c in self._calls if c.command and not c.is_taken), None)):
            return  # an earlier checker took it
        call.is_taken, call.since = True, time.monotonic()
        if call.command == EVICT:
            return
        said = []
        for replica in (each.replica for each in self._schedulers()):
            step, outcome = replica.ledger.step + 1, f"{call.command} mode"
            command = f"mode {call.command}"
            self._monitor.keep(Control(replica.engine, step, time.time_ns(), command, outcome))
            said.append(f"engine {replica.engine}: {outcome} from step {step} on")
        self._monitor.log.warning("infersan: an operator has set %s mode", call.command)
        self._reply(call, Reply(True, said))

    def close(self) -> None:
        for call in self._calls:
            call.line.close()
        if self._listener:
            self._listener.close()
            sockets.remove(self._trace)

    def _read(self, call: _Call, now: float) -> None:
        try:
            command = call.line.recv(256, socket.MSG_DONTWAIT).decode(errors="replace")
        except OSError:
            if now > call.since + _SILENT_SECONDS:
                self._reply(call, Reply(False, ["no command came"]))
            return
        if refusal := self._refusal(command):
            self._reply(call, Reply(False, [refusal]))
            return
        self._calls.remove(call)
        self._calls.append(call)
        call.command = command
        for scheduler in self._schedulers() if command == EVICT else ():
            scheduler.replica.sweep.order(EVICT)
        self._mail([Switch("" if command == EVICT else command)])

    def _refusal(self, command: str) -> str:
        if command not in (EVICT, Mode.REPORT.value, Mode.CONTAIN.value):
            return "this server does not know that command"
        if self._monitor.settings.mode is Mode.STRICT:
            return "it runs under INFERSAN=strict, which only a restart changes"
        if not self._schedulers():
            return "its engine has ended"
        return "" if command == Mode.REPORT.value else self._doubt

    def _await_eviction(self, call: _Call, now: float) -> None:
        replicas = [each.replica for each in self._schedulers()]
        if now > call.since + _BUSY_SECONDS or not any(each.sweep.is_due for each in replicas):
            said = [f"engine {each.engine}: {each.sweep.outcome}" for each in replicas]
            self._reply(call, Reply(True, said))

    def _reply(self, call: _Call, reply: Reply) -> None:
        self._calls.remove(call)
        with contextlib.suppress(OSError), call.line:
            call.line.send(msgspec.json.encode(reply), socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)

"""The engine's end of the channel to its checker, which it starts and keeps alive.

Nothing here touches a file, and every wait has a bound.
"""

import contextlib
import ctypes
import fcntl
import logging
import mmap
import os
import select
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import msgspec

from infersan import errors
from infersan.events import channel as shared
from infersan.events.channel import (
    ASKING,
    ASLEEP,
    CHECKED,
    HEARTBEAT,
    LENGTH,
    NEEDS_FENCES,
    RING_BYTES,
    USUAL_BYTES,
    WRITTEN,
    encode,
)
from infersan.events.process import PROCESS, Start

LATE = object()  # in place of an answer
STRICT_EXIT_CODE = 1
_TICK_SECONDS = 0.5
_BOOT_SECONDS = 60.0
_FLUSH_SECONDS = 8.0  # for which a checker may be silent while alerts leave
_CLOSE_SECONDS = 2.0
_LONGEST_BACKOFF = 10.0
# A wait this short is free. Longer ones may take this share of the time, on top of one whole limit.
_FREE_SECONDS, _SHARE = 0.002, 0.1
_pack, _now = LENGTH.pack, time.time_ns


class Channel:
    """A checker that dies, freezes or falls a whole ring behind is replaced. The new one is told
    again what was declared, and nothing of the steps in between."""

    _control: socket.socket
    _answers: "Connection[Any, Any]"

    def __init__(
        self,
        start: Callable[[str, int, str], Start],
        limit: float,
        log: logging.Logger,
        on_tick: Callable[[], None],
    ) -> None:
        """`start` is given the memory's address, the count of restarts and the last's reason."""
        name = f"infersan-{os.urandom(8).hex()}".encode()
        # Not `os.memfd_create`, which portable builds of Python lack.
        self._memory = ctypes.CDLL(None).memfd_create(name, 1)
        os.ftruncate(self._memory, shared.SIZE)
        self.words, self.counts, self.journal, self._ring = shared.attach(self._memory)
        # The first touch of a page costs more than an event does, so pay for it now.
        self._ring[: USUAL_BYTES : mmap.PAGESIZE] = bytes(USUAL_BYTES // mmap.PAGESIZE)
        self._address = f"/proc/{os.getpid()}/fd/{self._memory} {name.decode()}"
        # The host's other ranks tell by this lock that the process is alive.
        self._alive = os.open(f"/proc/self/fd/{self._memory}", os.O_RDONLY)
        fcntl.flock(self._alive, fcntl.LOCK_EX)

        self.restarts = self.written = 0
        self.on_stop: Callable[[], None] = lambda: None  # before `strict` ends the process
        self._mailings = 0  # how many of the checker's have reached `_mail`
        self._mail: defaultdict[int, list[Any]] = defaultdict(list)  # by source
        self._start, self._limit, self._log, self._on_tick = start, limit, log, on_tick
        self._standing: dict[object, tuple[int, object]] = {}
        self._room = self._lap = self._tickets = self._overdue = self._given_up = 0
        self._credit, self._credited = limit, time.monotonic()
        self._is_taking = self._is_closed = False
        self._why = ""  # the checker must be replaced
        self._is_up = threading.Event()
        # Reentrant because a signal handler may report while its thread is already in here.
        self._sending, self._asking, self._hearing = (threading.RLock() for _ in range(3))
        self._launcher: subprocess.Popen[bytes] | None = None

    @property
    def is_up(self) -> bool:
        return self._is_up.is_set()

    def open(self) -> None:
        self._spawn()
        self._thread = threading.Thread(target=self._supervise, name="infersan", daemon=True)
        self._thread.start()

    def send(self, source: int, event: object, ticket: int = 0) -> None:
        try:
            data = encode((source, _now(), ticket, event))
            frame = _pack(len(data)) + data
        except UnicodeEncodeError:
            data = shared.pickled((source, _now(), ticket, event))
            frame = _pack(len(data) | shared.PICKLED) + data
        size = len(frame)
        with self._sending:
            while self.written + size > self._room:
                if not self._make_room(size):
                    return
            # No call comes between these, so no signal handler that sends can either.
            start = self.written - self._lap
            self._ring[start : start + size] = frame
            self.written += size
            if NEEDS_FENCES:
                shared.fence()
            words = self.words
            words[WRITTEN] = self.written
        if words[ASLEEP]:
            self._wake()

    def urgency(self, position: int) -> int:
        """What the checker makes of the events up to a position."""
        if self.words[CHECKED] < position:
            return shared.BEHIND
        if NEEDS_FENCES:
            shared.fence()
        return self.words[shared.URGENCY]

    def declare(self, source: int, event: object, key: object = None) -> None:
        """Sends what every later checker must be told too. It replaces what had the same `key`."""
        with self._sending:
            self._standing[key or object()] = source, event
            self.send(source, event)

    def forget(self, sources: list[int]) -> None:
        with self._sending:
            self._standing = {k: its for k, its in self._standing.items() if its[0] not in sources}

    def ask(self, source: int, event: object, actions: object = None, patience: float = 0) -> Any:
        """Sends an event and returns its answer, or LATE. Meanwhile the checker may call the
        methods of `actions`. `patience` is for a wait that delays no step."""
        began = time.monotonic()
        self._credit = min(self._limit, self._credit + _SHARE * (began - self._credited))
        self._credited, allowed = began, patience or _FREE_SECONDS + self._credit
        # A checker that has let one such wait run out gets no other until it has caught up.
        is_behind = self.words[CHECKED] < (self._given_up if patience else self._overdue)
        answer, has_acted = LATE, False
        if (
            not (is_behind or self._is_closed)
            and self._is_up.wait(patience)
            and self._asking.acquire(timeout=max(0, began + allowed - time.monotonic()))
        ):
            try:
                self._tickets = self.words[ASKING] = ticket = self._tickets + 1
                self.send(source, event, ticket)
                self._wake()
                answer, has_acted = self._converse(ticket, actions, began + allowed)
            finally:
                self.words[ASKING] = 0
                self._asking.release()
        else:
            self.send(source, event)
        if self.words[shared.STOPPING]:
            self._stop()
        if answer is LATE and not is_behind and (patience or self.is_up):
            self._overdue = self.written
            self._given_up = self.written if patience else self._given_up
        if not patience and (answer is LATE or not has_acted):
            self._credited = now = time.monotonic()
            self._credit = max(0, self._credit - max(0, now - began - _FREE_SECONDS))
        return answer

    def take(self, source: int) -> list[Any]:
        """What the checker has mailed for a source, without waiting."""
        if self.words[shared.MAIL] != self._mailings:
            self._collect()
        return self._mail.pop(source, [])

    def _collect(self) -> None:
        if self._asking.acquire(blocking=False):
            try:
                self._converse(-1, None, 0)
            finally:
                self._asking.release()

    def replace(self, why: str) -> None:
        """Nothing more is sent to this checker. It checks what it has, and ends."""
        with self._sending:
            if self._is_taking:
                self._is_taking, self._room, self._why = False, 0, why
                self._is_up.clear()
                self.words[shared.RETIRED] = not self._is_closed
                with contextlib.suppress(OSError):
                    self._control.shutdown(socket.SHUT_WR)

    def hear(self) -> bool:
        """Logs what the checker has said. False once it has ended."""
        with self._hearing:
            while True:
                try:
                    message = self._control.recv(1 << 16, socket.MSG_DONTWAIT)
                except BlockingIOError:
                    return True
                except ConnectionResetError:  # it left a wake-up unread, and may have said more
                    continue
                if not message:
                    return False
                level, said = msgspec.msgpack.decode(message)
                if level:
                    self._log.log(level, "%s", said)
                elif self._is_taking:
                    self._is_up.set()

    def close(self) -> None:
        """Waits, briefly, for the checker's end. One that is still at work then ends by itself."""
        self._is_closed = True
        self.replace("")
        self._signal(signal.SIGCONT)
        self._thread.join(_CLOSE_SECONDS)

    def abandon(self) -> None:
        """In a forked child: the checker must still notice the end of its own process."""
        self._is_taking, self._is_closed, self._room = False, True, 0
        self._sending, self._asking, self._hearing = (threading.RLock() for _ in range(3))
        self.words = memoryview(bytearray(self.words.nbytes)).cast("Q")
        os.close(self._alive)
        self._control.close()
        self._answers.close()

    def _make_room(self, size: int) -> bool:
        """The length of a wrap always fits behind a frame."""
        if not self._is_taking:
            return False
        checked, lap, needed = self.words[CHECKED], self._lap, size + LENGTH.size
        free_until, end = checked + RING_BYTES, self.written - lap + needed
        has_room_behind = checked - lap >= USUAL_BYTES // 2 + needed
        wraps = end > (USUAL_BYTES if has_room_behind else RING_BYTES)
        if (lap + RING_BYTES if wraps else self.written) + needed > free_until:
            is_huge = 2 * size > RING_BYTES
            self.replace("an event was too large" if is_huge else "it had fallen too far behind")
            return False
        if wraps:
            LENGTH.pack_into(self._ring, self.written - lap, 0)
            self.written = self._lap = lap + RING_BYTES
        look_again = max(self._lap + USUAL_BYTES, self.written + needed)
        self._room = min(free_until, look_again) - LENGTH.size
        return True

    def _wake(self) -> None:
        self.words[ASLEEP] = 0
        with contextlib.suppress(OSError):
            self._control.send(b"!", socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)

    def _converse(self, ticket: int, actions: object, deadline: float) -> tuple[Any, bool]:
        has_acted = False
        while self._readable.poll(max(0, deadline - time.monotonic()) * 1000):
            try:
                kind, its, value = self._answers.recv()
                if kind == "mail":
                    self._mail[its] += value
                    self._mailings += 1
                elif its == ticket and kind == "answer":
                    return value, has_acted
                elif its == ticket:
                    # All the actions of a gate share one more limit, less the time that they take.
                    left = deadline - time.monotonic() if has_acted else self._limit
                    self._answers.send((ticket, *_call(actions, *value)))
                    has_acted, deadline = True, time.monotonic() + left
                    if left < 0:
                        break
            except (OSError, EOFError):
                self.replace("it had died")
                break
        return LATE, has_acted

    def _spawn(self) -> None:
        line, control = socket.socketpair(type=socket.SOCK_SEQPACKET)
        ours, answers = socket.socketpair()
        if self.restarts:
            self._control.close()
            self._answers.close()
        self._control = line
        bound = struct.pack("ll", *divmod(int(self._limit * 1e6), 10**6))
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):  # for a message that stops halfway
            ours.setsockopt(socket.SOL_SOCKET, option, bound)
        for end in (self._control, control, ours, answers):
            end.setblocking(True)  # whatever default the program has set
        self._answers, self._readable = Connection(ours.detach()), select.poll()
        self._readable.register(self._answers.fileno(), select.POLLIN)
        with self._sending:
            self.words[:] = memoryview(bytes(self.words.nbytes)).cast("Q")
            self.written = self._lap = self._room = self._overdue = self._given_up = 0
            self._mailings = 0
            self._is_taking = True
            self.send(PROCESS, self._start(self._address, self.restarts, self._why))
            for source, event in self._standing.values():
                self.send(source, event)
        descriptors = self._memory, control.fileno(), answers.fileno()
        paths = os.pathsep.join(os.path.abspath(path) for path in sys.path)
        # NumPy would start a thread for each core.
        added = {"PYTHONPATH": paths, "PYTHONSAFEPATH": "1", "OPENBLAS_NUM_THREADS": "1"}
        with control, answers:
            self._launcher = subprocess.Popen(
                [sys.executable, "-m", "infersan.checker", *map(str, (os.getpid(), *descriptors))],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                env=os.environ | added,
                start_new_session=True,
            )

    def _supervise(self) -> None:
        backoff = 0.0
        while True:
            began = time.monotonic()
            self._follow()
            if self.words[shared.STOPPING]:
                self._stop()
            if self.words[shared.FINISHED] and not self.words[shared.RETIRED]:
                return
            self.replace("it had died")
            # Even now, the first checker that is lost has a successor, to record the gap.
            if self._is_closed and self.restarts:
                return
            self._why = self._why or "it had died"
            self._log.warning("infersan: starting a new checker, because %s", self._why)
            is_repeat = self.restarts and time.monotonic() - began < _BOOT_SECONDS
            backoff = min(2 * backoff + 0.1, _LONGEST_BACKOFF) if is_repeat else 0
            time.sleep(backoff)
            with self._asking, self._hearing, contextlib.suppress(OSError):  # then try again
                self.restarts += 1
                self._spawn()
            if self._is_closed:
                self.replace("")

    def _follow(self) -> None:
        """Until the checker has ended. Ticks are counted, so a pause of both is no silence."""
        readable, words, seen, silence = select.poll(), self.words, (0, 0), 0.0
        readable.register(self._control, select.POLLIN)
        while self.hear():
            if readable.poll(_TICK_SECONDS * 1000):
                continue
            self._on_tick()
            self._collect()  # or a long message would block the checker of an idle process
            if self._launcher:
                self._launcher.poll()
            before, seen = seen, (words[HEARTBEAT], words[CHECKED])
            silence = silence + _TICK_SECONDS if seen == before else 0
            may_flush = words[ASKING] or words[shared.STOPPING] or self._is_closed
            longest = max(_FLUSH_SECONDS if may_flush else 2, 5 * self._limit)
            if silence > (longest if words[CHECKED] else _BOOT_SECONDS):
                self.replace("it had stopped answering")
                self._signal(signal.SIGKILL)
                # One that is stuck in the kernel may never end, but it will not run again.
                readable.poll(_TICK_SECONDS * 1000)
                return

    def _signal(self, number: int) -> None:
        """The launcher's group holds the checker, and keeps its number while the checker lives."""
        if self._launcher and self.hear():
            with contextlib.suppress(OSError):
                os.killpg(self._launcher.pid, number)

    def _stop(self) -> None:
        self.hear()
        with contextlib.suppress(Exception):
            self.on_stop()
        stop(self._log)


def stop(log: logging.Logger) -> None:
    """An exception would be caught by the engine, and cannot reach a thread that is stuck."""
    try:
        log.error("infersan: stopping, because INFERSAN=strict")
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
    finally:
        os._exit(STRICT_EXIT_CODE)


def _call(actions: object, name: str, arguments: tuple[Any, ...]) -> tuple[Any, str]:
    """The result, or what went wrong."""
    try:
        return getattr(actions, name)(*arguments), ""
    except Exception as error:
        return None, errors.describe(error)

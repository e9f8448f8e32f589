"""The checker's end of the channel from its engine's process."""

import fcntl
import logging
import os
import pickle
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

import msgspec

from infersan.events import channel as shared
from infersan.events.channel import ASKING, ASLEEP, CHECKED, LENGTH, PICKLED, RING_BYTES, WRITTEN

_LAST_SECONDS = 8.0  # that a checker may outlive its engine
_LONGEST_LINE = 15_000


class LateError(Exception):
    """The engine is no longer waiting."""


class ActionError(Exception):
    """An action raised in the engine's process. The text is the error's type and place."""


class Channel(logging.Handler):
    """As a handler, it has the engine log each line, in the engine's own format."""

    def __init__(self, memory: int, control: int, answers: int) -> None:
        super().__init__()
        self.words, self.counts, self.journal, self._ring = shared.attach(memory)
        self.ticket = 0  # of the event that is being checked
        # `select` takes only low numbers, and the engine's may be high. `poll` is too coarse.
        self._control = socket.socket(fileno=os.dup(control))
        os.close(control)
        self._answers = Connection(answers)
        self._decode = shared.decoder()
        self.is_out_of_time = False  # its engine ended a while ago
        # The kernel thaws a frozen checker when the engine's end of this socket closes.
        fcntl.fcntl(answers, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(answers, fcntl.F_SETSIG, signal.SIGCONT)
        fcntl.fcntl(answers, fcntl.F_SETFL, os.O_ASYNC)
        threading.Thread(target=self._end_with_engine, daemon=True).start()

    def ready(self) -> None:
        self._say(0, 0)

    def wait(self, seconds: float, *, is_idle: bool) -> None:
        """Only an idle checker is woken by each event."""
        words = self.words
        words[shared.HEARTBEAT] += 1
        words[ASLEEP] = is_idle
        if words[WRITTEN] == words[CHECKED]:
            select.select([self._control], [], [], seconds)
        words[ASLEEP] = 0

    def has_ended(self) -> bool:
        """Whether the engine will send no more."""
        try:
            while self._control.recv(16, socket.MSG_DONTWAIT):
                pass
        except OSError as error:
            return not isinstance(error, BlockingIOError)
        return True

    def frames(self) -> Iterator[shared.Frame]:
        """Those that are there now. Each counts as checked once the next is asked for. An error
        stands for an event that cannot be read."""
        words, ring = self.words, self._ring
        position, end = words[CHECKED], words[WRITTEN]
        if shared.NEEDS_FENCES:
            shared.fence()
        # The first is checked however late it is, since it opens the trace.
        while position < end and not (position and self.is_out_of_time):
            start = position % RING_BYTES
            (length,) = LENGTH.unpack_from(ring, start)
            if not length:
                position += RING_BYTES - start
                continue
            size, start = length & ~PICKLED, start + LENGTH.size
            data = ring[start : start + size]
            try:
                frame = self._decode(data, length >= PICKLED)
            except msgspec.ValidationError as error:  # the engine has changed a field's type
                load: Any = pickle.loads if length >= PICKLED else msgspec.msgpack.decode
                source, when, ticket, _ = load(data)
                frame = source, when, ticket, error
            yield frame
            if shared.NEEDS_FENCES:
                shared.fence()
            words[CHECKED] = position = position + LENGTH.size + size

    @property
    def is_waited_for(self) -> bool:
        return self.words[ASKING] == self.ticket != 0

    def answer(self, value: object) -> None:
        if self.is_waited_for:
            self._send("answer", self.ticket, value)

    def mail(self, source: int, items: list[Any]) -> None:
        self.words[shared.MAIL] += 1  # first, since a long message must be read to be sent
        self._send("mail", source, items)

    def act(self, name: str, *arguments: object) -> Any:
        self._send("action", self.ticket, (name, arguments))
        # The engine may have acted, and replied, just before it stopped waiting.
        while self.is_waited_for or self._answers.poll():
            self.words[shared.HEARTBEAT] += 1
            try:
                if not self._answers.poll(0.05):
                    continue
                ticket, result, error = self._answers.recv()
            except (OSError, EOFError):
                break
            if ticket == self.ticket:
                if error:
                    raise ActionError(error)
                return result
        raise LateError

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()[:_LONGEST_LINE].encode(errors="backslashreplace").decode()
        if not self._say(record.levelno, text) and record.levelno >= logging.WARNING:
            print(text, file=sys.stderr, flush=True)

    def _say(self, level: int, said: object) -> bool:
        try:
            self._control.send(msgspec.msgpack.encode((level, said)), socket.MSG_DONTWAIT)
        except OSError:
            return False
        return True

    def _send(self, *message: object) -> None:
        try:
            self._answers.send(message)
        except OSError:  # the engine has ended
            self.ticket = 0

    def _end_with_engine(self) -> None:
        """Even if the main thread is stuck in a file."""
        ended = select.poll()
        ended.register(self._control, select.POLLRDHUP)
        ended.poll()
        time.sleep(_LAST_SECONDS / 2)
        self.is_out_of_time = True
        time.sleep(_LAST_SECONDS / 2)
        os._exit(1)

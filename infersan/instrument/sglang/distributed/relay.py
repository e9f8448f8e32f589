"""Carries the mail between the checkers of a replica's ranks, and the sums of the ranks' weights.

SGLang's own messages only go from the first rank to the others, so these go through torch's store,
on a thread that no step waits for.
"""

import atexit
import multiprocessing.util
from collections import deque
from collections.abc import Callable

import torch.distributed as dist

from infersan.events.channel import decode, encode
from infersan.events.process import FIRST, Letter, PeerSchedulers
from infersan.events.reports import Reported
from infersan.instrument.collectives.store import StoreThread, own_connection
from infersan.instrument.recorder import Recorder
from infersan.instrument.torch.runs import default_store
from infersan.instrument.values.weight_patrol import RULES

_PERIOD_SECONDS = 0.05
_MOST_UNREAD = 256  # reports, here or in the store


class Relay:
    def __init__(self, recorder: Recorder, place: PeerSchedulers) -> None:
        self._recorder = recorder
        self._channel, self._source = recorder.channel, recorder.declare(place)
        store = own_connection(default_store())
        self._store = dist.PrefixStore(f"infersan/mail/{place.engine}", store)
        self._address, self._read, self._posted = place.address, 0, 0
        self._expects_mail = place.leads  # the others get only replies
        self._reports: deque[Reported] = deque()

    def start(self, on_report: Callable[[Reported], None]) -> None:
        """`on_report` is for the first rank, and is called on the thread."""
        self._on_report = on_report
        thread = StoreThread(self._carry, _PERIOD_SECONDS)
        atexit.register(thread.close)
        multiprocessing.util.Finalize(None, thread.close, exitpriority=0)  # a forked child's end

    def report(self, reported: Reported) -> None:
        """To the first rank, which alone can fail each request and knows whom it has served."""
        if len(self._reports) < _MOST_UNREAD:
            self._reports.append(reported)
        else:
            self._recorder.missed(RULES, "a rank's sums do not reach the first rank")

    def _carry(self) -> None:
        store = self._store
        for letter in self._channel.take(self._source):
            self._post(letter.to, letter)
            self._expects_mail = True
        while self._reports and not store.check([f"{FIRST}/{self._posted - _MOST_UNREAD}"]):
            self._posted = self._post(FIRST, self._reports.popleft())
        while self._expects_mail and store.check([key := f"{self._address}/{self._read + 1}"]):
            mail = decode(store.get(key), Letter | Reported)
            if isinstance(mail, Reported):
                self._on_report(mail)
            else:
                self._channel.send(self._source, mail)
            self._read += 1
            store.delete_key(key)

    def _post(self, to: int, mail: Letter | Reported) -> int:
        data = encode(mail)
        number: int = self._store.add(str(to), 1)
        self._store.set(f"{to}/{number}", data)
        return number

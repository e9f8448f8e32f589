"""Carries the mail between the checkers of a replica's ranks.

SGLang's own messages only go from the first rank to the others, so these go through torch's store,
on a thread that no step waits for.
"""

import atexit
import multiprocessing.util

import torch.distributed as dist

from infersan.events.channel import decode, encode
from infersan.events.process import Letter, PeerSchedulers
from infersan.instrument.collectives.store import StoreThread, own_connection
from infersan.instrument.recorder import Recorder
from infersan.instrument.torch.runs import default_store

_PERIOD_SECONDS = 0.05


class Relay:
    def __init__(self, recorder: Recorder, place: PeerSchedulers) -> None:
        self._channel, self._source = recorder.channel, recorder.declare(place)
        store = own_connection(default_store())
        self._store = dist.PrefixStore(f"infersan/mail/{place.engine}", store)
        self._address, self._read = place.address, 0
        self._expects_mail = place.leads  # the others get only replies
        thread = StoreThread(self._carry, _PERIOD_SECONDS)
        atexit.register(thread.close)
        multiprocessing.util.Finalize(None, thread.close, exitpriority=0)  # a forked child's end

    def _carry(self) -> None:
        store = self._store
        for letter in self._channel.take(self._source):
            store.set(f"{letter.to}/{store.add(str(letter.to), 1)}", encode(letter))
            self._expects_mail = True
        while self._expects_mail and store.check([key := f"{self._address}/{self._read + 1}"]):
            self._channel.send(self._source, decode(store.get(key), Letter))
            self._read += 1
            store.delete_key(key)

"""A server with no engine: made-up steps go through a real recorder to a real checker.

`python -m tests.unit.server PROGRAM FOLDER ARGUMENT` runs one of the functions at the end, for a
test that needs a process of its own.
"""

import json
import logging
import os
import signal
import sys
import time
from pathlib import Path

from infersan.events import CacheGroup, Delivered
from infersan.events.channel import HEARTBEAT, RING_BYTES
from infersan.events.process import PROCESS, Gaps
from infersan.events.reports import Sampled
from infersan.instrument import recorder as recorder_module
from infersan.instrument.links import SchedulerLink
from infersan.instrument.recorder import Recorder
from infersan.settings import Mode, Settings
from infersan.trace.reader import read
from tests.unit.schedules import Scheduler

WAIT = 0.2


def until(condition, seconds=15):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return value


def status(pid):
    """The fields of /proc/PID/stat from the state on, or none for a process that has ended."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return []
    return [] if fields[0] == "Z" else fields


def freeze(pid):
    os.kill(pid, signal.SIGSTOP)
    until(lambda: status(pid)[0] == "T")


def start(folder, mode="report", wait=WAIT, **settings):
    chosen = Settings(Mode(mode), Path(folder), wait_seconds=wait, **settings)
    return Recorder(chosen, "run", {}, logging.getLogger("server")).open("engine core")


def checker_of(recorder):
    assert recorder.sync()
    (run,) = read(recorder.settings.directory, patience=0)
    mark = f"/proc/{os.getpid()}/fd/{recorder.channel._memory} "
    return [p.info["checker"] for p in run.processes if p.info["journal"].startswith(mark)][-1]


class Server:
    """Passes its gates as a scheduler's hooks do, and notes the actions that it is ordered."""

    def __init__(self, recorder):
        self.recorder, self.traffic = recorder, Scheduler(CacheGroup("full", 4), 1)
        self.link = SchedulerLink(recorder, 0, self.traffic.layout, self, [], relayed=True)
        self.steps, self.open, self.done = 0, set(), []

    def serve(self, steps):
        for _ in range(steps):
            self.step(*self.traffic.step()[:2])

    def step(self, schedule, tokens, reports=None):
        link = self.link
        if link.gates:
            link.pass_gate()
        schedule.step = self.steps = self.steps + 1
        self.open -= {*(schedule.batch_update.finished if schedule.batch_update else ())}
        self.open |= {*schedule.counts}
        link.send(schedule)
        link.due = link.channel.written
        sampled = Sampled(self.steps, [*schedule.counts], tokens, reports)
        link.gate(sampled) if link.waits else link.send(sampled)
        sent = zip(schedule.counts, tokens, strict=True)
        link.send(Delivered(self.steps, [(request, its, None) for request, its in sent if its]))

    def free_a_block_in_use(self):
        while True:
            schedule, tokens, _ = self.traffic.step()
            # A block that one step both grants and frees may have been freed first.
            rows = (r for r in self.traffic.running if r.id in schedule.running)
            if holders := [r for r in rows if r.table[-1] not in schedule.journal.granted]:
                schedule.journal.freed.append(holders[-1].table[-1])
            self.step(schedule, tokens)
            if holders:
                return holders[-1].id

    def open_requests(self):
        return self.open

    def mend_pool(self):
        self.done.append("mend_pool")

    def holds(self, request, blocks):
        return True

    def recompute(self, retries):
        self.done += [("recompute", retry.request) for retry in retries]
        return []

    def fail(self, request):
        self.open.discard(request)
        self.done.append(("fail", request))

    def evict(self, blocks):
        return len(blocks)


def say(**facts):
    print(json.dumps(facts), flush=True)


def starve(recorder, pid):
    freeze(pid)
    for _ in range(33):
        recorder.channel.words[HEARTBEAT] += 1  # or a slow flood would pass for its silence
        recorder.channel.send(PROCESS, Gaps([], "x" * (RING_BYTES // 32), False))
    os.kill(pid, signal.SIGCONT)


def mishaps(folder, mode):
    """Serves through each, says how that went, and on a word from the test, meets a fault."""
    server = Server(recorder := start(folder, mode))
    channel = recorder.channel
    for mishap in (
        lambda pid: os.kill(pid, signal.SIGKILL),
        freeze,
        lambda pid: starve(recorder, pid),
    ):
        pid, restarts = checker_of(recorder), channel.restarts
        server.serve(30)
        mishap(pid)
        began, times = time.monotonic(), []
        while channel.restarts == restarts or not channel.is_up:
            before = time.monotonic()
            server.serve(1)
            times.append(time.monotonic() - before)
            time.sleep(0.01)
        seconds = time.monotonic() - began
        server.serve(100)
        say(old=pid, new=checker_of(recorder), seconds=seconds, times=times)
    input()
    say(victim=server.free_a_block_in_use())
    recorder.sync()
    server.link.gate()
    say(done=server.done)


SLOW_DISK = "import os, time; os.pwrite = lambda *a, own=os.pwrite: time.sleep(0.005) or own(*a)"


def ending(folder, how):
    if "slow" in how:
        Path(folder, "sitecustomize.py").write_text(SLOW_DISK)
        sys.path.insert(0, folder)  # which the checker is given
    server = Server(recorder := start(folder))
    pid, child = checker_of(recorder), 0
    if "frozen" in how:
        freeze(pid)
    server.serve(1000 if "slow" in how else 50)
    if "forked" in how and not (child := os.fork()):
        server.serve(5)  # on its parent's link, which must take nothing from it
        sys.stdin.read()
        os._exit(0)
    say(checker=pid, child=child)
    if "together" in how:
        os.kill(pid, signal.SIGKILL)
    if "killed" in how:
        os.kill(os.getpid(), signal.SIGKILL)


def hung(folder, patience):
    recorder_module._PATIENCE_SECONDS = float(patience)
    began = time.monotonic()
    server = Server(recorder := start(folder, "contain"))
    recorder.outlive_children(is_first=True)
    is_answered = recorder.sync()
    ready = time.monotonic()
    server.serve(200)
    say(is_answered=is_answered, start_up=ready - began, serving=time.monotonic() - ready)
    recorder.flush()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])

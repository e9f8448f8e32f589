"""python -m infersan.checker ENGINE_PID MEMORY CONTROL ANSWERS, as an engine starts it."""

import os
import signal
import sys

if __name__ == "__main__":
    # It ends when its engine has, and not before: a signal to the whole server, or an engine that
    # kills its children, must leave it time to write the evidence.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    if os.fork():
        os._exit(0)
    if len(os.sched_getaffinity(0)) == 1:  # the engine's thread is pinned, and needs its core
        os.sched_setaffinity(0, range(os.cpu_count() or 1))

    from infersan.checker.channel import Channel

    channel = Channel(*map(int, sys.argv[2:]))

    from infersan.checker.process import Checker

    Checker(channel).run()
    os._exit(0)  # whatever an exporter's threads are still waiting for

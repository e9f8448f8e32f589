"""What a violation costs the thread that found it, while the receiver never answers.

python -m benchmarks.announce
"""

import logging
import socket
import statistics
import time

from infersan.dashboards.alerts.announcer import Announcer
from infersan.settings import ALERT_FORMATS
from tests.unit.traces import violation

CALLS = 20_000


def main() -> None:
    logging.disable()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/"
        for form in ALERT_FORMATS:
            announcer = Announcer(url, logging.getLogger(), format=form)
            times = []
            for number in range(CALLS):
                found = violation(str(number), requests=[str(number)])
                start = time.perf_counter()
                announcer.announce(found)
                times.append((time.perf_counter() - start) * 1e6)
            percentiles = statistics.quantiles(times, n=100)
            print(f"{form}: median {percentiles[49]:.0f} us, 99th {percentiles[98]:.0f} us")


if __name__ == "__main__":
    main()

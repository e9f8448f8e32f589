"""A real Ray cluster of one node, on a host with only loopback, that knows nothing of infersan."""

import contextlib
import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from lab.engines import environments, hosts
from lab.engines.processes import end_group

_PORT = 6379
_READY = "Ray runtime started"


@contextlib.contextmanager
def cluster(log: Path, env: Mapping[str, str], timeout: float = 300) -> Iterator[dict[str, str]]:
    """Yields the variables with which a server joins it. The calling thread is on its host.

    The actors inherit `env`, and no INFERSAN variable.
    """
    paths = [environments.ray(), Path(__file__).with_name("ray_site"), os.environ.get("PYTHONPATH")]
    shared = {
        "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or it finds its address by a public route
    }
    # Not under pytest's folder, whose path is too long for a Unix socket.
    with hosts.alone() as host, host.entered(), tempfile.TemporaryDirectory(prefix="ray") as home:
        # Without this file Ray asks the clouds' metadata services where it is, statistics or not.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        token = Path(home, "token")
        token.write_text(secrets.token_hex(32))
        shared["RAY_AUTH_TOKEN_PATH"] = str(token)
        inherited = {
            name: value
            for name, value in os.environ.items()
            if "INFERSAN" not in name and name != "CUDA_VISIBLE_DEVICES"
        }
        command = [
            *(sys.executable, "-m", "ray.scripts.scripts", "start", "--head", "--block"),
            *("--node-ip-address=127.0.0.1", f"--port={_PORT}", f"--temp-dir={home}"),
            *("--num-cpus=1", "--num-gpus=2", f"--object-store-memory={200 << 20}"),
            *("--include-dashboard=false", "--no-monitor", "--disable-usage-stats"),
        ]
        with log.open("wb") as file:
            head = subprocess.Popen(
                command,
                env={**inherited, **shared, **env, "HOME": home, "PYTHONUNBUFFERED": "1"},
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        try:
            deadline = time.monotonic() + timeout
            while _READY not in (said := log.read_text(errors="replace")):
                if head.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"Ray did not start; {log} ends:\n{said[-4000:]}")
                time.sleep(0.2)
            yield {**shared, "RAY_ADDRESS": f"127.0.0.1:{_PORT}"}
        finally:
            head.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                head.wait(20)
            head.kill()
            head.wait()
            end_group(head.pid)

"""The entry point that vLLM calls in each of its processes."""

import logging
import os
import time

from infersan import settings as settings_module
from infersan.settings import Mode, Settings

_registered = False


def register() -> None:
    """With INFERSAN off, patches nothing and imports no more of infersan.

    Raises SettingsError for a wrong value, which stops the engine's start-up.
    """
    global _registered
    if _registered:
        return
    settings = settings_module.read()
    log = logging.getLogger("vllm.infersan")  # so that lines take the engine's format and level
    is_first = not os.environ.get("INFERSAN_RUN")
    for warning in settings.warnings if is_first else ():
        log.warning("infersan: %s", warning)
    if settings.mode is not Mode.OFF:
        _registered = True
        _start(settings, log, is_first)


def _start(settings: Settings, log: logging.Logger, is_first: bool) -> None:
    from infersan import fixes
    from infersan.instrument import vllm as instrument
    from infersan.monitor.process import Monitor

    if is_first:
        stamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime())
        os.environ["INFERSAN_RUN"] = f"{stamp}-{os.urandom(3).hex()}"
        os.environ["INFERSAN_DIR"] = str(settings.directory)  # a child may start elsewhere
    monitor = Monitor(settings, os.environ["INFERSAN_RUN"], instrument.describe(), log)
    if settings.mode is Mode.STRICT:
        monitor.fail_at_exit_if_stopped()
    fixes.install(settings.fixes, monitor.fix_state)
    instrument.install(monitor)

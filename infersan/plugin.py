"""The entry points: those that an engine calls in each of its processes, and a plain program's."""

import logging
import os
import sys
import time
import warnings
from typing import Any

from infersan import catalog, errors
from infersan import settings as settings_module
from infersan.settings import Mode, Settings

_attached: dict[str, Any] = {}  # the recorder, by who asked for it
# vLLM's --otlp-traces-endpoint overwrites the user's variable for the processes that it starts.
_USERS_ENDPOINT = "_INFERSAN_TRACES_ENDPOINT"
_CHECK_SECONDS = 10.0
RUN_TAG = "_INFERSAN_RUN_TAG"  # ends the id of a new run, for the pytest plugin to know its own


def register() -> None:
    """With INFERSAN off, patches nothing and imports no more of infersan.

    Raises SettingsError for a wrong value, which stops the engine's start-up.
    """
    # The logger's name gives our lines the engine's format and level.
    _once(logging.getLogger("vllm.infersan"), "vllm")
    if not _attached:
        _leave_front_end_alone()


def _leave_front_end_alone() -> None:
    """With VLLM_USE_RUST_FRONTEND=auto, vLLM falls back to Python for any installed plugin that is
    not on this list. One that is switched off must not change what serves."""
    selection = sys.modules.get("vllm.entrypoints.launchers.frontend_selection")
    name = "_FRONTEND_NEUTRAL_GENERAL_PLUGINS"
    if isinstance(neutral := getattr(selection, name, None), frozenset):
        setattr(selection, name, neutral | {("infersan", "infersan")})


def register_sglang() -> None:
    """The same for SGLang, which only logs a plugin's exception: a wrong value exits instead."""
    try:
        _once(logging.getLogger("sglang.infersan"), "sglang")
    except settings_module.SettingsError as error:
        raise SystemExit(f"infersan: {error}") from None


def attach() -> None:
    """Follows this process's `torch.distributed` collectives, if INFERSAN is on.

    Call it at the same point on every rank, before or after `init_process_group`. Raises
    ValueError if an INFERSAN variable has a wrong value. An engine's processes need no such call.
    """
    _once(logging.getLogger("infersan"), "torch")


def check(llm: Any) -> list[dict[str, Any]]:
    """For vLLM's offline `LLM` or `LLMEngine`: makes one round of each patrol, waits for the
    checkers, and returns the run's violations so far, as `infersan report --json` lists them.

    With INFERSAN off, it warns that nothing was checked and returns an empty list. Raises
    TimeoutError if a checker does not catch up, and TraceError if the run has no trace to read.
    """
    engine = getattr(llm, "llm_engine", llm)
    if not (hasattr(engine, "engine_core") and hasattr(engine, "step")):
        raise TypeError(f"infersan.check takes vLLM's LLM or LLMEngine, not {type(llm).__name__}")
    if (recorder := _attached.get("vllm")) is None:
        warnings.warn("infersan.check: INFERSAN is off, so nothing was checked", stacklevel=2)
        return []
    from infersan.dashboards.text import as_json
    from infersan.instrument.vllm.patrols import CHECK
    from infersan.trace.reader import read

    if not all(engine.collective_rpc(CHECK)) or (recorder.is_open and not recorder.sync()):
        raise TimeoutError("infersan.check: a checker did not catch up in time")
    runs = read(recorder.settings.directory / recorder.run, patience=_CHECK_SECONDS)
    return [as_json(violation) for run in runs for violation in run.violations]


def sync() -> None:
    """Waits for this process's checker, if it has one."""
    for recorder in set(_attached.values()):
        recorder.sync()


def _once(log: logging.Logger, engine: str) -> None:
    if _attached.keys() & {"vllm", "sglang", engine}:  # an engine's hooks include a program's
        return
    settings = settings_module.read()
    is_first = not os.environ.get("INFERSAN_RUN")
    for warning in settings.warnings if is_first else ():
        log.warning("infersan: %s", warning)
    if settings.mode is Mode.OFF:
        return
    try:
        _start(settings, log, is_first, engine)
    except Exception as error:  # it would stop the engine's start-up
        if recorder := _attached.get(engine):
            recorder.broke("the installation of hooks", error, catalog.RULES)
        else:
            log.error("infersan: nothing is checked after an internal %s", errors.describe(error))
            if settings.mode is Mode.STRICT:
                raise SystemExit("infersan: stopping, because INFERSAN=strict") from None


def _start(settings: Settings, log: logging.Logger, is_first: bool, engine: str) -> None:
    from infersan.fixes import installation, interventions
    from infersan.instrument import afd, releases, sglang, torch, vllm
    from infersan.instrument.hooks import Guard
    from infersan.instrument.recorder import Recorder
    from infersan.instrument.vllm import tracing

    if is_first:
        started = time.strftime("%Y%m%d-%H%M%S", time.gmtime())
        os.environ["INFERSAN_RUN"] = f"{started}-{os.urandom(3).hex()}{os.getenv(RUN_TAG, '')}"
        os.environ["INFERSAN_DIR"] = str(settings.directory)  # a child may start elsewhere
    hooks = {"vllm": vllm, "sglang": sglang, "torch": torch}[engine]
    version = releases.installed(engine)
    if recorder := _attached.get("torch"):  # the program went on to start an engine
        torch.stand_down()
    else:
        described = {"engine": engine, "engine_version": version}
        recorder = Recorder(settings, os.environ["INFERSAN_RUN"], described, log)
        recorder.outlive_children(is_first=is_first)
    _attached[engine] = recorder
    Guard(recorder, "the OpenTelemetry export", [])(_export, recorder)
    if settings.stall_seconds >= settings_module.NEVER:
        recorder.not_covered(["step.progress", "collective.stall"], "INFERSAN_STALL_SECONDS is off")
    interventions.record_with(recorder)
    installation.install(settings.fixes, recorder.fix_state, engine)
    releases.vet(recorder, engine, version)
    hooks.install(recorder)
    if engine == "vllm" and recorder.otel:
        vllm.pass_to_ray("OTEL_", _USERS_ENDPOINT)
        if recorder.otel.traces:
            tracing.install(recorder)
    if engine != "sglang" and len(_attached) == 1:
        afd.install(recorder)


def _export(recorder: Any) -> None:
    """Has the checker export to OpenTelemetry, if the user's OTEL_* variables ask for it."""
    from infersan.dashboards.otel import config as otel

    is_first = _USERS_ENDPOINT not in os.environ
    endpoint = os.environ.setdefault(_USERS_ENDPOINT, os.environ.get(otel.TRACES_ENDPOINT, ""))
    recorder.otel, remarks = otel.read({**os.environ, otel.TRACES_ENDPOINT: endpoint})
    for warning in remarks if is_first else ():
        recorder.log.warning("infersan: %s", warning)

"""The releases of each engine that the hooks are tested on, and what is done on others."""

import dataclasses
import re
from importlib import metadata

from infersan import errors
from infersan.instrument.recorder import Recorder
from infersan.settings import Mode

TESTED = {"vllm": ((0, 30), (0, 36)), "sglang": ((1, 0), (1, 0))}


def installed(engine: str) -> str:
    try:
        return metadata.version(engine)
    except metadata.PackageNotFoundError:
        return "unknown"


def is_tested(engine: str, version: str) -> bool:
    """A development build is numbered after the last release, and has the next one's changes."""
    oldest, newest = TESTED[engine]
    release = tuple(map(int, re.findall("[0-9]+", version)[:2]))
    return oldest <= release <= newest and ".dev" not in version


def span(engine: str) -> str:
    return " to ".join("{}.{}".format(*each) for each in dict.fromkeys(TESTED[engine]))


def vet(recorder: Recorder, engine: str, version: str) -> None:
    """Call before the hooks go on. They go on all the same, but act only where that is known to
    work: elsewhere `contain` becomes `report`."""
    if engine not in TESTED:
        return
    if not is_tested(engine, version):
        reason = f"{engine} {version} is outside the tested releases, {span(engine)}"
        recorder.not_covered(["engine"], reason)
    if recorder.settings.mode is not Mode.CONTAIN:
        if not _is_known(engine, version):
            recorder.doubt = (
                f"{engine} {version} is not a tested release. Only a start with INFERSAN=contain "
                "finds out whether it can be made to act"
            )
    elif doubt := _doubt(engine, version):
        recorder.doubt = f"on {engine} {version}, faults are only reported: {doubt}"
        recorder.settings = dataclasses.replace(recorder.settings, mode=Mode.REPORT)
        recorder.missed(["contain"], recorder.doubt)


def _is_known(engine: str, version: str) -> bool:
    """The tests run on the first release of each of vLLM's series."""
    is_first = re.fullmatch(r"\d+\.\d+\.0(\+.*)?", version)
    return is_tested(engine, version) and bool(is_first or engine != "vllm")


def _doubt(engine: str, version: str) -> str:
    if _is_known(engine, version):
        return ""
    if engine != "vllm":
        return "there is no self-test for this engine"
    try:
        from infersan.instrument.vllm import selftest
    except Exception as error:
        return f"the self-test could not start: {errors.describe(error)}"
    failed = (f"the self-test of {what} failed: {why}" for what, why in selftest.run() if why)
    return next(failed, "")

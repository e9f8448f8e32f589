"""What can go wrong around infersan, and in it. Call these inside `isolated`."""

import contextlib
import ctypes
import gc
import io
import logging
import os
import pkgutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType

_CLONE_NEWNS = 0x20000


def mounting_obstacle() -> str:
    """Why `small_disk` cannot work here, if it cannot."""
    if os.geteuid() != 0:
        return "mounting a file system needs root"
    try:
        subprocess.run(["unshare", "--mount", "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        return "`unshare --mount` is missing or not allowed"
    return ""


def small_disk(folder: Path, size: str, *options: str) -> None:
    """Mounts a tmpfs that only this process and its children see, and that ends with them."""
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNS):
        raise OSError(ctypes.get_errno(), "unshare failed")
    folder.mkdir(exist_ok=True)
    flags = ",".join([f"size={size}", *options])
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", flags, "tmpfs", folder], check=True)


def fill(disk: Path) -> None:
    """Uses up a `small_disk`."""
    assert disk.is_mount()
    with contextlib.suppress(OSError), (disk / "filler").open("ab", buffering=0) as file:
        while file.write(bytes(1 << 20)):
            pass
    assert os.statvfs(disk).f_bavail == 0


def capture_log() -> io.StringIO:
    """infersan's lines in a vLLM process. A handler would not outlast vLLM's logging set-up."""
    text = io.StringIO()
    logging.getLogger("vllm.infersan").handle = logging.StreamHandler(text).handle
    return text


def rename(old: str) -> None:
    """As a new release would: in every class and every caller that vLLM has imported."""
    new = f"{old}_v2"

    def recode(code: CodeType) -> CodeType:
        names = tuple(new if name == old else name for name in code.co_names)
        constants = tuple(
            recode(each)
            if isinstance(each, CodeType)
            else new
            if type(each) is str and each == old
            else each
            for each in code.co_consts
        )
        return code.replace(co_names=names, co_consts=constants)

    gc.unfreeze()
    for found in gc.get_objects():
        if type(found) is FunctionType and str(found.__globals__.get("__name__")).startswith(
            "vllm."
        ):
            found.__code__ = recode(found.__code__)
        is_class = issubclass(type(found), type) and old in vars(found)
        if is_class and str(found.__module__).startswith("vllm."):
            setattr(found, new, vars(found)[old])
            delattr(found, old)


def sabotage(target: str) -> None:
    """From now on, infersan's `module:Class.method` raises, through any reference to it."""
    function = pkgutil.resolve_name(target)
    function = getattr(function, "fget", None) or getattr(function, "__func__", function)
    cells = ", ".join(f"cell{n}" for n in range(len(function.__code__.co_freevars)))
    scope: dict[str, FunctionType] = {}
    body = f"  raise ValueError('a prompt')\n  [{cells}]"
    exec(f"def make({cells}):\n def broken(*args, **kwargs):\n{body}\n return broken", scope)
    function.__code__ = scope["make"](*range(len(function.__code__.co_freevars))).__code__


@contextlib.contextmanager
def functions_called() -> Iterator[set[str]]:
    """infersan's methods and top-level functions that this thread calls, named for `sabotage`."""
    called: set[str] = set()

    def note(frame, event, _) -> None:
        module, name = frame.f_globals.get("__name__") or "", frame.f_code.co_qualname
        if event == "call" and module.startswith("infersan.") and "<" not in name:
            called.add(f"{module}:{name}")

    sys.setprofile(note)
    try:
        yield called
    finally:
        sys.setprofile(None)

"""What can go wrong around infersan, and in it. Call these inside `isolated`."""

import contextlib
import ctypes
import gc
import importlib
import io
import logging
import os
import pkgutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FrameType, FunctionType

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
    log = logging.getLogger("vllm.infersan")
    log.setLevel(logging.INFO)
    log.handle = logging.StreamHandler(text).handle
    return text


def rename(old: str) -> None:
    """As a new release would: in every class and every caller that vLLM has imported."""
    new = f"{old}_v2"

    def recode(code: CodeType) -> CodeType:
        names = tuple(new if name == old else name for name in code.co_names)
        constants = tuple(recode(c) if type(c) is CodeType else c for c in code.co_consts)
        return code.replace(co_names=names, co_consts=constants)

    def mentions(code: CodeType) -> bool:
        inner = (each for each in code.co_consts if type(each) is CodeType)
        return old in code.co_names or any(map(mentions, inner))

    def is_vllm(module: object) -> bool:
        return str(module).startswith("vllm.")

    importlib.import_module("vllm.v1.core.sched.async_scheduler")  # 0.30 imports it only on use
    gc.unfreeze()
    for found in gc.get_objects():
        if type(found) is FunctionType:
            if is_vllm(found.__globals__.get("__name__")) and mentions(found.__code__):
                found.__code__ = recode(found.__code__)
        elif issubclass(type(found), type) and old in vars(found) and is_vllm(found.__module__):
            setattr(found, new, vars(found)[old])
            delattr(found, old)
    gc.freeze()


def sabotage(target: str) -> None:
    """From now on, infersan's `module:Class.method` raises, through any reference to it."""
    function = pkgutil.resolve_name(target)
    function = getattr(function, "fget", None) or getattr(function, "__func__", function)
    cells = ", ".join(f"cell{n}" for n in range(len(function.__code__.co_freevars)))
    scope: dict[str, FunctionType] = {}
    body = f"  raise ValueError('a prompt')\n  [{cells}]"
    exec(f"def make({cells}):\n def broken(*args, **kwargs):\n{body}\n return broken", scope)
    function.__code__ = scope["make"](*range(len(function.__code__.co_freevars))).__code__


def sabotage_checker(target: str) -> None:
    """The same in every checker that this process starts from now on, which gets its `sys.path`."""
    folder = tempfile.mkdtemp(prefix="infersan-lab-")
    start = f"from lab.faults import mishaps; mishaps.sabotage({target!r})"
    Path(folder, "sitecustomize.py").write_text(
        f"import sys\nif 'infersan.checker' in sys.orig_argv:\n    {start}\n"
    )
    sys.path.insert(0, folder)


def broken_identity() -> None:
    """For LAB_FAULT: `kv.identity` raises at the first cache hit."""
    sabotage_checker("infersan.invariants.kv.identity:KvIdentity.on_hit")


def broken_spread() -> None:
    """For LAB_FAULT: SGLang's first rank raises when it is to tell the others of a mode."""
    sabotage("infersan.instrument.sglang.scheduler.containment:SchedulerActions.spread")


@contextlib.contextmanager
def outermost_calls() -> Iterator[set[str]]:
    """The functions, named for `sabotage`, through which this thread enters infersan.

    An error in anything that one of them calls takes the same way out. Closures, wrappers and
    functions that catch errors are the boundary itself, so what they call is listed instead.
    """
    called: set[str] = set()

    def is_ours(frame: FrameType) -> bool:
        return str(frame.f_globals.get("__name__")).startswith("infersan.")

    def is_boundary(code: CodeType) -> bool:
        catches, wraps = "Exception" in code.co_names, "call" in code.co_varnames
        return catches or wraps or "<" in code.co_qualname or code.co_name == "register"

    def note(frame: FrameType, event: str, _: object) -> None:
        code = frame.f_code
        if event != "call" or not is_ours(frame) or is_boundary(code):
            return
        caller = frame.f_back
        while is_ours(caller) and is_boundary(caller.f_code):
            caller = caller.f_back
        is_import = str(caller.f_globals.get("__name__")).startswith(("importlib", "dataclasses"))
        if not (is_ours(caller) or is_import):
            called.add(f"{frame.f_globals['__name__']}:{code.co_qualname}")

    sys.setprofile(note)
    try:
        yield called
    finally:
        sys.setprofile(None)

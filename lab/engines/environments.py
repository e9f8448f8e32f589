"""Builds the Python environments that the scripts run in. Standard library only.

An engine is four cached layers, so that a second version or a second clone costs little: the
dependencies, NIXL, one vLLM wheel or SGLang's, and a thin virtual environment that joins them to a
checkout.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from collections.abc import Sequence
from pathlib import Path

from lab.cache import CHECKOUT, cached, progress, root

ENGINES = {f"vllm-0.{minor}": f"0.{minor}.0" for minor in range(30, 37)}
SGLANG = "sglang-1.0"

_NIXL = ("nixl==1.5.2", "nixl-cu12==1.5.2")
_RAY = ("ray==2.61.0", "msgpack==1.1.2")
# 0.5.7 lacks the module that vLLM's LMCacheConnectorV1 imports.
_LMCACHE = ("lmcache==0.5.6", "aiofile==3.9.0", "aiofiles==25.1.0", "caio==0.9.24")
_MOONCAKE = ("mooncake-transfer-engine-non-cuda==0.3.13.post1",)
_XDIST = ("pytest-xdist==3.9.0", "execnet==2.1.2")
_PYTHON = f"{sys.base_prefix} {sys.version}"
_REQUIRED = {"VLLM_TARGET_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
_SHARED = {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "UCX_TLS": "tcp,self",
    "UCX_NET_DEVICES": "lo",
}
_SGLANG_REQUIRED = {"SGLANG_USE_CPU_ENGINE": "1", "CUDA_VISIBLE_DEVICES": ""}
_SGLANG_DEFAULTS = {
    **_SHARED,
    "SGLANG_HOST_IP": "127.0.0.1",  # or it finds one by asking for the route to a public server
    "TORCHDYNAMO_DISABLE": "1",  # or its first step under tensor parallelism builds C++ for 30 s
}
_DEFAULTS = {
    **_SHARED,
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}


class SetupError(Exception):
    """An environment could not be built; the message is for the person at the terminal."""


def engine(name: str) -> dict[str, str]:
    """Returns the caller's environment variables, changed to run the named engine."""
    if name not in (*ENGINES, SGLANG):
        raise SetupError(f"unknown engine {name!r}; choose from {', '.join([*ENGINES, SGLANG])}")
    _require_python()
    dependencies = _dependencies()
    if name == SGLANG:
        wheels = _sglang(dependencies), _nixl(dependencies)
        variables = _activated(_joined(name, dependencies, wheels))
        return {**_SGLANG_DEFAULTS, **variables, **_SGLANG_REQUIRED}
    wheels = _wheel(ENGINES[name], dependencies), _nixl(dependencies)
    variables = _activated(_joined(name, dependencies, wheels))
    return {"VLLM_CACHE_ROOT": str(root() / f"{name}-state"), **_DEFAULTS, **variables, **_REQUIRED}


def tools() -> dict[str, str]:
    """Returns the caller's environment variables, changed to run the linters and unit tests."""
    _require_python()
    requirements = CHECKOUT / "lab" / "requirements-tools.txt"

    def build(folder: Path) -> None:
        progress("installing the linters and pytest (once)")
        _create(folder)
        _pip(folder, "-r", requirements)

    return _activated(cached("tools", [_PYTHON, *_pins(requirements)], build))


def ray() -> Path:
    """Returns a folder for `PYTHONPATH`. No engine has Ray unless a test asks for it here."""
    return _extra("ray", _RAY)


def lmcache() -> Path:
    """Returns a folder for `sys.path`. See `lab.connectors.lmcache_on_cpu`."""
    return _extra("lmcache", _LMCACHE)


def mooncake() -> Path:
    """Returns a folder for `sys.path`. It needs the system's libibverbs, even over TCP."""
    return _extra("mooncake", _MOONCAKE)


def xdist() -> Path:
    """Returns a folder for `PYTHONPATH`, with pytest-xdist."""
    return _extra("xdist", _XDIST)


def _extra(name: str, pins: Sequence[str]) -> Path:
    """The rest of what the packages need is among the engines' dependencies."""
    dependencies = _dependencies()

    def build(folder: Path) -> None:
        progress(f"installing {name} (once)")
        _uv(dependencies, "--no-deps", "--target", folder, *pins)

    return cached(name, [_PYTHON, *pins], build)


def browser() -> None:
    """Installs Debian's Chromium where there is none and we may. Its tests skip without one."""
    if shutil.which("chromium"):
        return
    if os.geteuid() != 0 or not shutil.which("apt-get"):
        progress("there is no `chromium` on PATH, so the viewer's browser tests will skip")
        return
    progress("installing Chromium (once)")
    apt = "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"
    _install(*apt, "update")
    _install(*apt, "install", "-y", "--no-install-recommends", "chromium")


def _require_python() -> None:
    if sys.version_info[:2] < (3, 11):
        raise SetupError("the lab's pinned packages need python3 to be 3.11 or later")


def _dependencies() -> Path:
    requirements = CHECKOUT / "lab" / "requirements.txt"
    pins = _pins(requirements)

    def build(folder: Path) -> None:
        progress("installing torch (once)")
        _create(folder)
        # pip follows the machine's pip configuration, which may offer a small CPU build of torch.
        _pip(folder, *(pin for pin in pins if re.match(r"(torch|uv)==", pin)))
        progress("installing vLLM's dependencies (once)")
        _uv(folder, "-r", requirements)

    return cached("dependencies", [_PYTHON, *pins], build)


def _wheel(version: str, dependencies: Path) -> Path:
    def build(folder: Path) -> None:
        progress(f"installing vLLM {version} (once)")
        # The wheel's own requirements name gigabytes of CUDA libraries that a CPU never loads.
        _uv(dependencies, "--no-deps", "--target", folder, f"vllm=={version}")

    return cached(f"vllm-{version}", [_PYTHON], build)


def _sglang(dependencies: Path) -> Path:
    requirements = CHECKOUT / "lab" / "requirements-sglang.txt"

    def build(folder: Path) -> None:
        progress("installing SGLang (once)")
        _uv(dependencies, "--no-deps", "--target", folder, "-r", requirements)

    return cached(SGLANG, [_PYTHON, *_pins(requirements)], build)


def _nixl(dependencies: Path) -> Path:
    def build(folder: Path) -> None:
        progress("installing NIXL (once)")
        # Its requirements would bring a second torch. The CUDA build also moves host memory.
        _uv(dependencies, "--no-deps", "--target", folder, *_NIXL)

    return cached("nixl", [_PYTHON, *_NIXL], build)


def _joined(name: str, dependencies: Path, wheels: tuple[Path, ...]) -> Path:
    import tomllib  # absent before 3.11, where _require_python gives the better message

    from infersan import __version__

    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    plugins = project["entry-points"]
    if name == SGLANG:
        own = {"sglang": "sglang.cli.main:main"}
        lab = {"sglang.srt.plugins": {"lab": "lab.sglang.plugin:register"}}
        boot = ["import lab.sglang.boot"]
    else:
        own = {"vllm": "vllm.entrypoints.cli.main:main"}
        lab = {"vllm.general_plugins": {"lab": "lab.plugin:register"}}
        boot = []
    commands = {**own, "pytest": "pytest:main", **project["scripts"]}

    def build(folder: Path) -> None:
        venv.create(folder, symlinks=True)
        site = _site_packages(folder)
        # Plugins load in sys.path order. The lab comes first, so that infersan's hooks wrap the
        # kernels and faults as they would wrap the engine's own code.
        _declare(site, "infersan_lab", "0", lab)
        _declare(folder / "checkout", project["name"], __version__, plugins)
        paths = CHECKOUT, folder / "checkout", *wheels, _site_packages(dependencies)
        (site / "lab.pth").write_text("".join(f"{line}\n" for line in [*paths, *boot]))
        for command, target in commands.items():
            _launcher(folder / "bin" / command, target)

    inputs = (
        CHECKOUT,
        dependencies,
        *wheels,
        plugins,
        commands,
        __version__,
        Path(__file__).read_text(),
    )
    return cached(f"run-{name}", map(str, inputs), build)


def _declare(site: Path, name: str, version: str, groups: dict[str, dict[str, str]]) -> None:
    """Writes the metadata by which `importlib.metadata` finds a package's entry points."""
    info = site / f"{name}-{version}.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    with (info / "entry_points.txt").open("w") as file:
        for group, entries in groups.items():
            print(f"[{group}]", *map(" = ".join, entries.items()), sep="\n", file=file)


def _launcher(path: Path, target: str) -> None:
    module, function = target.split(":")
    # The guard matters: a spawned worker imports its parent's main script.
    path.write_text(
        "#!/usr/bin/env python\n"
        "if __name__ == '__main__':\n"
        f"    from {module} import {function}\n"
        f"    raise SystemExit({function}())\n"
    )
    path.chmod(0o755)


def _activated(folder: Path) -> dict[str, str]:
    variables = dict(os.environ)
    # Without bytecode, every process would compile torch and vLLM again.
    variables.pop("PYTHONDONTWRITEBYTECODE", None)
    variables.pop("PYTHONHOME", None)
    variables["PATH"] = f"{folder / 'bin'}{os.pathsep}{variables.get('PATH', os.defpath)}"
    variables["VIRTUAL_ENV"] = str(folder)
    variables["LAB_CACHE"] = str(root())
    return variables


def _pins(requirements: Path) -> list[str]:
    lines = (line.partition("#")[0].strip() for line in requirements.read_text().splitlines())
    return sorted(filter(None, lines))


def _site_packages(folder: Path) -> Path:
    return Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))


def _create(folder: Path) -> None:
    _install(sys.executable, "-m", "venv", folder)


def _pip(folder: Path, *arguments: str | Path) -> None:
    _install(folder / "bin" / "python", "-m", "pip", "install", "-q", "--no-compile", *arguments)


def _uv(folder: Path, *arguments: str | Path) -> None:
    python = folder / "bin" / "python"
    _install(folder / "bin" / "uv", "pip", "install", "-q", "--python", python, *arguments)


def _install(*command: str | Path) -> None:
    # Packages on the caller's PYTHONPATH would look installed already.
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    # close_fds=False hands the cache's lock on to the installer.
    status = subprocess.call(
        command, env=variables, stdin=subprocess.DEVNULL, stdout=sys.stderr, close_fds=False
    )
    if status:
        raise SetupError(f"`{' '.join(map(str, command))}` ended with status {status}")

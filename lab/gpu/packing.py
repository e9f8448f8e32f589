"""Packs an engine's official wheel into one small archive for an offline Hopper host.

The host is assumed to have Python 3.12, torch with CUDA 13, Triton and transformers. The engine's
Python is left unchanged. To stay small, GPU code for other architectures is blanked.
"""

import struct
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

# What both engines need beyond that.
_SHARED = """
annotated-types blake3 cachetools cbor2
email-validator fastapi==0.136.3 httpcore2 httpx2 ijson jiter llguidance==1.7.6 loguru msgspec
openai opentelemetry-api opentelemetry-sdk opentelemetry-semantic-conventions orjson meteorjson
oss-harmony partial-json-parser prometheus-fastapi-instrumentator pybase64 pydantic==2.14.4
pydantic-core==2.50.5 pydantic-extra-types python-json-logger python-multipart pyzmq
setproctitle sniffio starlette truststore typing-inspection uvicorn watchfiles wrapt
anthropic docstring-parser jmespath jsonschema jsonschema-specifications referencing rpds-py
model-hosting-container-standards==0.1.16 supervisor
"""
_PLATFORMS = [f"manylinux_2_{n}_x86_64" for n in (34, 31, 28, 27, 26, 18, 17)] + [
    "manylinux2014_x86_64",
    "manylinux1_x86_64",
]
_FATBIN_MAGIC = struct.pack("<I", 0xBA55ED50)
_MACHINE_CODE, _HOPPER = 2, 90


def keep_hopper_only(library: bytes) -> bytes:
    """Zero every fat binary entry that is not Hopper machine code, so that it compresses."""
    data = bytearray(library)
    start = 0
    while (start := data.find(_FATBIN_MAGIC, start)) >= 0:
        _, version, header, size = struct.unpack_from("<IHHQ", data, start)
        if (version, header) != (1, 16):
            start += 4
            continue
        at, start = start + header, start + header + size
        while at < start:
            kind, _, entry_header, length = struct.unpack_from("<HHIQ", data, at)
            (arch,) = struct.unpack_from("<I", data, at + 28)
            at += entry_header
            if (kind, arch) != (_MACHINE_CODE, _HOPPER):
                data[at : at + length] = bytes(length)
            at += length
    return bytes(data)


def unpack(wheel: Path, site: Path, left_out: tuple[str, ...]) -> None:
    with zipfile.ZipFile(wheel) as archive:
        for name in archive.namelist():
            if name.endswith("/") or name.startswith(left_out):
                continue
            content = archive.read(name)
            if ".so" in Path(name).suffixes:
                content = keep_hopper_only(content)
            (site / name).parent.mkdir(parents=True, exist_ok=True)
            (site / name).write_bytes(content)
            if "/bin/" in name:  # such as Triton's assembler
                (site / name).chmod(0o755)


def pack(
    target: str, requirements: Sequence[str], left_out: tuple[str, ...], startup: str = ""
) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        wheels, site = Path(scratch, "wheels"), Path(scratch, "site")
        command = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", str(wheels)]
        command += ["--only-binary=:all:", "--python-version", "3.12", "--implementation", "cp"]
        command += [f"--platform={platform}" for platform in _PLATFORMS]
        subprocess.run([*command, *_SHARED.split(), *requirements], check=True)
        for wheel in wheels.glob("*.whl"):
            unpack(wheel, site, left_out)
        (site / "sitecustomize.py").write_text(startup)
        Path(target).parent.mkdir(parents=True, exist_ok=True)
        subprocess.run(["tar", "-I", "xz -T0 -4", "-cf", target, "-C", site, "."], check=True)
    print(f"{target}: {Path(target).stat().st_size / 2**20:.1f} MiB")

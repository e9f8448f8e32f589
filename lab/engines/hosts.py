"""Network namespaces that stand in for hosts. They reach each other and nothing else."""

import contextlib
import ctypes
import fcntl
import functools
import os
import shutil
import socket
import struct
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass

_CLONE_NEWNET = 0x40000000
_SET_FLAGS, _UP = 0x8914, 1  # SIOCSIFFLAGS and IFF_UP
_OWN = "/proc/thread-self/ns/net"
_WIRE = "wire"
_libc = ctypes.CDLL(None, use_errno=True)


@dataclass(frozen=True)
class Host:
    descriptor: int  # the namespace lasts while this, or a process inside, does
    address: str = "127.0.0.1"
    interface: str = "lo"

    @property
    def env(self) -> dict[str, str]:
        return {"VLLM_HOST_IP": self.address, "GLOO_SOCKET_IFNAME": self.interface}

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Moves this thread, and so the sockets, threads and processes that it makes."""
        with _returning():
            _check(_libc.setns(self.descriptor, _CLONE_NEWNET))
            yield

    def unplug(self) -> None:
        """Packets vanish and no connection is reset, as when a host loses power."""
        self.ip("link", "set", self.interface, "down")

    def ip(self, *arguments: str) -> None:
        with self.entered():
            subprocess.run([_ip(), *arguments], check=True, capture_output=True)


@contextlib.contextmanager
def alone() -> Iterator[Host]:
    """A host with only loopback, for servers that listen on every address."""
    with _returning():
        _check(_libc.unshare(_CLONE_NEWNET))
        host = Host(os.open(_OWN, os.O_RDONLY))
    try:
        with host.entered(), socket.socket() as any_socket:
            fcntl.ioctl(any_socket, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
        yield host
    finally:
        os.close(host.descriptor)


@contextlib.contextmanager
def like_a_pod() -> Iterator[None]:
    """Enters a host of its own, if this user may make one."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            stack.enter_context(stack.enter_context(alone()).entered())
        yield


@contextlib.contextmanager
def pair() -> Iterator[tuple[Host, Host]]:
    """Two hosts joined by a veth pair."""
    with alone() as one, alone() as other:
        peer = "peer", "name", _WIRE, "netns", f"/proc/{os.getpid()}/fd/{other.descriptor}"
        one.ip("link", "add", "name", _WIRE, "type", "veth", *peer)
        both = Host(one.descriptor, "192.0.2.1", _WIRE), Host(other.descriptor, "192.0.2.2", _WIRE)
        for host in both:
            host.ip("address", "add", f"{host.address}/24", "dev", _WIRE)
            host.ip("link", "set", _WIRE, "up")
        yield both


@functools.cache
def obstacle() -> str:
    """Why this machine cannot make hosts, or nothing if it can."""
    try:
        with pair():
            return ""
    except (OSError, subprocess.CalledProcessError) as error:
        return f"needs root, iproute2 and veth to make network namespaces: {error}"


@contextlib.contextmanager
def _returning() -> Iterator[None]:
    with open(_OWN, "rb") as home:
        before = os.readlink(_OWN)
        try:
            yield
        finally:
            if os.readlink(_OWN) != before:
                _check(_libc.setns(home.fileno(), _CLONE_NEWNET))


def _ip() -> str:
    return shutil.which("ip") or "/usr/sbin/ip"


def _check(status: int) -> None:
    if status:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

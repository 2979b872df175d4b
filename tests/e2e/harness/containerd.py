"""containerd, and its two front ends: ctr, and the CRI service that kubelet calls."""

import os
import uuid
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from harness import sandbox
from harness.process import CommandError, Daemon, run, succeeds

CONFIG = Path("/etc/containerd/config.toml")
HOSTS_DIR = Path("/etc/containerd/certs.d")


class Containerd:
    """It reads its configuration once, so it starts when its socket is first asked for."""

    def __init__(self, config=CONFIG):
        self._directory = sandbox.new_directory("containerd")
        self._daemon = None
        # That plugin writes to /opt, which the sandbox does not cover.
        text = 'version = 2\ndisabled_plugins = ["io.containerd.internal.v1.opt"]\n'
        self._config = sandbox.write(config, text)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self._daemon:
            self._daemon.stop()

    @cached_property
    def socket(self):
        socket = self._directory / "sock"
        command = [
            *("containerd", f"--config={self._config}", f"--address={socket}"),
            *(f"--{name}={self._directory / name}" for name in ("root", "state")),
        ]
        # The CRI service refuses calls for a while after the socket has opened.
        self._daemon = Daemon(
            "containerd", command, ready=lambda: succeeds(_call, socket, "ListImages", b"")
        )
        return socket


class Ctr:
    """Takes only full references."""

    def __init__(self, containerd):
        self._containerd = containerd

    def use_mirror(self, mirror, *options, trust=True):
        return mirror.setup("containerd", *options, trust=trust)

    def pull(self, reference, login=None):
        user = ["--user", ":".join(login)] if login else []
        self.command("images", "pull", "--hosts-dir", HOSTS_DIR, *user, reference)

    def run(self, reference):
        # The name becomes a cgroup, and those are shared with any other run on this machine.
        return self.command("run", "--rm", reference, uuid.uuid4().hex)

    def command(self, *arguments):
        # The CRI service keeps its images in this namespace.
        return run("ctr", "--address", self._containerd.socket, "--namespace", "k8s.io", *arguments)


class Cri(Ctr):
    """Pulls as kubelet does, short names and pull secrets included. The rest is done with ctr."""

    def pull(self, reference, login=None):
        request = _message(_message(reference.encode()), _message(*map(str.encode, login or ())))
        _call(self._containerd.socket, "PullImage", request)


def _call(socket, method, message):
    """Makes one gRPC call. curl speaks enough HTTP/2 for that, which saves a gRPC library."""
    headers = run(
        *("curl", "--silent", "--show-error", "--http2-prior-knowledge"),
        *("--unix-socket", socket, "--header", "Content-Type: application/grpc"),
        *("--data-binary", "@-", "--dump-header", "-", "--output", os.devnull),
        f"http://localhost/runtime.v1.ImageService/{method}",
        stdin=b"\0" + len(message).to_bytes(4, "big") + message,
    )
    if "grpc-status: 0" not in headers.splitlines():
        raise CommandError(f"{method} failed: {unquote(headers)}")


def _message(*fields):
    """A protobuf message of strings and messages, numbered from 1. Empty ones are left out."""
    message = bytearray()
    for number, payload in enumerate(fields, 1):
        if length := len(payload):
            message.append(number << 3 | 2)
            while length > 0x7F:
                message.append(length & 0x7F | 0x80)
                length >>= 7
            message += bytes([length]) + payload
    return bytes(message)

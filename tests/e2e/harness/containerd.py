"""containerd, and its two front ends: ctr, and the CRI service that kubelet calls."""

import os
import uuid
from pathlib import Path
from urllib.parse import unquote

from harness import sandbox
from harness.process import CommandError, Daemon, run, succeeds

HOSTS_DIR = Path("/etc/containerd/certs.d")


class Containerd:
    def __init__(self):
        self._directory = sandbox.new_directory("containerd")
        self.socket = self._directory / "sock"

    def __enter__(self):
        config = sandbox.write(
            self._directory / "config.toml",
            f"""
            version = 2
            root = "{self._directory}/root"
            state = "{self._directory}/state"
            disabled_plugins = ["io.containerd.internal.v1.opt"]
            grpc.address = "{self.socket}"

            [plugins."io.containerd.grpc.v1.cri"]
            registry.config_path = "{HOSTS_DIR}"
            """,
        )
        self._daemon = Daemon("containerd", ["containerd", "--config", config], ready=self._ready)
        return self

    def __exit__(self, *_):
        self._daemon.stop()

    def call(self, method, message):
        """Makes one gRPC call. curl speaks enough HTTP/2 for that, which saves a gRPC library."""
        headers = run(
            *("curl", "--silent", "--show-error", "--http2-prior-knowledge"),
            *("--unix-socket", self.socket, "--header", "Content-Type: application/grpc"),
            *("--data-binary", "@-", "--dump-header", "-", "--output", os.devnull),
            f"http://localhost/{method}",
            stdin=b"\0" + len(message).to_bytes(4, "big") + message,
        )
        if "grpc-status: 0" not in headers.splitlines():
            raise CommandError(f"{method} failed: {unquote(headers)}")

    def _ready(self):
        # The CRI service refuses calls for a while after the socket has opened.
        return succeeds(self.call, "runtime.v1.ImageService/ListImages", b"")


class Ctr:
    """Takes only full references."""

    def __init__(self, containerd):
        self._containerd = containerd

    def use_mirror(self, mirror, *, trust=True):
        hosts = f'[host."{mirror.url}"]\ncapabilities = ["pull", "resolve"]\n'
        if trust:
            hosts += f'ca = "{sandbox.write(HOSTS_DIR / "mirror.crt", mirror.ca())}"\n'
        for registry in ("docker.io", "quay.io"):
            sandbox.write(HOSTS_DIR / registry / "hosts.toml", hosts)

    def pull(self, reference):
        self.command("images", "pull", "--hosts-dir", HOSTS_DIR, reference)

    def run(self, reference):
        # The name becomes a cgroup, and those are shared with any other run on this machine.
        return self.command("run", "--rm", reference, uuid.uuid4().hex)

    def command(self, *arguments):
        # The CRI service keeps its images in this namespace.
        return run("ctr", "--address", self._containerd.socket, "--namespace", "k8s.io", *arguments)


class Cri(Ctr):
    """Pulls as kubelet does, short names included. The rest is done with ctr."""

    def pull(self, reference):
        request = _first_field(_first_field(reference.encode()))
        self._containerd.call("runtime.v1.ImageService/PullImage", request)


def _first_field(payload):
    """A protobuf message with only field 1. PullImageRequest and its ImageSpec are both that."""
    prefix, length = bytearray(b"\x0a"), len(payload)
    while length > 0x7F:
        prefix.append(length & 0x7F | 0x80)
        length >>= 7
    prefix.append(length)
    return bytes(prefix) + payload

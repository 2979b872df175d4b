"""dockerd with its classic image store, and the docker command."""

import json
from contextlib import ExitStack
from pathlib import Path

from harness import sandbox
from harness.containerd import Containerd
from harness.process import Daemon, run, succeeds

CONFIG_DIR = Path("/etc/docker")


class Docker:
    """dockerd reads daemon.json and `environment` once, so it starts at the first command."""

    def __init__(self):
        self.environment = {}
        self._directory = sandbox.new_directory("docker")
        self._host = f"--host=unix://{self._directory}/sock"
        self._running = ExitStack()
        self._daemon = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._running.close()

    def use_mirror(self, mirror, *, trust=True):
        if trust:
            self.trust(mirror)
        sandbox.write(CONFIG_DIR / "daemon.json", json.dumps({"registry-mirrors": [mirror.url]}))

    def trust(self, mirror):
        sandbox.write(CONFIG_DIR / "certs.d" / mirror.authority / "ca.crt", mirror.ca())

    def pull(self, reference):
        self.command("pull", "--quiet", reference)

    def run(self, reference):
        return self.command("run", "--rm", "--pull=never", "--network=none", reference)

    def command(self, *arguments):
        if not self._daemon:
            self._start()
        return run("docker", self._host, *arguments)

    def log(self):
        return self._daemon.log()

    def _start(self):
        containerd = self._running.enter_context(Containerd())
        command = [
            *("dockerd", self._host, f"--containerd={containerd.socket}"),
            *(
                f"--{name}={self._directory / name}"
                for name in ("data-root", "exec-root", "pidfile")
            ),
            *("--bridge=none", "--iptables=false", "--ip-forward=false", "--ip-masq=false"),
        ]
        self._daemon = Daemon("dockerd", command, ready=self._ready, env=self.environment)
        self._running.callback(self._daemon.stop)

    def _ready(self):
        return succeeds(run, "docker", self._host, "version")

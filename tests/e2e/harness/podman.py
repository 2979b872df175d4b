"""podman, which also stands for CRI-O: they share their pull code and registries.conf."""

import json
from pathlib import Path

from harness import sandbox
from harness.process import run

CONFIG_DIR = Path("/etc/containers")


class Podman:
    """Starts out searching docker.io, with no aliases: those would bypass the search list."""

    def __init__(self):
        self._directory = sandbox.new_directory("podman")
        logins = sandbox.write(self._directory / "auth.json", "{}")
        self.environment = {"REGISTRY_AUTH_FILE": str(logins)}
        policy = {"default": [{"type": "insecureAcceptAnything"}]}
        sandbox.write(CONFIG_DIR / "policy.json", json.dumps(policy))
        self.search_only("docker.io")

    def use_mirror(self, mirror, *options, trust=True):
        return mirror.setup("podman", *options, trust=trust)

    def login(self, registry, login):
        self.command("login", "--username", login.user, "--password", login.password, registry)

    def search_only(self, registry):
        search = f'unqualified-search-registries = ["{registry}"]\n'
        sandbox.write(CONFIG_DIR / "registries.conf", search)

    def pull(self, reference):
        self.command("pull", "--quiet", reference)

    def run(self, reference):
        # podman's default limits are above what some machines let root set.
        limits = ["--ulimit=nofile=1024:1024", "--ulimit=nproc=1024:1024"]
        return self.command("run", "--rm", "--pull=never", "--network=none", *limits, reference)

    def command(self, *arguments):
        # No systemd runs here, and crun does not start on hybrid cgroups.
        return run(
            *("podman", "--cgroup-manager=cgroupfs", "--events-backend=none", "--runtime=runc"),
            *(f"--{name}={self._directory / name}" for name in ("root", "runroot", "tmpdir")),
            *("--storage-driver=vfs", *arguments),
            env=self.environment,
        )

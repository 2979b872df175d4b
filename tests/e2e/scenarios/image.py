"""Our own container image, built from the binary under test and run by dockerd."""

import json
import time

import pytest
from harness import network
from harness.images import NGINX, OPENSHIFT
from harness.mirror import BINARY, Endpoint
from harness.process import DEADLINE_SECONDS, CommandError, run, succeeds
from harness.sandbox import REPOSITORY
from harness.squid import HOST as PROXY_HOST

NAME = "mirror.test"
BUILD = REPOSITORY / "docker/build-local"


class Container(Endpoint):
    def __init__(self, docker, name, host=NAME):
        super().__init__(host)
        self._docker = docker
        self._name = name

    def command(self, *arguments):
        return self._docker.command("exec", self._name, "pullthru", *arguments)

    def inspect(self):
        return json.loads(self._docker.command("inspect", self._name))[0]

    def wait_until(self, condition):
        deadline = time.monotonic() + DEADLINE_SECONDS
        while not condition():
            assert time.monotonic() < deadline, self.inspect()["State"]
            time.sleep(0.2)

    def wait_until_ready(self):
        self.wait_until(lambda: succeeds(self.command, "health"))


@pytest.fixture
def host(docker, public_ca):
    """A Docker host that has the image, in which the upstreams' issuer is the only root."""
    docker.has_bridge = True
    docker.client(BUILD, BINARY)
    return docker


@pytest.fixture
def proxy(squid):
    """By address, because the site has no DNS for containers to ask."""
    return squid.url().replace(PROXY_HOST, network.GATEWAY)


def test_a_proxy_a_volume_and_a_port_are_enough(host, proxy, podman):
    host.command(
        *("run", "--detach", "--name=mirror", "--env", f"HTTPS_PROXY={proxy}"),
        *("--volume=cache:/var/lib/pullthru", "--publish=5000:5000", "pullthru"),
    )
    mirror = Container(host, "mirror", "localhost")
    mirror.wait_until(lambda: mirror.inspect()["State"]["Health"]["Status"] == "healthy")
    podman.use_mirror(mirror)
    podman.pull(NGINX.reference)
    assert podman.run(NGINX.reference) == NGINX.greeting
    assert host.command("top", "mirror", "-o", "pid,uid").split()[-1] == "65532"

    ca = mirror.ca()
    host.command("stop", "mirror")
    assert mirror.inspect()["State"]["ExitCode"] == 0
    assert host.command("run", "--rm", "--volume=cache:/var/lib/pullthru", "pullthru", "ca") == ca


def test_docker_runs_an_image_from_quay_through_the_compose_service(host, proxy):
    host.client(
        *("docker-compose", "--file", REPOSITORY / "docker/compose.yaml"),
        *("up", "--detach", "--no-build"),
        env={"HTTPS_PROXY": proxy, "PULLTHRU_TLS_NAMES": NAME},
    )
    mirror = Container(host, "pullthru-pullthru-1")
    mirror.wait_until_ready()
    assert "pullthru_connections" in run("curl", "--silent", "http://localhost:5001/metrics")
    host.use_intercept(mirror)
    # As `setup` asks. The mirror comes back with dockerd.
    host.stop()
    mirror.wait_until_ready()
    assert host.command("run", "--rm", "--network=none", OPENSHIFT.reference) == OPENSHIFT.greeting

    run("rm", "--recursive", "/etc/docker/certs.d")
    # dockerd keeps the roots that it has read.
    host.stop()
    mirror.wait_until_ready()
    with pytest.raises(CommandError, match="certificate signed by unknown authority"):
        host.pull(OPENSHIFT.reference)


def test_names_resolve_with_no_shared_libraries(host, squid):
    report = host.command(
        *("run", "--rm", f"--add-host={PROXY_HOST}:{network.GATEWAY}"),
        *("--env", f"HTTPS_PROXY={squid.url()}", "pullthru", "doctor", "--json", NGINX.reference),
    )
    assert json.loads(report)["ok"]


def test_a_binary_that_needs_shared_libraries_is_refused():
    with pytest.raises(CommandError, match="crt-static"):
        run(BUILD, "/bin/ls")

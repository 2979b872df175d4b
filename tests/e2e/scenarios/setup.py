"""`pullthru setup --write` on nodes that have settings already, and with --no-fallback."""

import json
import tomllib

import pytest
from harness import containerd, sandbox
from harness import docker as dockerd
from harness import podman as containers
from harness.images import NGINX, OPENSHIFT
from harness.process import CommandError

CRI = "io.containerd.grpc.v1.cri"
# Nothing listens there.
OLD_MIRROR = "localhost:1"


def test_containerd_keeps_its_settings_and_asks_the_mirror_first(cri, mirror):
    own = f'# The site\'s own.\n[plugins."{CRI}"]\nsandbox_image = "site.test/pause:1"\n'
    sandbox.write(containerd.CONFIG, containerd.CONFIG.read_text() + own)
    hosts = containerd.HOSTS_DIR / "docker.io/hosts.toml"
    sandbox.write(hosts, f'[host."https://{OLD_MIRROR}"]\ncapabilities = ["pull", "resolve"]\n')
    cri.use_mirror(mirror)
    cri.pull(NGINX.reference)
    assert cri.run(NGINX.full_reference) == NGINX.greeting
    assert own in containerd.CONFIG.read_text()
    assert list(tomllib.loads(hosts.read_text())["host"]) == [mirror.url, f"https://{OLD_MIRROR}"]


def test_containerd_keeps_a_hosts_folder_of_its_own(cri, mirror):
    own = f'[plugins."{CRI}".registry]\nconfig_path = "/etc/containerd/hosts"\n'
    sandbox.write(containerd.CONFIG, containerd.CONFIG.read_text() + own)
    cri.use_mirror(mirror)
    cri.pull(OPENSHIFT.reference)
    assert cri.run(OPENSHIFT.full_reference) == OPENSHIFT.greeting
    assert not containerd.HOSTS_DIR.exists()


def test_podman_keeps_its_search_list_and_its_other_mirror(podman, mirror):
    sandbox.write(
        containers.CONFIG_DIR / "registries.conf",
        f"""
        unqualified-search-registries = ["quay.io", "docker.io"]
        [[registry]]
        location = "docker.io"
        mirror-by-digest-only = true
        mirror = [{{ location = "{OLD_MIRROR}" }}]
        """,
    )
    podman.use_mirror(mirror)
    podman.pull(NGINX.full_reference)
    assert podman.run(NGINX.full_reference) == NGINX.greeting
    seen = json.loads(podman.command("info", "--format=json"))["registries"]
    assert seen["search"] == ["quay.io", "docker.io"]
    mirrors = [entry["Location"] for entry in seen["docker.io"]["Mirrors"]]
    assert mirrors == [f"{mirror.authority}/docker.io", OLD_MIRROR]


def test_podman_gets_a_search_list_if_it_has_none(podman, mirror):
    (containers.CONFIG_DIR / "registries.conf").unlink()
    podman.use_mirror(mirror)
    podman.pull(NGINX.reference)
    assert podman.run(NGINX.reference) == NGINX.greeting


def test_docker_keeps_its_settings_and_its_other_mirror(docker, mirror):
    own = {"labels": ["site=north"], "registry-mirrors": [f"https://{OLD_MIRROR}"]}
    sandbox.write(dockerd.CONFIG_DIR / "daemon.json", json.dumps(own))
    docker.use_mirror(mirror)
    docker.pull(NGINX.reference)
    assert docker.run(NGINX.reference) == NGINX.greeting
    seen = json.loads(docker.command("info", "--format={{json .}}"))
    assert seen["Labels"] == ["site=north"]
    assert seen["RegistryConfig"]["Mirrors"] == [f"{mirror.url}/", f"https://{OLD_MIRROR}/"]


def test_a_second_run_changes_nothing(engine, mirror):
    assert "created " in engine.use_mirror(mirror)
    verbs = {line.split()[0] for line in engine.use_mirror(mirror).splitlines()}
    assert verbs == {"unchanged", "next:", "checked:"}


@pytest.mark.parametrize("engine", ["ctr", "cri", "podman"], indirect=True)
def test_no_fallback_keeps_an_engine_from_the_upstream(engine, start_mirror):
    mirror = start_mirror(PULLTHRU_ACCESS_DENY="quay.io/**")
    engine.use_mirror(mirror)
    # With no route there, this is how an attempt on the upstream shows.
    with pytest.raises(CommandError, match="network is unreachable"):
        engine.pull("docker.io/library/absent:latest")

    engine.use_mirror(mirror, "--no-fallback")
    for reference in ("docker.io/library/absent:latest", OPENSHIFT.full_reference):
        with pytest.raises(CommandError) as failure:
            engine.pull(reference)
        assert "network is unreachable" not in str(failure.value)
    engine.pull(NGINX.full_reference)
    assert engine.run(NGINX.full_reference) == NGINX.greeting


def test_the_check_notices_a_name_that_the_certificate_lacks(ctr, start_mirror):
    mirror = start_mirror(PULLTHRU_TLS_NAMES="another.test")
    with pytest.raises(CommandError, match=r"tls\.names"):
        ctr.use_mirror(mirror)

"""Images carried in archives: between two mirrors, and to and from other tools."""

import gzip
import json

import pytest
from harness import images
from harness.images import NGINX
from harness.process import CommandError, run

EITHER_WAY = pytest.mark.parametrize("gzipped", [False, True], ids=["plain", "gzipped"])
EACH_IMAGE = pytest.mark.parametrize("image", images.ALL, ids=images.short_name)


@pytest.fixture
def inner(start_mirror):
    """Offline, and with no proxy to reach anything by."""
    return start_mirror("inner.test", HTTPS_PROXY="", PULLTHRU_CACHE_OFFLINE="true")


@pytest.fixture
def archive(tmp_path):
    return tmp_path / "images.tar"


@EITHER_WAY
def test_containerd_runs_images_carried_to_an_offline_mirror(cri, mirror, inner, archive, gzipped):
    export(mirror, archive, *images.ALL)
    cri.use_mirror(inner, "--no-fallback")
    with pytest.raises(CommandError, match="not found"):
        cri.pull(NGINX.reference)
    inner.command("import", packed(archive, gzipped))
    for image in images.ALL:
        cri.pull(image.reference)
        assert image.digest in cri.command("images", "list")
        assert cri.run(image.full_reference) == image.greeting


def test_what_a_node_pulled_can_be_carried_too(podman, docker, mirror, inner, archive):
    podman.use_mirror(mirror)
    podman.pull(NGINX.reference)
    mirror.command("export", "--output", archive, NGINX.reference)
    inner.command("import", archive)
    docker.use_mirror(inner)
    docker.pull(NGINX.reference)
    assert docker.run(NGINX.reference) == NGINX.greeting


@EACH_IMAGE
def test_ctr_imports_our_archive(ctr, mirror, archive, image):
    export(mirror, archive, image)
    ctr.command("images", "import", archive)
    assert image.digest in ctr.command("images", "list")
    assert ctr.run(image.full_reference) == image.greeting


@EACH_IMAGE
def test_skopeo_reads_our_archive(mirror, archive, tmp_path, image):
    export(mirror, archive, image)
    skopeo("copy", f"oci-archive:{archive}", f"dir:{tmp_path}/copy")
    layer = image.blobs[1]
    assert (tmp_path / "copy" / layer.digest.removeprefix("sha256:")).read_bytes() == layer.data


def test_skopeo_picks_one_of_several_images_by_name(mirror, archive):
    export(mirror, archive, *images.ALL)
    found = skopeo("inspect", f"oci-archive:{archive}:{NGINX.full_reference}")
    assert json.loads(found)["Digest"] == NGINX.digest


@EITHER_WAY
@pytest.mark.usefixtures("podman")
def test_imports_skopeos_archive(cri, mirror, inner, archive, gzipped):
    mirror.setup("podman")
    name = NGINX.full_reference
    skopeo("copy", f"docker://{name}", f"oci-archive:{archive}:{name}")
    inner.command("import", packed(archive, gzipped))
    assert_runs_from(inner, cri, NGINX)


@pytest.mark.usefixtures("podman")
def test_an_unnamed_image_needs_a_name(cri, mirror, inner, archive):
    mirror.setup("podman")
    skopeo("copy", "--all", f"docker://{NGINX.full_reference}", f"oci-archive:{archive}")
    with pytest.raises(CommandError, match="--name"):
        inner.command("import", archive)
    inner.command("import", "--name", NGINX.reference, archive)
    assert_runs_from(inner, cri, NGINX)


@EITHER_WAY
@EACH_IMAGE
def test_imports_ctrs_archive(ctr, podman, mirror, inner, archive, image, gzipped):
    ctr.use_mirror(mirror)
    ctr.pull(image.full_reference)
    ctr.command("images", "export", archive, image.full_reference)
    inner.command("import", packed(archive, gzipped))
    assert_runs_from(inner, podman, image)


@EITHER_WAY
def test_an_old_docker_save_is_refused_with_advice(docker, mirror, inner, archive, gzipped):
    docker.use_mirror(mirror)
    docker.pull(NGINX.reference)
    docker.command("save", "--output", archive, NGINX.reference)
    with pytest.raises(CommandError, match=r"Docker before 25.*skopeo"):
        inner.command("import", packed(archive, gzipped))
    assert json.loads(inner.command("ls", "--json")) == []


def export(mirror, archive, *chosen):
    references = [image.reference for image in chosen]
    mirror.command("warm", *references)
    mirror.command("export", "--output", archive, *references)


def packed(archive, gzipped):
    if gzipped:
        archive.write_bytes(gzip.compress(archive.read_bytes(), 1))
    return archive


def skopeo(*arguments):
    # Otherwise it unpacks archives in /var/tmp, outside the sandbox.
    return run("skopeo", "--insecure-policy", "--tmpdir=/dev/shm", *arguments)


def assert_runs_from(mirror, engine, image):
    engine.use_mirror(mirror, "--no-fallback")
    engine.pull(image.full_reference)
    assert engine.run(image.full_reference) == image.greeting

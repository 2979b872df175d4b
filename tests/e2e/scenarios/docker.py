"""dockerd with the mirror in `registry-mirrors`, which it consults for Docker Hub only."""

import pytest
from harness import images
from harness.process import CommandError


@pytest.mark.parametrize("image", images.ON_HUB, ids=images.short_name)
def test_pulls_an_unchanged_reference(docker, mirror, image):
    docker.use_mirror(mirror)
    docker.pull(image.reference)
    assert image.digest in docker.command("images", "--digests")
    assert docker.run(image.reference) == image.greeting


def test_pulls_from_quay_with_the_mirror_as_a_prefix(docker, mirror):
    docker.trust(mirror)
    reference = f"{mirror.authority}/{images.OPENSHIFT.reference}"
    docker.pull(reference)
    assert docker.run(reference) == images.OPENSHIFT.greeting


def test_a_mirror_is_refused_without_its_ca(docker, mirror):
    docker.use_mirror(mirror, trust=False)
    with pytest.raises(CommandError):
        docker.pull(images.NGINX.reference)
    # The command reports only the fallback to Docker Hub.
    assert "certificate signed by unknown authority" in docker.log()

"""podman with the mirror in registries.conf."""

import pytest
from harness import images
from harness.process import CommandError


@pytest.mark.parametrize("image", images.ALL, ids=images.short_name)
def test_pulls_an_unchanged_reference(podman, mirror, image):
    podman.use_mirror(mirror)
    podman.pull(image.reference)
    assert podman.run(image.reference) == image.greeting


@pytest.mark.parametrize("image", images.ON_HUB, ids=images.short_name)
def test_finds_a_short_name_with_the_mirror_as_its_only_search_registry(podman, mirror, image):
    podman.use_mirror(mirror)
    podman.search_only(mirror.authority)
    podman.pull(image.reference)
    assert podman.run(f"{mirror.authority}/{image.reference}") == image.greeting


def test_a_search_moves_on_to_quay_when_hub_has_no_such_image(podman, start_mirror):
    mirror = start_mirror(PULLTHRU_ROUTING_SEARCH="docker.io,quay.io")
    podman.use_mirror(mirror)
    podman.search_only(mirror.authority)
    name = images.OPENSHIFT.reference.removeprefix("quay.io/")
    podman.pull(name)
    assert podman.run(f"{mirror.authority}/{name}") == images.OPENSHIFT.greeting


def test_a_mirror_is_refused_without_its_ca(podman, mirror):
    podman.use_mirror(mirror, trust=False)
    with pytest.raises(CommandError, match="certificate signed by unknown authority"):
        podman.pull(images.NGINX.reference)

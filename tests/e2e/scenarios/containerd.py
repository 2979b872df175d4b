"""containerd with the mirror in hosts.toml."""

import pytest
from harness import images
from harness.process import CommandError


@pytest.mark.parametrize("image", images.ALL, ids=images.short_name)
def test_ctr_pulls_and_runs(ctr, mirror, image):
    ctr.use_mirror(mirror)
    ctr.pull(image.full_reference)
    assert image.digest in ctr.command("images", "list")
    assert ctr.run(image.full_reference) == image.greeting


@pytest.mark.parametrize("image", images.ALL, ids=images.short_name)
def test_cri_pulls_an_unchanged_reference(cri, mirror, image):
    cri.use_mirror(mirror)
    cri.pull(image.reference)
    assert cri.run(image.full_reference) == image.greeting


def test_a_mirror_is_refused_without_its_ca(ctr, mirror):
    ctr.use_mirror(mirror, trust=False)
    with pytest.raises(CommandError, match="certificate signed by unknown authority"):
        ctr.pull(images.NGINX.full_reference)

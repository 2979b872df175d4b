"""What a second node costs the upstream."""

from harness.images import RANCHER_AGENT


def test_three_engines_share_one_download(hub, mirror, cri, podman, docker):
    layer = max(RANCHER_AGENT.blobs, key=lambda blob: len(blob.data))
    before = hub.bytes_sent(layer)
    # Each names the registry in its own way: by `ns`, in the path, and not at all.
    for engine in (cri, podman, docker):
        engine.use_mirror(mirror)
        engine.pull(RANCHER_AGENT.reference)
    downloads = (hub.bytes_sent(layer) - before) / len(layer.data)
    assert downloads == 1

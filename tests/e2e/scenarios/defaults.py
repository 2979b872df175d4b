"""`pullthru serve` with nothing set but HTTPS_PROXY."""

from harness import images, network


def test_serves_under_the_machines_own_name(podman, start_mirror):
    mirror = start_mirror(
        network.HOSTNAME,
        PULLTHRU_DATA_DIR="",
        PULLTHRU_LISTEN_HTTPS="",
        PULLTHRU_LISTEN_ADMIN="",
        PULLTHRU_LISTEN_INTERCEPT="",
        PULLTHRU_TLS_NAMES="",
    )
    podman.use_mirror(mirror)
    podman.pull(images.NGINX.reference)
    assert podman.run(images.NGINX.reference) == images.NGINX.greeting

"""The way out through Squid, and what an operator is told when it is shut."""

import json

import pytest
from harness import images
from harness.process import CommandError
from harness.squid import HOST, INSPECTING_PORT, PORT


@pytest.mark.parametrize("image", images.ALL, ids=images.short_name)
def test_pulls_through_tls_inspection(cri, squid, start_mirror, image):
    mirror = start_mirror(
        HTTPS_PROXY=squid.url(INSPECTING_PORT),
        PULLTHRU_EGRESS_CA_FILES=str(squid.inspection_ca.cert),
    )
    cri.use_mirror(mirror)
    cri.pull(image.reference)
    assert cri.run(image.full_reference) == image.greeting


def test_untrusted_inspection_names_the_issuer(squid, start_mirror):
    message = gateway_error(start_mirror(HTTPS_PROXY=squid.url(INSPECTING_PORT)))
    assert "registry-1.docker.io" in message
    assert squid.inspection_ca.name in message


def test_a_wrong_password_names_the_proxy_and_407(squid, start_mirror):
    mirror = start_mirror(HTTPS_PROXY=squid.url(password="not-the-password"))
    message = gateway_error(mirror)
    assert "registry-1.docker.io" in message
    assert f"{HOST}:{PORT}" in message
    assert "407" in message
    mirror.wait_for_log(rf"{HOST}:{PORT}.*\b407\b")
    assert "not-the-password" not in message + mirror.log()


def test_a_missing_proxy_setting_names_the_direct_route(start_mirror):
    message = gateway_error(start_mirror(HTTPS_PROXY=""))
    assert "registry-1.docker.io" in message
    assert "direct" in message


@pytest.mark.parametrize("engine", ["ctr", "cri", "podman"], indirect=True)
@pytest.mark.parametrize("options", [[], ["--no-fallback"]], ids=["fallback", "no-fallback"])
def test_an_engine_shows_the_cause(engine, options, squid, start_mirror):
    engine.use_mirror(start_mirror(HTTPS_PROXY=squid.url(password="not-the-password")), *options)
    with pytest.raises(CommandError, match=rf"502 Bad Gateway: .*{HOST}:{PORT}.*\b407\b"):
        engine.pull(images.NGINX.full_reference)


def test_docker_shows_the_cause_on_the_intercept_route(docker, squid, start_mirror):
    docker.use_intercept(start_mirror(HTTPS_PROXY=squid.url(password="not-the-password")))
    with pytest.raises(CommandError, match=rf"502 Bad Gateway: .*{HOST}:{PORT}.*\b407\b"):
        docker.pull(images.OPENSHIFT.reference)


def gateway_error(mirror):
    status, body = mirror.get("/v2/library/nginx/manifests/latest")
    assert status == 502, body
    return json.loads(body)["errors"][0]["message"]

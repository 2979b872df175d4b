"""`pullthru doctor` through Squid, with no server running."""

import json

import pytest
from harness.images import NGINX, OPENSHIFT
from harness.mirror import BINARY
from harness.process import CommandError, run
from harness.squid import DENIED_HOST, HOST, INSPECTING_PORT, PASSWORD, PORT

IMAGES = (NGINX.reference, OPENSHIFT.reference)


def test_walks_every_hop_and_lists_the_hosts(squid):
    report = json.loads(doctor(squid.url(), "--json", *IMAGES))
    assert report["ok"]
    hosts = {"auth.docker.io:443", "quay.io:443", "registry-1.docker.io:443"}
    assert hosts <= set(report["firewall"])
    checks = [check for section in report["sections"] for check in section["checks"]]
    passed = {check["step"] for check in checks if check["status"] == "ok"}
    assert passed >= {"route", "dns", "tcp", "connect", "token", "manifest", "cdn"}
    assert any("Public Test CA" in check["detail"] for check in checks)
    assert any(f"{HOST}:{PORT}" in check["detail"] for check in checks)


def test_passes_through_trusted_inspection_and_names_it(squid):
    trust = f"--set=egress.ca_files={squid.inspection_ca.cert}"
    assert squid.inspection_ca.name in doctor(squid.url(INSPECTING_PORT), trust, *IMAGES)


def test_untrusted_inspection_names_the_issuer_and_the_key(squid):
    line = first_failure(squid.url(INSPECTING_PORT), NGINX.reference)
    assert squid.inspection_ca.name in line
    assert "egress.ca_files" in line


def test_a_wrong_password_names_the_407(squid):
    line = first_failure(squid.url(password="not-the-password"), NGINX.reference)
    assert "407" in line
    assert "not-the-password" not in line


@pytest.mark.usefixtures("squid")
def test_a_missing_proxy_names_the_setting():
    assert "HTTPS_PROXY" in first_failure("", NGINX.reference)


@pytest.mark.parametrize("port", [PORT, INSPECTING_PORT], ids=["tunnel", "inspection"])
def test_a_host_that_the_proxy_denies_is_named(squid, tmp_path, port):
    config = tmp_path / "pullthru.toml"
    config.write_text(
        f'egress.ca_files = ["{squid.inspection_ca.cert}"]\n[upstreams."{DENIED_HOST}"]\n'
    )
    line = first_failure(squid.url(port), "--config", config, f"{DENIED_HOST}/app")
    assert DENIED_HOST in line
    assert "403" in line


def doctor(proxy, *arguments):
    output = run(BINARY, "doctor", *arguments, env={"HTTPS_PROXY": proxy})
    assert PASSWORD not in output
    return output


def first_failure(proxy, *arguments):
    with pytest.raises(CommandError) as failure:
        doctor(proxy, *arguments)
    print(failure.value.output)
    return next(line for line in failure.value.output.splitlines() if "FAIL" in line)

"""Controls. If these fail, the other scenarios could pass without a working mirror or proxy."""

import pytest
from harness.images import NGINX
from harness.process import CommandError, run


@pytest.mark.usefixtures("squid")
def test_an_engine_has_no_route_to_the_upstream(engine):
    with pytest.raises(CommandError, match="network is unreachable"):
        engine.pull(NGINX.full_reference)


@pytest.mark.parametrize("host", ["registry-1.docker.io", "auth.docker.io", "quay.io"])
def test_an_upstream_answers_only_through_the_proxy(squid, host):
    curl = ["curl", "--silent", "--verbose", f"https://{host}/v2/"]
    run(*curl, "--proxy", squid.url())
    with pytest.raises(CommandError, match="Network is unreachable"):
        run(*curl)

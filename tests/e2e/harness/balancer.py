"""nginx in front of several replicas, under the one name that nodes know."""

import re

from harness import network, sandbox
from harness.mirror import PORT, Endpoint
from harness.process import Daemon

HOST = "balancer.test"


class Balancer(Endpoint):
    def __init__(self, replicas, authority):
        super().__init__(HOST)
        self.command = replicas[0].command
        self._replicas = replicas
        self._authority = authority

    def __enter__(self):
        config = sandbox.write(sandbox.new_directory("nginx") / "nginx.conf", self._configuration())
        self._daemon = Daemon(
            "nginx",
            ["nginx", "-e", "stderr", "-c", config],
            ready=lambda: network.listening(self.address, PORT),
        )
        return self

    def __exit__(self, *_):
        self._daemon.stop()

    def wait_for_log(self, pattern):
        self._daemon.wait_until(lambda: re.search(pattern, self._daemon.log()), f"log {pattern}")

    def _configuration(self):
        cert, key = self._authority.issue(HOST)
        servers = " ".join(f"server {replica.authority};" for replica in self._replicas)
        return f"""
            daemon off;
            master_process off;
            events {{}}
            http {{
                log_format brief '$request_method $uri $status from $upstream_addr';
                access_log /dev/stdout brief;
                upstream pullthru {{ {servers} keepalive 64; }}
                server {{
                    # Without http2: containerd resumes a blob only if its connection just ends.
                    listen {self.address}:{PORT} ssl;
                    ssl_certificate {cert};
                    ssl_certificate_key {key};
                    location / {{
                        proxy_pass https://pullthru;
                        proxy_http_version 1.1;
                        proxy_set_header Connection "";
                        proxy_set_header Host $http_host;
                        proxy_buffering off;
                        proxy_next_upstream error timeout;
                        proxy_ssl_verify on;
                        proxy_ssl_trusted_certificate {self._authority.cert};
                        proxy_ssl_server_name on;
                        proxy_ssl_name {HOST};
                    }}
                }}
            }}
        """

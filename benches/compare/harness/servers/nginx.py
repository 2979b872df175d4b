"""nginx serving the lab's content as static files, tuned for each kind of work."""

from pathlib import Path

from ..content import MANIFEST_TYPE, REPOSITORY, Item
from ..lab import Lab
from ..process import Process
from .base import Server


class Nginx(Server):
    """Knows the tags that exist when it starts."""

    name = "nginx"

    def __init__(self, lab: Lab, *, tls: bool = True, cold_disk: bool = False) -> None:
        super().__init__(lab, tls=tls)
        self._cold_disk = cold_disk
        self._access_log = self.directory / "access.log"

    def blob_file(self, blob: Item) -> Path:
        return self.lab.content.file(blob)

    def _core(self) -> int:
        return self.lab.settings.server_core

    def _protocols(self) -> str:
        return "ssl http2" if self.endpoint.ca else ""

    def _tuning(self) -> str:
        # Reading on threads helps latency from a cold disk, and costs CPU otherwise.
        return f"""\
    access_log {self._access_log} combined buffer=256k flush=1s;
    output_buffers 2 256k;
    aio {"threads" if self._cold_disk else "off"};"""

    def _launch(self) -> Process:
        config = self.directory / "nginx.conf"
        config.write_text(self._config())
        command = ["nginx", "-e", "stderr", "-p", str(self.directory)]
        return Process([*command, "-c", str(config)], self._core(), self.log)

    def _config(self) -> str:
        tags = "\n".join(
            f"""\
        location = {manifest.path} {{
            default_type {MANIFEST_TYPE};
            add_header Docker-Content-Digest sha256:{manifest.sha256};
        }}"""
            for manifest in self.lab.content.tags
        )
        return f"""\
daemon off;
# One core needs one worker, and without a master it can run in a user namespace.
master_process off;
user root root;
pid nginx.pid;
pcre_jit on;
events {{ worker_connections 4096; }}
http {{
    client_body_temp_path temp;
    proxy_temp_path temp;
    fastcgi_temp_path temp;
    uwsgi_temp_path temp;
    scgi_temp_path temp;

    sendfile {"off" if self.endpoint.ca else "on"};
    tcp_nopush on;
    open_file_cache max=2000;
    keepalive_requests 100000000;
    http2_chunk_size 16k;
{self._tuning()}

    ssl_protocols TLSv1.3;
    ssl_certificate {self.lab.identity.cert};
    ssl_certificate_key {self.lab.identity.key};

    server {{
        listen {self.endpoint.address} backlog=4096 {self._protocols()};
        root {self.lab.content.root};
        location = /v2/ {{
            add_header Docker-Distribution-API-Version registry/2.0;
            return 200 "{{}}";
        }}
{tags}
        location ~ ^/v2/{REPOSITORY}/manifests/(sha256:.+) {{
            default_type {MANIFEST_TYPE};
            add_header Docker-Content-Digest $1;
        }}
        location ~ ^/v2/{REPOSITORY}/blobs/(sha256:.+) {{
            default_type application/octet-stream;
            add_header Docker-Content-Digest $1;
        }}
    }}
}}
"""

"""A real MinIO, and its buckets as a mirror lays them out."""

import hashlib
import hmac
import json
import signal
import ssl
import time
import uuid
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPSConnection
from xml.etree import ElementTree

from harness import network, sandbox
from harness.process import DEADLINE_SECONDS, Daemon

HOSTS = {"s3.test": network.SITE, "s3.cloud.test": network.INTERNET}
PORT = 9000
REGION = "us-east-1"
KEY_ID = "mirror"
SECRET = "bucket-s3cret"
CREDENTIALS = {"AWS_ACCESS_KEY_ID": KEY_ID, "AWS_SECRET_ACCESS_KEY": SECRET}
PREFIX = "site/mirror"


class Minio:
    """With an authority, it speaks TLS."""

    def __init__(self, host="s3.test", authority=None):
        self.host = host
        self.endpoint = f"{'https' if authority else 'http'}://{host}:{PORT}"
        self._authority = authority
        self._command = [
            *("minio", "server", "--address", f"{network.add_host(host, HOSTS[host])}:{PORT}"),
            *("--certs-dir", _certificates(host, authority), sandbox.new_directory("minio")),
        ]

    def __enter__(self):
        settings = {
            "MINIO_ROOT_USER": KEY_ID,
            "MINIO_ROOT_PASSWORD": SECRET,
            "MINIO_BROWSER": "off",
            "MINIO_UPDATE": "off",
        }
        self._daemon = Daemon("minio", self._command, ready=self._ready, env=settings)
        return self

    def __exit__(self, *_):
        self._daemon.stop()

    def new_bucket(self):
        bucket = Bucket(self, f"images-{uuid.uuid4().hex[:8]}")
        self.request("PUT", f"/{bucket.name}")
        return bucket

    @contextmanager
    def stopped(self):
        self.__exit__()
        try:
            yield
        finally:
            self.__enter__()

    @contextmanager
    def frozen(self):
        """It still accepts connections, and never answers."""
        self._daemon._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._daemon._process.send_signal(signal.SIGCONT)

    def wait_until(self, condition, what):
        self._daemon.wait_until(condition, what)

    def request(self, method, path, query="", body=b""):
        options = {"timeout": DEADLINE_SECONDS, "source_address": (network.GATEWAY, 0)}
        if self._authority:
            context = ssl.create_default_context(cafile=self._authority.cert)
            connection = HTTPSConnection(self.host, PORT, context=context, **options)
        else:
            connection = HTTPConnection(self.host, PORT, **options)
        with closing(connection):
            headers = _signed_headers(method, f"{self.host}:{PORT}", path, query)
            connection.request(method, f"{path}?{query}", body, headers)
            reply = connection.getresponse()
            content = reply.read()
        if reply.status >= 300:
            raise OSError(f"{method} {path}: {reply.status} {content}")
        return content

    def _ready(self):
        try:
            self.request("GET", "/")
        except OSError:
            return False
        return True


class Bucket:
    """Keys are given without the prefix."""

    def __init__(self, server, name):
        self.server = server
        self.name = name
        self.url = f"s3://{name}/{PREFIX}"
        # What a mirror needs to use it.
        self.environment = CREDENTIALS | {
            "PULLTHRU_STORAGE_S3": self.url,
            "AWS_ENDPOINT_URL": server.endpoint,
            "AWS_REGION": REGION,
            "NO_PROXY": server.host,
        }

    def objects(self):
        """Each key's ETag and the time that it was written."""
        listing = ElementTree.fromstring(self.server.request("GET", f"/{self.name}", "list-type=2"))
        return {
            entry.findtext("{*}Key").removeprefix(f"{PREFIX}/"): (
                entry.findtext("{*}ETag").strip('"'),
                entry.findtext("{*}LastModified"),
            )
            for entry in listing.iterfind("{*}Contents")
        }

    def read(self, key):
        return self.server.request("GET", self._path(key))

    def write(self, key, data):
        self.server.request("PUT", self._path(key), body=data)

    def delete(self, key):
        self.server.request("DELETE", self._path(key))

    def tagged(self, image):
        """The digest that the image's tag stands for here."""
        return json.loads(self.read(tag_key(image)))["value"]

    def wait_for(self, *contents):
        """Uploads happen in the background. A record is written after its blob."""
        keys = set(map(record_key, contents))
        self.server.wait_until(lambda: keys <= self.objects().keys(), f"hold {keys}")

    def _path(self, key):
        return f"/{self.name}/{PREFIX}/{key}"


def blob_key(content):
    return f"blobs/{content.digest.replace(':', '/')}"


def record_key(content):
    return f"records/{content.digest.replace(':', '/')}"


def repository_key(image, name):
    return f"repositories/{image.full_reference.partition('/')[0]}/{image.repository}/_{name}"


def tag_key(image):
    return repository_key(image, f"tags/{image.tag}")


def _certificates(host, authority):
    directory = sandbox.new_directory("certs")
    if authority:
        for name, file in zip(("public.crt", "private.key"), authority.issue(host), strict=True):
            sandbox.write(directory / name, file.read_text())
    return directory


def _signed_headers(method, host, path, query):
    """Signature Version 4, for a path and a query that are already in canonical form."""
    now, payload = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime()), "UNSIGNED-PAYLOAD"
    headers = {"host": host, "x-amz-content-sha256": payload, "x-amz-date": now}
    names, lines = ";".join(headers), [f"{name}:{value}" for name, value in headers.items()]
    request = "\n".join([method, path, query, *lines, "", names, payload])
    scope = f"{now[:8]}/{REGION}/s3/aws4_request"
    text = f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{hashlib.sha256(request.encode()).hexdigest()}"
    signature = f"AWS4{SECRET}".encode()
    for part in (*scope.split("/"), text):
        signature = hmac.digest(signature, part.encode(), "sha256")
    proof = f"Credential={KEY_ID}/{scope}, SignedHeaders={names}, Signature={signature.hex()}"
    return headers | {"authorization": f"AWS4-HMAC-SHA256 {proof}"}

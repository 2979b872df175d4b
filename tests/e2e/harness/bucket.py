"""An S3 bucket in a real MinIO, on the site's network."""

from harness import network, sandbox
from harness.process import Daemon, run, succeeds

HOST = "s3.test"
PORT = 9000
NAME = "images"
REGION = "us-east-1"
CREDENTIALS = {"AWS_ACCESS_KEY_ID": "mirror", "AWS_SECRET_ACCESS_KEY": "bucket-s3cret"}


class Bucket:
    endpoint = f"http://{HOST}:{PORT}"
    url = f"s3://{NAME}/mirror"
    # What a mirror needs to use it.
    environment = CREDENTIALS | {
        "PULLTHRU_STORAGE_S3": url,
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_REGION": REGION,
        "NO_PROXY": HOST,
    }

    def __enter__(self):
        address = network.add_host(HOST, network.SITE)
        user, password = CREDENTIALS.values()
        self._daemon = Daemon(
            "minio",
            ["minio", "server", "--address", f"{address}:{PORT}", sandbox.new_directory("minio")],
            ready=lambda: succeeds(self._request, "PUT"),
            env={
                "MINIO_ROOT_USER": user,
                "MINIO_ROOT_PASSWORD": password,
                "MINIO_BROWSER": "off",
                "MINIO_UPDATE": "off",
            },
        )
        return self

    def __exit__(self, *_):
        self._daemon.stop()

    def wait_for(self, blob):
        """Uploads happen in the background."""
        name = blob.digest.removeprefix("sha256:")
        self._daemon.wait_until(lambda: name in self._request("GET"), f"hold {name}")

    def _request(self, method):
        return run(
            *("curl", "--silent", "--fail-with-body", "--request", method),
            *("--aws-sigv4", f"aws:amz:{REGION}:s3", "--user", ":".join(CREDENTIALS.values())),
            *("--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD", f"{self.endpoint}/{NAME}"),
        )

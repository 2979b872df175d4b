"""One certificate and one set of TLS parameters for every server."""

import subprocess
from dataclasses import dataclass
from pathlib import Path

CLIENT_CONFIG = Path(__file__).resolve().parent.parent / "openssl.cnf"
# The same as in CLIENT_CONFIG, for h2load, which overrides that file.
VERSION = "TLSv1.3"
CIPHER = "TLS_AES_128_GCM_SHA256"
GROUP = "X25519"


@dataclass(frozen=True)
class Identity:
    """An ECDSA P-256 certificate for 127.0.0.1, and the CA that signed it."""

    ca: Path
    cert: Path
    key: Path


def issue(directory: Path) -> Identity:
    ca, ca_key = directory / "ca.crt", directory / "ca.key"
    identity = Identity(ca, directory / "server.crt", directory / "server.key")
    _certify(
        "benchmark CA",
        ["-out", str(ca), "-keyout", str(ca_key)],
        ["basicConstraints=critical,CA:TRUE", "keyUsage=critical,keyCertSign"],
    )
    _certify(
        "benchmark server",
        ["-out", str(identity.cert), "-keyout", str(identity.key)]
        + ["-CA", str(ca), "-CAkey", str(ca_key)],
        ["subjectAltName=IP:127.0.0.1", "extendedKeyUsage=serverAuth"],
    )
    return identity


def _certify(name: str, files: list[str], extensions: list[str]) -> None:
    command = ["openssl", "req", "-x509", "-noenc", "-subj", f"/CN={name}", *files]
    command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    for extension in extensions:
        command += ["-addext", extension]
    subprocess.run(command, check=True, capture_output=True)

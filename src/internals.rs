//! What the fuzz targets and benches reach for. Not a stable interface.

pub use crate::{
    cache::Locator,
    config::{HostList, Patterns, Proxy, Sources},
    egress::{Target, tunnel::open as open_tunnel},
    oci::{Algorithm, ByteRange, ContentRange, Digest, Manifest, Name, Reference, Registry, Repository},
    server::{
        htpasswd::Table as Htpasswd,
        intercept::parse as parse_connect,
        route::{Route, parse as parse_route},
    },
    store::{read_at, read_if_resident},
    text::decode,
    tls::pem::{certificates, encode as to_pem, private_key},
    upstream::{
        Challenge,
        exchange::{resolve, retry_after},
        keychain::Accounts,
        remote::next_page,
    },
};

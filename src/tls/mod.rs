//! Whom we trust, and which certificate answers which name.

mod authority;
pub(crate) mod constraints;
pub(crate) mod pem;
mod serving;
mod summary;
mod trust;

use std::sync::{Arc, LazyLock};

pub use authority::Authority;
pub use pem::{certificates, encode as to_pem, read_certificates};
use rustls::crypto::{CryptoProvider, aws_lc_rs};
pub use serving::Certificates;
pub use summary::{Summary, fingerprint};
pub use trust::{Rejection, Trust, system_roots};

/// AES-128-GCM comes first, because it is the cheapest per byte wherever AES is in hardware.
static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
    use aws_lc_rs::cipher_suite::*;
    let cheapest =
        [TLS13_AES_128_GCM_SHA256, TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256, TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256];
    let mut provider = aws_lc_rs::default_provider();
    provider.cipher_suites.sort_by_key(|suite| !cheapest.contains(suite));
    // A post-quantum key share makes a ClientHello large enough to upset middleboxes.
    provider.kx_groups.sort_by_key(|group| group.name() != rustls::NamedGroup::X25519);
    Arc::new(provider)
});

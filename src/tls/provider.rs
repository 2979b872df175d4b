//! The cryptography under every TLS connection.

use std::sync::{Arc, LazyLock};

use rustls::{
    CipherSuite, NamedGroup,
    crypto::{CryptoProvider, aws_lc_rs, ring},
};

/// AES-128-GCM comes first, because it is the cheapest per byte wherever AES is in hardware.
const CHEAPEST: [CipherSuite; 3] = [
    CipherSuite::TLS13_AES_128_GCM_SHA256,
    CipherSuite::TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256,
    CipherSuite::TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256,
];

pub static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
    let mut provider = aws_lc_rs::default_provider();
    if is_ring_faster() {
        provider.cipher_suites = ring::DEFAULT_CIPHER_SUITES.to_vec();
    }
    provider.cipher_suites.sort_by_key(|suite| !CHEAPEST.contains(&suite.suite()));
    // A post-quantum key share makes a ClientHello large enough to upset middleboxes.
    provider.kx_groups.sort_by_key(|group| group.name() != NamedGroup::X25519);
    Arc::new(provider)
});

/// AWS-LC uses vector AES only together with AVX-512, which AMD's Zen 3 lacks. ring needs only AVX2.
fn is_ring_faster() -> bool {
    cfg_select! {
        target_arch = "x86_64" => is_x86_feature_detected!("vaes") && !is_x86_feature_detected!("avx512f"),
        _ => false,
    }
}

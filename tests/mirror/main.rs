//! Drives the real `pullthru` process against scriptable stand-ins on loopback. Start with [`support::Site`].

#[allow(dead_code, unused_imports)]
mod support;

mod pulls;

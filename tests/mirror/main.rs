//! Drives the real `pullthru` process against scriptable stand-ins on loopback. Start with [`support::Site`].

mod support;

mod certificates;
mod chaos;
mod configuration;
mod credentials;
mod disk;
mod intercept;
mod limits;
mod listeners;
mod outages;
mod parts;
mod policy;
mod private;
mod proxies;
mod pulls;
mod read_ahead;
mod restarts;
mod routing;
mod telemetry;
mod transfers;
mod upstreams;

use std::{
    fs,
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use rustls::{
    ClientConfig, ClientConnection, RootCertStore, ServerConnection,
    crypto::aws_lc_rs,
    pki_types::{CertificateDer, UnixTime},
    time_provider::TimeProvider,
};
use tempfile::TempDir;

use super::load;
use crate::{store::Layout, tls::Certificates};

const DAY: Duration = Duration::from_secs(24 * 60 * 60);

struct Mirror {
    certificates: Arc<Certificates>,
    folder: TempDir,
}

#[derive(Debug)]
struct Clock(SystemTime);

impl TimeProvider for Clock {
    fn current_time(&self) -> Option<UnixTime> {
        self.0.duration_since(UNIX_EPOCH).ok().map(UnixTime::since_unix_epoch)
    }
}

impl Mirror {
    /// `@` in the settings stands for a scratch folder.
    fn open(settings: &str) -> Self {
        let folder = TempDir::new().unwrap();
        let file = format!("data_dir = '@/data'\ntls.names = ['mirror.example']\n{settings}");
        let config = load(&file.replace('@', folder.path().to_str().unwrap()), &[], &[]).unwrap();
        Layout::prepare(&config.data_dir).unwrap();
        Self { certificates: Certificates::open(Arc::new(config)).unwrap(), folder }
    }

    /// The certificate for `name`, if a client that trusts the local CA accepts it at that time.
    fn served(&self, name: &str, now: SystemTime) -> Result<CertificateDer<'static>, rustls::Error> {
        self.served_under(self.certificates.authority.certificate(), name, now)
    }

    fn served_under(
        &self,
        root: &CertificateDer<'_>,
        name: &str,
        now: SystemTime,
    ) -> Result<CertificateDer<'static>, rustls::Error> {
        let mut roots = RootCertStore::empty();
        roots.add(root.clone())?;
        let config = ClientConfig::builder_with_details(aws_lc_rs::default_provider().into(), Arc::new(Clock(now)));
        let config = config.with_safe_default_protocol_versions()?.with_root_certificates(roots).with_no_client_auth();
        let mut client = ClientConnection::new(config.into(), name.to_owned().try_into().unwrap())?;
        let mut server = ServerConnection::new(self.certificates.server_config())?;
        // The second round allows for a retried hello.
        for _ in 0..2 {
            let (mut out, mut back) = (Vec::new(), Vec::new());
            client.write_tls(&mut out).unwrap();
            server.read_tls(&mut &out[..]).unwrap();
            server.process_new_packets()?;
            server.write_tls(&mut back).unwrap();
            client.read_tls(&mut &back[..]).unwrap();
            client.process_new_packets()?;
        }
        assert!(!client.is_handshaking());
        Ok(client.peer_certificates().unwrap()[0].clone())
    }
}

#[test]
fn the_mirrors_and_the_upstreams_names_are_served_and_no_others() {
    for settings in ["", "tls.name_constraints = true"] {
        let (mirror, now) = (Mirror::open(settings), SystemTime::now());
        for name in ["mirror.example", "localhost", "127.0.0.1", "::1", "quay.io", "registry-1.docker.io"] {
            assert_eq!(mirror.served(name, now).err(), None, "{name} with {settings:?}");
        }
        for name in ["ghcr.io", "cdn.quay.io", "other.example"] {
            assert!(mirror.served(name, now).is_err(), "{name}");
            assert!(mirror.certificates.server_config_for(name).is_none(), "{name}");
        }
    }
}

#[test]
fn certificates_are_kept_for_ten_days_and_then_renewed() {
    for name in ["mirror.example", "quay.io"] {
        let (mirror, start) = (Mirror::open(""), SystemTime::now());
        let first = mirror.served(name, start).unwrap();
        for (days, is_kept) in [(9, true), (10, false)] {
            mirror.certificates.refresh(start + days * DAY);
            assert_eq!(mirror.served(name, start + days * DAY).unwrap() == first, is_kept, "{name} on day {days}");
        }
    }
}

#[test]
fn a_year_of_refreshes_always_leaves_weeks_in_hand() {
    let (mirror, start) = (Mirror::open(""), SystemTime::now());
    assert!(mirror.served("mirror.example", start + 31 * DAY).is_err());
    for day in (0..365).step_by(3) {
        let now = start + day * DAY;
        mirror.certificates.refresh(now);
        assert!(mirror.certificates.expires() > now + 19 * DAY, "day {day}");
        assert_eq!(mirror.served("quay.io", now + 19 * DAY).err(), None, "day {day}");
    }
}

#[test]
fn a_clock_that_was_set_back_gets_a_certificate_that_is_valid_now() {
    let (mirror, now) = (Mirror::open(""), SystemTime::now());
    mirror.certificates.refresh(now + 100 * DAY);
    assert!(mirror.served("mirror.example", now).is_err());
    mirror.certificates.refresh(now);
    assert_eq!(mirror.served("mirror.example", now).err(), None);
}

#[test]
fn a_node_whose_clock_is_hours_behind_accepts_a_new_certificate() {
    assert_eq!(Mirror::open("").served("mirror.example", SystemTime::now() - DAY / 2).err(), None);
}

#[test]
fn a_supplied_pair_serves_while_it_is_there_and_a_bad_one_changes_nothing() {
    let (mirror, now) = (Mirror::open("tls.cert = '@/tls.crt'\ntls.key = '@/tls.key'"), SystemTime::now());
    let [one, two] = [(); 2].map(|()| rcgen::generate_simple_self_signed(["mirror.example".to_owned()]).unwrap());
    let local = mirror.certificates.authority.certificate();
    assert_eq!(mirror.served("mirror.example", now).err(), None);
    for (step, cert, key, root) in [
        ("first pair", one.cert.pem(), one.signing_key.serialize_pem(), one.cert.der()),
        ("half a rotation", two.cert.pem(), one.signing_key.serialize_pem(), one.cert.der()),
        ("garbage", "garbage".into(), two.signing_key.serialize_pem(), one.cert.der()),
        ("second pair", two.cert.pem(), two.signing_key.serialize_pem(), two.cert.der()),
        ("emptied", String::new(), String::new(), local),
    ] {
        fs::write(mirror.folder.path().join("tls.crt"), cert).unwrap();
        fs::write(mirror.folder.path().join("tls.key"), key).unwrap();
        mirror.certificates.refresh(now);
        assert_eq!(mirror.served_under(root, "mirror.example", now).err(), None, "{step}");
        assert_eq!(mirror.served("quay.io", now).err(), None, "{step}");
    }
}

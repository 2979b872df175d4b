//! The files that a configuration points at: PEM, credentials and htpasswd, in any encoding.

#![no_main]

use pullthru::internals::{Accounts, Htpasswd, certificates, decode, private_key, to_pem};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(found) = certificates(bytes) {
        assert_eq!(certificates(found.iter().map(to_pem).collect::<String>().as_bytes()).unwrap(), found);
    }
    let key = private_key(bytes).ok();
    let Ok(text) = decode(bytes) else { return };
    assert!(!text.contains(['\r', '\u{feff}']));

    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let windows: Vec<_> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(decode(&windows).unwrap(), text);
    // A key in DER is lost by the change of encoding, but none is ever altered.
    assert!(private_key(&windows).ok().is_none_or(|again| Some(again) == key));

    // Lines stand alone, so a file is good exactly when each of them is.
    assert_eq!(Htpasswd::parse(&text).is_ok(), text.lines().all(|line| Htpasswd::parse(line).is_ok()));
    match Accounts::parse(&text) {
        Ok(_) => assert!(text.trim_start().starts_with(['{', '['])),
        Err(error) => assert!(!format!("{error:#}").contains(char::is_control), "{error:#}"),
    }
});

//! The line that each request leaves. It bypasses `tracing`, whose formatter costs more than the cache lookup.

use std::{cell::RefCell, io::Write, sync::OnceLock, time::SystemTime};

use serde::Serialize;

use super::sink::Sink;
use crate::config::LogFormat;

/// Unset while the access log is off.
pub(super) static FORMAT: OnceLock<LogFormat> = OnceLock::new();

thread_local! {
    static LINE: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

#[derive(Serialize)]
pub struct Access<'a> {
    pub client: &'a str,
    pub method: &'a str,
    pub path: &'a str,
    pub status: u16,
    pub cache: &'a str,
    pub bytes: u64,
    pub micros: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<&'a str>,
}

impl Access<'_> {
    pub fn log(&self) {
        let Some(format) = FORMAT.get() else { return };
        LINE.with_borrow_mut(|line| {
            line.clear();
            let now = humantime::format_rfc3339_micros(SystemTime::now());
            // Neither a vector nor the sink refuses a write.
            let _ = match format {
                LogFormat::Text => write!(line, "{now}  INFO").and_then(|()| self.write_text(line)),
                LogFormat::Json => serde_json::to_writer(
                    &mut *line,
                    &Stamped { timestamp: now.to_string(), level: "INFO", access: self },
                )
                .map_err(Into::into),
            };
            line.push(b'\n');
            let _ = Sink.write(line);
        });
    }

    /// hyper lets no space or control character into a method or a path.
    fn write_text(&self, line: &mut Vec<u8>) -> std::io::Result<()> {
        let [mut status, mut bytes, mut micros] = [itoa::Buffer::new(); 3];
        for (label, value) in [
            (" client=", self.client),
            (" method=", self.method),
            (" path=", self.path),
            (" status=", status.format(self.status)),
            (" cache=", self.cache),
            (" bytes=", bytes.format(self.bytes)),
            (" micros=", micros.format(self.micros)),
        ] {
            line.extend_from_slice(label.as_bytes());
            line.extend_from_slice(value.as_bytes());
        }
        self.error.map_or(Ok(()), |error| write!(line, " error={error:?}"))
    }
}

#[derive(Serialize)]
struct Stamped<'a> {
    timestamp: String,
    level: &'a str,
    #[serde(flatten)]
    access: &'a Access<'a>,
}

//! Selects and opens the back end for a URL.

use std::path::PathBuf;
use std::sync::Arc;

use super::Provider;
use crate::broker::engine::EngineGuard;
use crate::error::{Error, Result};
use crate::settings::BrokerSettings;

const SCHEME_HINT: &str =
    "use mem://, file://<directory>, amqp://<host>, amqps://<host> or unix://<path>";

impl Provider {
    /// Errors never quote `url`, because it may contain a password.
    pub(crate) fn from_url(url: &str, settings: BrokerSettings) -> Result<Self> {
        let Some((scheme, location)) = url.trim().split_once("://") else {
            return Err(Error::InvalidUrl(format!("no scheme was found; {SCHEME_HINT}")));
        };
        let engine = match scheme.to_ascii_lowercase().as_str() {
            "mem" if location.is_empty() || location == "/" => {
                EngineGuard::create_in_memory(settings)?
            }
            "mem" => {
                return Err(Error::InvalidUrl(
                    "mem:// accepts no name or options, because it always creates a new broker"
                        .into(),
                ));
            }
            "file" => open_directory(location, settings)?,
            #[cfg(feature = "amqp")]
            "amqp" | "amqps" | "unix" => return Self::open_remote(url, settings),
            #[cfg(not(feature = "amqp"))]
            "amqp" | "amqps" | "unix" => {
                return Err(Error::Unsupported("an AMQP URL requires the `amqp` feature".into()));
            }
            "tcp" | "ssl" | "nio" => {
                return Err(Error::InvalidUrl(format!(
                    "{scheme}:// selects ActiveMQ's native protocol; connect to the same broker with amqp:// or amqps://"
                )));
            }
            _ => {
                return Err(Error::InvalidUrl(format!("the scheme is unknown; {SCHEME_HINT}")));
            }
        };
        Ok(Self::Embedded(Arc::new(engine)))
    }

    #[cfg(feature = "amqp")]
    fn open_remote(url: &str, mut settings: BrokerSettings) -> Result<Self> {
        // A test shares its manual clock with a server, so that timestamps follow that clock.
        let clock = settings.clock.take();
        if settings.requires_embedded_broker() {
            return Err(Error::InvalidSettings(
                "a remote broker has its own policy, memory and disk settings; set only `limits` with an AMQP URL".into(),
            ));
        }
        settings.limits.validate()?;
        Ok(Self::Amqp(Arc::new(crate::amqp::Provider::from_url(url, settings.limits, clock)?)))
    }
}

/// Opens the store at `location`, which is the part of a URL after `file://`.
fn open_directory(location: &str, settings: BrokerSettings) -> Result<EngineGuard> {
    if location.is_empty() {
        return Err(Error::InvalidUrl(
            "file:// needs a directory, as in file://data or file:///var/lib/app".into(),
        ));
    }
    if location.contains(['?', '#']) {
        return Err(Error::InvalidUrl(
            "file:// accepts no options; encode `?` and `#` in a path as %3F and %23".into(),
        ));
    }
    let directory = resolve_file_path(location)
        .ok_or_else(|| Error::InvalidUrl("the path cannot be resolved to a directory".into()))?;
    EngineGuard::open_store(settings, Arc::new(crate::store::OsDisk::new(&directory)))
}

/// Converts `/absolute`, `localhost/absolute` or `relative` to an absolute path.
///
/// The path rules are those of the WHATWG URL Standard: tabs and newlines are ignored, a backslash
/// is a separator, and `..` is resolved without following symbolic links.
fn resolve_file_path(location: &str) -> Option<PathBuf> {
    use percent_encoding::percent_decode_str;

    let (is_absolute, path) = match location.split_once('/') {
        Some((host, _)) if host.is_empty() || host.eq_ignore_ascii_case("localhost") => {
            (true, &location[host.len()..])
        }
        _ => (false, location),
    };
    let mut base = if is_absolute {
        // An absolute Windows path starts with its drive letter.
        PathBuf::from(if cfg!(windows) { "" } else { "/" })
    } else {
        std::env::current_dir().ok()?
    };
    let path = path.trim_end_matches(|character| character <= ' ').replace(['\t', '\n', '\r'], "");
    let is_drive = |segment: &str| matches!(segment.as_bytes(), [letter, b':' | b'|'] if letter.is_ascii_alphabetic());

    let mut segments: Vec<String> = Vec::new();
    for segment in path.split(['/', '\\']) {
        match (&*percent_decode_str(segment).decode_utf8_lossy(), segments.last()) {
            (".", _) => {}
            ("..", Some(parent)) if is_drive(parent) => {}
            ("..", Some(_)) => _ = segments.pop(),
            ("..", None) => _ = base.pop(),
            (_, None) if is_absolute && is_drive(segment) => {
                segments.push(segment.replace('|', ":"))
            }
            _ => segments.push(segment.to_owned()),
        }
    }

    // Append to a string, because `PathBuf::push` discards `base` for a leading separator.
    let mut directory = base.join("").into_os_string();
    let encoded_path = segments.join(std::path::MAIN_SEPARATOR_STR);
    let decoded_path =
        percent_decode_str(encoded_path.trim_start_matches(std::path::MAIN_SEPARATOR));
    cfg_select! {
        unix => directory.push(<std::ffi::OsString as std::os::unix::ffi::OsStringExt>::from_vec(decoded_path.collect())),
        _ => directory.push(&*decoded_path.decode_utf8().ok()?),
    }
    Some(PathBuf::from(directory)).filter(|directory| directory.is_absolute())
}

// The `amqp` feature provides the `url` crate, which is the reference implementation.
#[cfg(all(test, unix, feature = "amqp"))]
mod tests {
    use url::Url;

    use super::resolve_file_path;

    #[test]
    fn resolved_file_path_matches_url_crate() {
        const SEGMENTS: [&str; 18] = [
            "",
            ".",
            "..",
            "%2e",
            ".%2E",
            "data",
            "My Data",
            "my%20data",
            "%2Fa",
            "%ff",
            "100%",
            "%252e",
            "é",
            "a\\b",
            "a\tb",
            "a\u{1}",
            "C:",
            "c|",
        ];
        let base_url = Url::from_directory_path(std::env::current_dir().unwrap()).unwrap();
        for prefix in ["/", "LocalHost/", "relative/", "./"] {
            for first in SEGMENTS {
                for second in SEGMENTS {
                    for third in SEGMENTS {
                        let location = format!("{prefix}{first}/{second}/{third}");
                        let url = match prefix {
                            "/" | "LocalHost/" => Url::parse(&format!("file://{location}")),
                            _ => base_url.join(&format!("./{location}")),
                        };
                        let expected = url.unwrap().to_file_path().ok();
                        assert_eq!(resolve_file_path(&location), expected, "{location:?}");
                    }
                }
            }
        }
    }
}

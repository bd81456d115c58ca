//! Reads settings from a TOML or JSON file.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::de::DeserializeOwned;

use super::factory::SecretString;
use super::{BrokerSettings, FactorySettings};
use crate::error::{Error, Result};
use crate::util::escape::{Escaped, truncate_str};

const MAX_FILE_BYTES: u64 = 4 << 20;
const MAX_ERROR_BYTES: usize = 1024;

/// A broker URL with the settings for the broker and for its connection factory. Pass it to
/// [`ConnectionFactory::from_settings`](crate::ConnectionFactory::from_settings). It replaces the
/// JNDI configuration of a Java application.
///
/// `Settings` implements `Deserialize`, so it can be a field of an application's own settings.
///
/// ```
/// use nookmq::{ConnectionFactory, Settings};
///
/// let settings = Settings::from_toml(r#"
///     url = "mem://"
///
///     [broker.policies."payments.>"]
///     memory_limit = "64MiB"
///     backoff = "30s"
/// "#)?;
/// let factory = ConnectionFactory::from_settings(settings)?;
/// # Ok::<(), nookmq::Error>(())
/// ```
#[derive(Clone, Debug, serde::Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table of url, broker and factory")]
pub struct Settings {
    /// The URL may contain a password. `deserialize_with` preserves the "missing field" error.
    #[serde(deserialize_with = "serde::Deserialize::deserialize")]
    pub(crate) url: SecretString,
    /// The settings of an embedded broker. For a remote broker, only the limits may be set.
    #[serde(default)]
    pub broker: BrokerSettings,
    /// The settings that the factory applies to its connections.
    #[serde(default)]
    pub factory: FactorySettings,
    /// The settings for [`ServerBuilder::settings`](crate::ServerBuilder::settings). A connection
    /// factory does not use them.
    #[cfg(feature = "server")]
    #[serde(default)]
    pub server: super::ServerSettings,
}

impl Settings {
    /// Reads a UTF-8 file of up to 4 MiB. The format is JSON if the file name ends in `.json`, and
    /// TOML otherwise.
    ///
    /// # Errors
    ///
    /// Returns [`Error::InvalidSettings`] with the file name, line number, key and cause. The error
    /// never quotes the line, the URL or the password.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        parse_file(path.as_ref())
    }

    /// Parses TOML text. The errors are the same as for [`from_file`](Self::from_file).
    pub fn from_toml(text: &str) -> Result<Self> {
        parse_toml(text).map_err(Error::InvalidSettings)
    }

    /// Parses JSON text. The errors are the same as for [`from_file`](Self::from_file).
    pub fn from_json(text: &str) -> Result<Self> {
        parse_json(text).map_err(Error::InvalidSettings)
    }

    /// Replaces the URL, for example with one from an environment variable.
    #[must_use]
    pub fn with_url(mut self, url: impl Into<String>) -> Self {
        self.url = SecretString(url.into());
        self
    }
}

#[cfg(feature = "server")]
impl super::ServerSettings {
    /// Reads the tables `broker` and `server` of a settings file. The file may also contain the
    /// keys `url` and `factory`, which only clients use.
    ///
    /// # Errors
    ///
    /// Returns the errors of [`Settings::from_file`].
    pub fn from_file(path: impl AsRef<Path>) -> Result<(BrokerSettings, Self)> {
        #[derive(Default, serde::Deserialize)]
        #[serde(default, deny_unknown_fields, expecting = "a table of broker and server")]
        struct ServerFile {
            broker: BrokerSettings,
            server: super::ServerSettings,
            #[serde(rename = "url")]
            _url: Option<SecretString>,
            #[serde(rename = "factory")]
            _factory: FactorySettings,
        }

        let ServerFile { broker, server, .. } = parse_file(path.as_ref())?;
        Ok((broker, server))
    }
}

fn parse_file<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let is_json = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"));
    let parse = if is_json { parse_json } else { parse_toml };
    read_text_file(path).and_then(|text| parse(&text)).map_err(|message| {
        Error::InvalidSettings(format!("{}: {message}", Escaped(&path.to_string_lossy())))
    })
}

fn read_text_file(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| error.to_string())?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(format!("the file size exceeds the limit of {MAX_FILE_BYTES} bytes"));
    }
    String::from_utf8(bytes).map_err(|error| {
        let line = get_line_number(error.as_bytes(), error.utf8_error().valid_up_to());
        format!("line {line}: the file is not valid UTF-8")
    })
}

fn get_line_number(text: &[u8], offset: usize) -> usize {
    1 + text.iter().take(offset).filter(|byte| **byte == b'\n').count()
}

fn parse_toml<T: DeserializeOwned>(text: &str) -> Result<T, String> {
    let format_error = |key: &dyn fmt::Display, error: &toml::de::Error| {
        let line = error.span().map_or(1, |span| get_line_number(text.as_bytes(), span.start));
        format_parse_error(line, &key.to_string(), error.message())
    };
    let document = toml::Deserializer::parse(text).map_err(|error| format_error(&".", &error))?;
    serde_path_to_error::deserialize(document)
        .map_err(|error| format_error(error.path(), error.inner()))
}

fn parse_json<T: DeserializeOwned>(text: &str) -> Result<T, String> {
    let format_error = |key: &dyn fmt::Display, error: &serde_json::Error| {
        let message = error.to_string();
        let position_suffix = format!(" at line {} column {}", error.line(), error.column());
        let message = message.trim_end_matches(&position_suffix);
        if error.is_data() {
            return format_parse_error(error.line(), &key.to_string(), message);
        }
        // After a syntax error, the last segment of the key is `?` if the parser did not read it.
        let key = key.to_string();
        let key = if key.ends_with('?') { "." } else { &key };
        format_parse_error(error.line(), key, &format!("invalid JSON: {message}"))
    };
    let mut document = serde_json::Deserializer::from_str(text.trim_start_matches('\u{feff}'));
    let settings = serde_path_to_error::deserialize(&mut document)
        .map_err(|error| format_error(error.path(), error.inner()))?;
    document.end().map(|()| settings).map_err(|error| format_error(&".", &error))
}

/// `key` is `.` for the whole document.
fn format_parse_error(line: usize, key: &str, message: &str) -> String {
    // The parser's message quotes a URL under the wrong key, including its password. A value of
    // the wrong type in the table of users may be a password too.
    let may_contain_secret = |text: &str| text.contains("://") || text.contains('@');
    let message = match message.rfind("expected ").map(|offset| &message[offset..]) {
        _ if !may_contain_secret(message) && !key.starts_with("server.users") => message,
        Some(expected) if !may_contain_secret(expected) => expected,
        _ => "invalid key or value (redacted because it may contain a password)",
    };
    let message = Escaped(truncate_str(message, MAX_ERROR_BYTES));
    if key == "." || may_contain_secret(key) {
        return format!("line {line}: {message}");
    }
    let key = Escaped(truncate_str(key, MAX_ERROR_BYTES));
    format!("line {line}: {key}: {message}")
}

//! Connection settings parsed from an `amqp://`, `amqps://` or `unix://` URL.

use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, io};

use percent_encoding::percent_decode_str;
use rustls::ClientConfig;
use url::{Host, Url};

use crate::amqp::transport::{Address, Transport};
use crate::error::Error;
use crate::settings::units;

const OPTION_NAMES: &str = "failover, connect_timeout, request_timeout, idle_timeout, \
    reconnect_timeout, prefetch, max_message_size, ca, cert, key, classic_scheduler and \
    allow_cleartext_password";
const SYNTAX_HINT: &str = "in a password, write / as %2F, ? as %3F and # as %23; list further \
    brokers as ?failover=host:port,host:port";
/// Durations are clamped to this value so that they cannot overflow an `Instant`.
const MAX_DURATION: Duration = Duration::from_secs(100 * 365 * 24 * 60 * 60);

#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Credentials {
    pub user: String,
    pub password: String,
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials").field("user", &self.user).finish_non_exhaustive()
    }
}

#[derive(Clone, Debug)]
pub(crate) enum BrokerAddress {
    Tcp(Address),
    Unix(PathBuf),
}

impl BrokerAddress {
    pub(super) fn get_host(&self) -> Option<String> {
        match self {
            Self::Tcp(address) => Some(address.host.clone()),
            Self::Unix(_) => None,
        }
    }

    fn is_local(&self) -> bool {
        !matches!(self, Self::Tcp(address) if !address.is_loopback())
    }

    pub(super) fn connect(
        &self,
        deadline: Instant,
        tls: Option<&Arc<ClientConfig>>,
    ) -> io::Result<Transport> {
        match self {
            Self::Tcp(address) => Transport::new(address.connect(deadline)?, &address.host, tls),
            Self::Unix(path) => Transport::connect_unix(path),
        }
    }
}

impl fmt::Display for BrokerAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => address.fmt(f),
            Self::Unix(path) => path.display().fmt(f),
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct UrlSettings {
    pub(crate) brokers: Vec<BrokerAddress>,
    pub(crate) credentials: Option<Credentials>,
    pub(crate) tls: bool,
    /// A PEM file of trusted certificate authorities, which replace the system's.
    pub(crate) ca_file: Option<PathBuf>,
    /// PEM files of the client's certificate chain and its private key.
    pub(crate) certificate_file: Option<PathBuf>,
    pub(crate) key_file: Option<PathBuf>,
    pub(crate) connect_timeout: Duration,
    pub(crate) request_timeout: Duration,
    pub(crate) idle_timeout: Duration,
    pub(crate) reconnect_timeout: Duration,
    pub(crate) prefetch: Option<u16>,
    pub(crate) max_message_size: Option<usize>,
    /// ActiveMQ Classic offers delayed delivery even when its scheduler is off.
    pub(crate) classic_scheduler: bool,
    allow_cleartext_password: bool,
}

fn create_url_error(reason: impl ToString) -> Error {
    Error::InvalidUrl(reason.to_string())
}

impl UrlSettings {
    /// Errors never quote the URL or its values: in a malformed URL, any part may be the password.
    pub(crate) fn from_url(url: &str) -> Result<Self, Error> {
        let parts = match url.trim().split_once("://") {
            Some((scheme, location)) if scheme.eq_ignore_ascii_case("unix") => {
                parse_unix_url(location)?
            }
            _ => parse_tcp_url(url)?,
        };
        let mut settings = Self {
            brokers: vec![parts.broker],
            credentials: parts.credentials,
            tls: parts.tls,
            ca_file: None,
            certificate_file: None,
            key_file: None,
            connect_timeout: Duration::from_secs(10),
            request_timeout: Duration::from_secs(30),
            idle_timeout: Duration::from_secs(60),
            reconnect_timeout: MAX_DURATION,
            prefetch: None,
            max_message_size: None,
            classic_scheduler: false,
            allow_cleartext_password: false,
        };
        // `+` encodes a space only in HTML form data.
        let query = parts.query.replace('+', "%2B");
        for (name, value) in url::form_urlencoded::parse(query.as_bytes()) {
            settings.set_option(&name.trim().to_ascii_lowercase(), value.trim())?;
        }
        if settings.certificate_file.is_some() != settings.key_file.is_some() {
            return Err(create_url_error("the options cert and key must be set together"));
        }
        if let Some(credentials) = &settings.credentials {
            settings.validate_password_transport(&credentials.password)?;
        }
        Ok(settings)
    }

    /// Fails if `password` would leave this machine unencrypted without the URL's consent.
    pub(crate) fn validate_password_transport(&self, password: &str) -> Result<(), Error> {
        if self.tls
            || self.allow_cleartext_password
            || password.is_empty()
            || self.brokers.iter().all(BrokerAddress::is_local)
        {
            return Ok(());
        }
        Err(create_url_error(
            "amqp:// would send the password unencrypted to a host that is not loopback; use \
             amqps://, or add allow_cleartext_password=true",
        ))
    }

    fn set_option(&mut self, name: &str, value: &str) -> Result<(), Error> {
        match name {
            "failover" => {
                for broker in value.split(',') {
                    self.brokers
                        .push(BrokerAddress::Tcp(parse_failover_address(broker.trim(), self.tls)?));
                }
            }
            "connect_timeout" => self.connect_timeout = parse_timeout(name, value)?,
            "request_timeout" => self.request_timeout = parse_timeout(name, value)?,
            "idle_timeout" => self.idle_timeout = parse_timeout(name, value)?,
            "reconnect_timeout" => self.reconnect_timeout = parse_duration(name, value)?,
            "prefetch" => self.prefetch = Some(parse_option(name, value, "from 0 to 65535")?),
            "max_message_size" => {
                let size = units::parse_size(value).and_then(|size| size.try_into().ok());
                self.max_message_size =
                    Some(size.ok_or_else(|| create_option_error(name, units::SIZE_SYNTAX))?);
            }
            "classic_scheduler" => {
                self.classic_scheduler = parse_option(name, value, "true or false")?
            }
            "allow_cleartext_password" => {
                self.allow_cleartext_password = parse_option(name, value, "true or false")?
            }
            "ca" if self.tls => self.ca_file = Some(value.into()),
            "cert" if self.tls => self.certificate_file = Some(value.into()),
            "key" if self.tls => self.key_file = Some(value.into()),
            "ca" | "cert" | "key" => {
                return Err(create_url_error(format_args!("the option {name} needs amqps://")));
            }
            _ => {
                return Err(create_url_error(format_args!(
                    "the URL has an unknown option; the options are {OPTION_NAMES}"
                )));
            }
        }
        Ok(())
    }
}

struct UrlParts {
    broker: BrokerAddress,
    credentials: Option<Credentials>,
    tls: bool,
    query: String,
}

/// `location` follows `unix://`. Its path is literal, as in the URL of a server's listener.
fn parse_unix_url(location: &str) -> Result<UrlParts, Error> {
    let (path, query) = location.split_once('?').unwrap_or((location, ""));
    if path.is_empty() {
        return Err(create_url_error("unix:// needs a path, as in unix:///run/app/nookmq.sock"));
    }
    let broker = BrokerAddress::Unix(path.into());
    Ok(UrlParts { broker, credentials: None, tls: false, query: query.to_owned() })
}

fn parse_tcp_url(url: &str) -> Result<UrlParts, Error> {
    let url = &Url::parse(url)
        .map_err(|error| create_url_error(format_args!("{error}; {SYNTAX_HINT}")))?;
    if !matches!(url.path(), "" | "/") || url.fragment().is_some() {
        return Err(create_url_error(format_args!(
            "an AMQP URL has no path or fragment; {SYNTAX_HINT}"
        )));
    }
    let tls = url.scheme() == "amqps";
    Ok(UrlParts {
        broker: BrokerAddress::Tcp(parse_address(url, tls)?),
        credentials: parse_credentials(url)?,
        tls,
        query: url.query().unwrap_or_default().to_owned(),
    })
}

fn parse_address(url: &Url, tls: bool) -> Result<Address, Error> {
    let host = match url.host() {
        Some(Host::Ipv6(address)) => address.to_string(),
        Some(host) if !host.to_string().contains(',') => host.to_string(),
        _ => {
            return Err(create_url_error(
                "the URL must name one host; list further brokers as \
                 ?failover=host:port,host:port",
            ));
        }
    };
    let port = url.port().unwrap_or(if tls { 5671 } else { 5672 });
    Ok(Address { host, port })
}

fn parse_failover_address(broker: &str, tls: bool) -> Result<Address, Error> {
    if !broker.contains(['/', '@', '?', '#'])
        && let Ok(url) = Url::parse(&format!("amqp://{broker}"))
        && let Ok(address) = parse_address(&url, tls)
    {
        return Ok(address);
    }
    Err(create_url_error("failover must be a list like host:port,host:port"))
}

fn parse_credentials(url: &Url) -> Result<Option<Credentials>, Error> {
    let decode = |text| match percent_decode_str(text).decode_utf8() {
        Ok(text) => Ok(text.into_owned()),
        Err(_) => Err(create_url_error("the user name or password in the URL is not UTF-8")),
    };
    match (url.username(), url.password()) {
        ("", None) => Ok(None),
        ("", Some(_)) => Err(create_url_error("the URL has a password but no user name")),
        (user, password) => Ok(Some(Credentials {
            user: decode(user)?,
            password: decode(password.unwrap_or_default())?,
        })),
    }
}

fn parse_option<T: FromStr>(name: &str, value: &str, expected: &str) -> Result<T, Error> {
    let parsed = value.to_ascii_lowercase().parse::<T>();
    parsed.map_err(|_| create_option_error(name, expected))
}

fn create_option_error(name: &str, expected: &str) -> Error {
    create_url_error(format_args!("{name} must be {expected}"))
}

fn parse_duration(name: &str, value: &str) -> Result<Duration, Error> {
    let duration = units::parse_duration(value).map(|duration| duration.min(MAX_DURATION));
    duration.ok_or_else(|| create_option_error(name, units::DURATION_SYNTAX))
}

fn parse_timeout(name: &str, value: &str) -> Result<Duration, Error> {
    match parse_duration(name, value)? {
        Duration::ZERO => Err(create_option_error(name, "more than zero")),
        timeout => Ok(timeout),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plus_in_url_option_is_preserved() {
        let settings = UrlSettings::from_url("amqps://host?ca=/a+b%20c.pem").unwrap();
        assert_eq!(settings.ca_file, Some("/a+b c.pem".into()));
    }

    #[test]
    fn url_is_parsed_into_brokers_credentials_and_options() {
        let url = "AMQPS://al%40ce:s%2Fcret@one?failover=two:1, [::1]&Request_Timeout=2s";
        let settings = UrlSettings::from_url(url).unwrap();
        let brokers: Vec<_> = settings.brokers.iter().map(BrokerAddress::to_string).collect();
        assert_eq!(brokers, ["one:5671", "two:1", "[::1]:5671"]);
        assert_eq!(settings.request_timeout, Duration::from_secs(2));
        assert!(!format!("{settings:?}").contains("cret"));
        let Credentials { user, password } = settings.credentials.unwrap();
        assert_eq!((&*user, &*password), ("al@ce", "s/cret"));
    }

    #[test]
    fn invalid_url_error_names_cause_and_omits_password() {
        for (url, cause) in [
            ("amqp://me:1/secret@host", "%2F"),
            ("amqp://me:1?secret@host", "unknown option"),
            ("amqp://me:1#secret@host", "%23"),
            ("amqp://:secret@host", "no user name"),
            ("amqp://me:secret@one,two", "failover"),
            ("amqp://host?failover=me:secret@two", "host:port"),
            ("amqp://me:secret@host?idle_timeout=5", "such as"),
            ("amqp://me:secret@host?connect_timeout=0s", "more than zero"),
            ("amqp://me:secret@host?prefetch=-1", "from 0"),
            ("amqp://me:secret@host?ca=ca.pem", "amqps"),
            ("amqps://me:secret@host?cert=client.pem", "together"),
            ("unix://?prefetch=1", "needs a path"),
            ("amqp://", "one host"),
        ] {
            let error = UrlSettings::from_url(url).unwrap_err().to_string();
            assert!(error.contains(cause) && !error.contains("secret"), "{error}");
        }
    }
}

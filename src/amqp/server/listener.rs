//! Listening sockets, and the rules that close a server by default.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;

use mio::event::Source;
use mio::net::TcpListener;
use rustls::ServerConfig;
use socket2::{Domain, Type};
use url::{Host, Url};

use crate::amqp::transport::{Socket, Transport};
use crate::error::{Error, Result};
use crate::settings::ServerSettings;

const ACCEPT_BACKLOG: i32 = 4096;
const URL_HINT: &str = "use amqp://HOST:PORT, amqps://HOST:PORT or unix://PATH";

pub(super) struct ServerListener {
    /// The URL for clients, with the port that was bound.
    pub url: String,
    socket: ListenerSocket,
}

enum ListenerSocket {
    Tcp(TcpListener, Option<Arc<ServerConfig>>),
    #[cfg(unix)]
    Unix(unix::PrivateListener),
}

impl ServerListener {
    /// Errors never quote a `url` that may contain a password.
    pub(super) fn bind(
        url: &str,
        settings: &ServerSettings,
        tls: Option<&Arc<ServerConfig>>,
    ) -> Result<Self> {
        let (scheme, location) = url.trim().split_once("://").unwrap_or_default();
        match &*scheme.to_ascii_lowercase() {
            "amqp" => Self::bind_tcp(url, 5672, settings, None),
            "amqps" if tls.is_some() => Self::bind_tcp(url, 5671, settings, tls),
            "amqps" => Err(Error::InvalidSettings(
                "an amqps:// listener requires tls.certificate and tls.key".to_owned(),
            )),
            #[cfg(unix)]
            "unix" if !location.is_empty() => {
                let url = format!("unix://{location}");
                let listener = unix::PrivateListener::bind(location);
                let listener = listener.map_err(|error| create_bind_error(&url, &error))?;
                Ok(Self { url, socket: ListenerSocket::Unix(listener) })
            }
            _ => Err(Error::InvalidUrl(format!("the listener is not supported; {URL_HINT}"))),
        }
    }

    fn bind_tcp(
        url: &str,
        default_port: u16,
        settings: &ServerSettings,
        tls: Option<&Arc<ServerConfig>>,
    ) -> Result<Self> {
        let url =
            Url::parse(url).map_err(|error| Error::InvalidUrl(format!("{error}; {URL_HINT}")))?;
        let has_extra_parts = url.authority().contains('@')
            || url.path().len() > 1
            || url.query().is_some()
            || url.fragment().is_some();
        let (Some(host), false) = (url.host(), has_extra_parts) else {
            return Err(Error::InvalidUrl(format!(
                "a listener has only a host and a port; {URL_HINT}"
            )));
        };
        if settings.users.is_empty() && !settings.allow_anonymous {
            return Err(Error::InvalidSettings(format!(
                "the listener {url} requires a user, or allow_anonymous (--allow-anonymous)"
            )));
        }
        let port = url.port().unwrap_or(default_port);
        let address =
            resolve_host(&host, port).map_err(|error| create_bind_error(url.as_str(), &error))?;
        if tls.is_none() && !settings.allow_plaintext && !address.ip().to_canonical().is_loopback()
        {
            return Err(Error::InvalidSettings(format!(
                "the listener {url} is not on loopback, so it requires amqps://, or allow_plaintext (--allow-plaintext)"
            )));
        }
        let (listener, port) =
            listen_on_tcp(address).map_err(|error| create_bind_error(url.as_str(), &error))?;
        Ok(Self {
            url: format!("{}://{host}:{port}", url.scheme()),
            socket: ListenerSocket::Tcp(listener, tls.cloned()),
        })
    }

    pub(super) fn get_event_source(&mut self) -> &mut dyn Source {
        match &mut self.socket {
            ListenerSocket::Tcp(listener, _) => listener,
            #[cfg(unix)]
            ListenerSocket::Unix(listener) => &mut listener.socket,
        }
    }

    pub(super) fn accept_transport(&self) -> io::Result<Transport> {
        match &self.socket {
            ListenerSocket::Tcp(listener, config) => {
                let (stream, _) = listener.accept()?;
                // This fails only for a socket that is already reset, which its first read reports.
                _ = stream.set_nodelay(true);
                let tls = config.clone().map(rustls::ServerConnection::new).transpose();
                let tls = tls.map_err(io::Error::other)?.map(rustls::Connection::Server);
                Ok(Transport::from_socket(Socket::Tcp(stream), tls))
            }
            #[cfg(unix)]
            ListenerSocket::Unix(listener) => {
                Ok(Transport::from_socket(Socket::Unix(listener.socket.accept()?.0), None))
            }
        }
    }
}

fn create_bind_error(url: &str, cause: &io::Error) -> Error {
    Error::InvalidSettings(format!("cannot listen on {url}: {cause}"))
}

fn resolve_host(host: &Host<&str>, port: u16) -> io::Result<SocketAddr> {
    let mut addresses = format!("{host}:{port}").to_socket_addrs()?;
    addresses.next().ok_or_else(|| io::ErrorKind::AddrNotAvailable.into())
}

/// Returns the listener and its port.
fn listen_on_tcp(address: SocketAddr) -> io::Result<(TcpListener, u16)> {
    let socket = socket2::Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    // On Windows this option would let another process take over the port.
    socket.set_reuse_address(cfg!(unix))?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(ACCEPT_BACKLOG)?;
    let listener = TcpListener::from_std(socket.into());
    let port = listener.local_addr()?.port();
    Ok((listener, port))
}

#[cfg(unix)]
mod unix {
    use std::ffi::OsString;
    use std::fs::{self, Permissions};
    use std::io::{self, ErrorKind};
    use std::os::unix::ffi::OsStringExt;
    use std::os::unix::fs::{FileTypeExt, PermissionsExt};
    use std::path::{Path, PathBuf};

    use mio::net::{UnixListener, UnixStream};
    use socket2::{Domain, SockAddr, Socket, Type};

    /// A Unix socket to which only its owner can connect. Dropping it removes its file.
    pub(super) struct PrivateListener {
        pub socket: UnixListener,
        path: PathBuf,
    }

    impl PrivateListener {
        pub(super) fn bind(encoded_path: &str) -> io::Result<Self> {
            let path = percent_encoding::percent_decode_str(encoded_path).collect();
            let path = PathBuf::from(OsString::from_vec(path));
            remove_stale_socket(&path)?;
            let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
            socket.set_nonblocking(true)?;
            socket.bind(&SockAddr::unix(&path)?)?;
            // No client can connect before `listen`, so the initial permissions never apply.
            fs::set_permissions(&path, Permissions::from_mode(0o600))?;
            socket.listen(super::ACCEPT_BACKLOG)?;
            let socket = UnixListener::from_std(std::os::fd::OwnedFd::from(socket).into());
            Ok(Self { socket, path: std::path::absolute(path)? })
        }
    }

    impl Drop for PrivateListener {
        fn drop(&mut self) {
            // The next server removes a file that remains.
            _ = fs::remove_file(&self.path);
        }
    }

    /// Removes the socket file of a server that has crashed, and no other file.
    fn remove_stale_socket(path: &Path) -> io::Result<()> {
        let is_socket = fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket());
        if is_socket
            && UnixStream::connect(path)
                .is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
        {
            fs::remove_file(path)?;
        }
        Ok(())
    }
}

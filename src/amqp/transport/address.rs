//! The network address of a peer.

use std::net::{IpAddr, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};
use std::{fmt, io};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Address {
    pub host: String,
    pub port: u16,
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

impl Address {
    /// Decides by the host's text alone, because a name can resolve differently later.
    pub(crate) fn is_loopback(&self) -> bool {
        self.host.eq_ignore_ascii_case("localhost")
            || self.host.parse::<IpAddr>().is_ok_and(|address| address.to_canonical().is_loopback())
    }

    /// Tries each resolved address in turn, with an equal share of the time until `deadline`.
    pub(crate) fn connect(&self, deadline: Instant) -> io::Result<TcpStream> {
        let addresses: Vec<_> = (&*self.host, self.port).to_socket_addrs()?.collect();
        let mut result = Err(io::ErrorKind::AddrNotAvailable.into());
        for (index, address) in addresses.iter().enumerate() {
            let remaining = deadline.saturating_duration_since(Instant::now());
            let timeout = remaining / (addresses.len() - index) as u32;
            result = TcpStream::connect_timeout(address, timeout.max(Duration::from_millis(1)));
            if result.is_ok() {
                break;
            }
        }
        result
    }
}

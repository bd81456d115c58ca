//! A non-blocking TCP or Unix socket with optional TLS.

use std::io::{self, ErrorKind, Read, Write};
use std::path::Path;
use std::sync::Arc;

use bytes::{Buf, BytesMut};
use mio::event::Source;
use mio::net::TcpStream;
use mio::{Interest, Registry, Token};
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ClientConnection};

/// An output buffer larger than this is reallocated once its content fits this size again.
const MAX_RETAINED_BUFFER_BYTES: usize = 1 << 20;

pub(crate) enum Socket {
    Tcp(TcpStream),
    #[cfg(unix)]
    Unix(mio::net::UnixStream),
}

/// Evaluates `$body` with `$stream` bound to the stream in either variant of `$socket`.
macro_rules! with_stream {
    ($socket:expr, $stream:ident => $body:expr) => {
        match $socket {
            Socket::Tcp($stream) => $body,
            #[cfg(unix)]
            Socket::Unix($stream) => $body,
        }
    };
}

impl Read for Socket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        with_stream!(self, stream => stream.read(buffer))
    }
}

impl Write for Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        with_stream!(self, stream => stream.write(bytes))
    }

    fn write_vectored(&mut self, slices: &[io::IoSlice<'_>]) -> io::Result<usize> {
        with_stream!(self, stream => stream.write_vectored(slices))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Source for Socket {
    fn register(
        &mut self,
        registry: &Registry,
        token: Token,
        interests: Interest,
    ) -> io::Result<()> {
        with_stream!(self, stream => stream.register(registry, token, interests))
    }

    fn reregister(
        &mut self,
        registry: &Registry,
        token: Token,
        interests: Interest,
    ) -> io::Result<()> {
        with_stream!(self, stream => stream.reregister(registry, token, interests))
    }

    fn deregister(&mut self, registry: &Registry) -> io::Result<()> {
        with_stream!(self, stream => stream.deregister(registry))
    }
}

pub(crate) struct Transport {
    pub socket: Socket,
    pub tls: Option<Box<rustls::Connection>>,
    /// The number of writes that would have blocked.
    pub blocked_write_count: u64,
    pub bytes_written: u64,
}

/// Retries `operation` if it is interrupted. Returns `None` if it would block.
fn try_io(mut operation: impl FnMut() -> io::Result<usize>) -> io::Result<Option<usize>> {
    loop {
        match operation() {
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
            result => return result.map(Some),
        }
    }
}

impl Drop for Transport {
    fn drop(&mut self) {
        self.send_close_notify();
    }
}

impl Transport {
    pub(crate) fn new(
        socket: std::net::TcpStream,
        host: &str,
        tls: Option<&Arc<ClientConfig>>,
    ) -> io::Result<Self> {
        socket.set_nodelay(true)?;
        socket.set_nonblocking(true)?;
        let start_tls = |config: &Arc<ClientConfig>| {
            let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
            let connection = ClientConnection::new(config.clone(), name);
            connection.map(rustls::Connection::Client).map_err(io::Error::other)
        };
        let socket = Socket::Tcp(TcpStream::from_std(socket));
        Ok(Self::from_socket(socket, tls.map(start_tls).transpose()?))
    }

    pub(crate) fn connect_unix(path: &Path) -> io::Result<Self> {
        cfg_select! {
            unix => Ok(Self::from_socket(Socket::Unix(mio::net::UnixStream::connect(path)?), None)),
            _ => Err(io::Error::other(format!("{} needs Unix sockets", path.display()))),
        }
    }

    pub(crate) fn from_socket(socket: Socket, tls: Option<rustls::Connection>) -> Self {
        Self { socket, tls: tls.map(Box::new), blocked_write_count: 0, bytes_written: 0 }
    }

    /// Sends the end of the stream, and leaves the socket readable. The next read reports a failure.
    #[cfg(feature = "server")]
    pub(crate) fn shut_down_writes(&mut self) {
        self.send_close_notify();
        _ = with_stream!(&self.socket, stream => stream.shutdown(std::net::Shutdown::Write));
    }

    /// Sends `close_notify` if the socket is writable, so that the peer can rule out truncation.
    fn send_close_notify(&mut self) {
        if let Some(tls) = &mut self.tls {
            tls.send_close_notify();
            _ = tls.write_tls(&mut self.socket);
        }
    }

    /// Whether a short read means that no input remains, so that further input raises an event.
    /// `epoll(7)` guarantees that for streams; TLS returns one record at a time.
    pub(crate) fn short_read_means_exhausted(&self) -> bool {
        cfg!(target_os = "linux") && self.tls.is_none()
    }

    /// Returns the number of bytes read, or 0 if the read would block.
    pub(crate) fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let socket = &mut self.socket;
        let read = match &mut self.tls {
            None => try_io(|| socket.read(buffer))?,
            Some(tls) => loop {
                let plaintext_len = try_io(|| tls.reader().read(buffer))?;
                if plaintext_len.is_some() || try_io(|| tls.read_tls(socket))?.is_none() {
                    break plaintext_len;
                }
                let packets = tls.process_new_packets();
                packets.map_err(|error| io::Error::other(format!("TLS failed: {error}")))?;
            },
        };
        match read {
            Some(0) => Err(io::Error::new(ErrorKind::UnexpectedEof, "the peer closed the socket")),
            read => Ok(read.unwrap_or(0)),
        }
    }

    /// Writes and removes as much of `bytes` as the socket accepts.
    pub(crate) fn write(&mut self, bytes: &mut BytesMut) -> io::Result<()> {
        let was_large = bytes.len() > MAX_RETAINED_BUFFER_BYTES;
        let socket = &mut self.socket;
        loop {
            let written = match &mut self.tls {
                None if bytes.is_empty() => break,
                None => try_io(|| socket.write(bytes))?.inspect(|&len| bytes.advance(len)),
                Some(tls) => {
                    bytes.advance(tls.writer().write(bytes)?);
                    if !tls.wants_write() {
                        break;
                    }
                    try_io(|| tls.write_tls(socket))?
                }
            };
            match written {
                Some(0) => return Err(ErrorKind::WriteZero.into()),
                Some(len) => self.bytes_written += len as u64,
                None => {
                    self.blocked_write_count += 1;
                    break;
                }
            }
        }
        if was_large && bytes.len() <= MAX_RETAINED_BUFFER_BYTES {
            *bytes = BytesMut::from(&bytes[..]);
        }
        Ok(())
    }
}

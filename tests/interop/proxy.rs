//! A TCP proxy between a client and a broker on loopback, with fault injection.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

/// The descriptor of an AMQP discharge, which ends a transaction.
pub const DISCHARGE: &[u8] = b"\x00\x53\x32";

#[derive(Clone, Copy, PartialEq)]
pub enum DisconnectPoint {
    /// The broker does not receive the bytes.
    Before,
    /// The broker receives the bytes and responds, but the client does not receive the response.
    After,
}

#[derive(Default)]
struct ProxyState {
    sockets: Vec<TcpStream>,
    trigger: Option<(&'static [u8], DisconnectPoint)>,
    is_dropping_response: bool,
    is_down: bool,
}

impl ProxyState {
    fn disconnect(&mut self) {
        self.is_dropping_response = false;
        for socket in self.sockets.drain(..) {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }
}

pub struct Proxy {
    state: Arc<Mutex<ProxyState>>,
    pub url: String,
}

impl Proxy {
    pub fn start(port: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("amqp://{}", listener.local_addr().unwrap());
        let state = Arc::<Mutex<ProxyState>>::default();
        let shared = state.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let mut state = shared.lock().unwrap();
                if !state.is_down {
                    let broker = TcpStream::connect(("127.0.0.1", port)).unwrap();
                    spawn_relay(&client, &broker, true, shared.clone());
                    spawn_relay(&broker, &client, false, shared.clone());
                    state.sockets.extend([client, broker]);
                }
            }
        });
        Self { state, url }
    }

    pub fn disconnect(&self) {
        self.state.lock().unwrap().disconnect();
    }

    /// Writes `bytes` to each client as if they came from the broker.
    pub fn inject_bytes(&self, bytes: &[u8]) {
        for mut client in self.state.lock().unwrap().sockets.iter().step_by(2) {
            client.write_all(bytes).unwrap();
        }
    }

    /// Disconnects once, when the client next sends `bytes`.
    pub fn disconnect_at(&self, bytes: &'static [u8], disconnect_point: DisconnectPoint) {
        self.state.lock().unwrap().trigger = Some((bytes, disconnect_point));
    }

    pub fn set_down(&self, is_down: bool) {
        let mut state = self.state.lock().unwrap();
        state.is_down = is_down;
        state.disconnect();
    }
}

fn spawn_relay(
    from: &TcpStream,
    to: &TcpStream,
    is_from_client: bool,
    state: Arc<Mutex<ProxyState>>,
) {
    let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
    to.set_nodelay(true).unwrap();
    thread::spawn(move || {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(len @ 1..) = from.read(&mut buffer) {
            let bytes = &buffer[..len];
            let contains_pattern =
                |pattern: &[u8]| bytes.windows(pattern.len()).any(|part| part == pattern);
            let mut state = state.lock().unwrap();
            match state.trigger.take_if(|(pattern, _)| is_from_client && contains_pattern(pattern))
            {
                Some((_, DisconnectPoint::Before)) => state.disconnect(),
                Some((_, DisconnectPoint::After)) => state.is_dropping_response = true,
                None if state.is_dropping_response && !is_from_client => {
                    const ACCEPTED: &[u8] = b"\x00\x53\x24";
                    if contains_pattern(ACCEPTED) {
                        state.disconnect();
                    }
                    continue;
                }
                None => {}
            }
            drop(state);
            if to.write_all(bytes).is_err() {
                break;
            }
        }
        let _ = to.shutdown(Shutdown::Write);
    });
}

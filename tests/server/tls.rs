//! TLS and client certificates. The certificates are created with the `openssl` command.

use std::io::{Read, Write};
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;

use fe2o3_amqp_types::sasl::SaslCode;
use nookmq::{AckMode, ConnectionFactory, Permissions, Queue, ServerTls, User};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use tempfile::TempDir;

use crate::raw_client::*;
use crate::server_fixture::*;

/// A directory with an authority `ca`, and the keys and certificates of a server and its clients.
struct CertificateDirectory(TempDir);

impl CertificateDirectory {
    fn new() -> Self {
        let directory = Self(tempfile::tempdir().unwrap());
        directory.create_certificate("ca", "ca", None);
        directory.create_certificate("server", "localhost", Some("ca"));
        directory.create_certificate("client", "billing", Some("ca"));
        directory
    }

    fn create_certificate(&self, name: &str, common_name: &str, issuer: Option<&str>) {
        let mut arguments = format!(
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -keyout {name}.key \
             -out {name}.pem -subj /O=test/CN={common_name} -addext subjectAltName=DNS:{common_name}"
        );
        if let Some(issuer) = issuer {
            arguments +=
                &format!(" -CA {issuer}.pem -CAkey {issuer}.key -addext basicConstraints=CA:FALSE");
        }
        let output =
            Command::new("openssl").args(arguments.split(' ')).current_dir(&self.0).output();
        let output = output.expect("the openssl command must be installed");
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }

    fn get_path(&self, file: &str) -> PathBuf {
        self.0.path().join(file)
    }

    fn start_server(&self, configure: impl FnOnce(ServerTls) -> ServerTls) -> ServerFixture {
        let tls = ServerTls::new(self.get_path("server.pem"), self.get_path("server.key"))
            .client_ca(self.get_path("ca.pem"));
        ServerFixture::with_server(|builder| {
            let builder =
                builder.listen("amqps://127.0.0.1:0").tls(configure(tls)).user("shop", "secret");
            builder.user_with("billing", User::new(Permissions::all()))
        })
    }

    fn connect(&self, fixture: &ServerFixture, certificate: Option<&str>) -> RawClient {
        let read_certificate =
            |name| CertificateDer::from_pem_file(self.get_path(&format!("{name}.pem"))).unwrap();
        let mut roots = RootCertStore::empty();
        roots.add(read_certificate("ca")).unwrap();
        let builder = ClientConfig::builder_with_provider(
            rustls::crypto::aws_lc_rs::default_provider().into(),
        );
        let builder =
            builder.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots);
        let config = match certificate {
            Some(name) => {
                let key =
                    PrivateKeyDer::from_pem_file(self.get_path(&format!("{name}.key"))).unwrap();
                builder.with_client_auth_cert(vec![read_certificate(name)], key).unwrap()
            }
            None => builder.with_no_client_auth(),
        };
        let connection =
            ClientConnection::new(Arc::new(config), "localhost".try_into().unwrap()).unwrap();
        RawClient::from_stream(StreamOwned::new(connection, connect_tcp(&fixture.server.urls()[1])))
    }
}

#[track_caller]
fn assert_handshake_fails(mut client: RawClient) {
    let result =
        client.stream.write_all(SASL_HEADER).and_then(|()| client.stream.read_exact(&mut [0; 8]));
    assert!(result.is_err());
}

#[test]
fn large_message_crosses_tls_in_both_directions() {
    let certificates = CertificateDirectory::new();
    let fixture = certificates.start_server(|tls| tls);
    let mut client = certificates.connect(&fixture, None);
    assert_eq!(client.authenticate_user("shop", "secret"), SaslCode::Ok);
    client.open_connection("test", &[], None).unwrap();
    let body = encode_body(&"x".repeat(6 << 20));
    let sender = client.attach_sender(QUEUE).unwrap();
    client.send_payload(&sender, &body).unwrap();
    let receiver = client.attach_receiver(QUEUE).unwrap();
    assert!(client.drain_link(&receiver)[0].payload.ends_with(&body));
    client.close();
}

#[test]
fn client_certificate_authenticates_only_user_of_its_common_name() {
    let certificates = CertificateDirectory::new();
    let fixture = certificates.start_server(|tls| tls);
    let mut client = certificates.connect(&fixture, Some("client"));
    assert_eq!(
        client.authenticate("EXTERNAL", b""),
        (vec!["EXTERNAL".into(), "PLAIN".into()], SaslCode::Ok)
    );
    client.open_connection("test", &[], None).unwrap();
    let sender = client.attach_sender(QUEUE).unwrap();
    client.send_text(&sender, "invoice").unwrap();
    assert_eq!(fixture.receive_all(QUEUE)[0].property("JMSXUserID"), Some("billing".into()));

    certificates.create_certificate("unknown", "unknown", Some("ca"));
    for (certificate, response) in
        [(Some("client"), &b"shop"[..]), (Some("unknown"), b""), (None, b"billing")]
    {
        assert_eq!(
            certificates.connect(&fixture, certificate).authenticate("EXTERNAL", response).1,
            SaslCode::Auth
        );
    }
}

#[test]
fn untrusted_or_missing_required_certificate_fails_handshake() {
    let certificates = CertificateDirectory::new();
    certificates.create_certificate("other-ca", "ca", None);
    certificates.create_certificate("untrusted", "billing", Some("other-ca"));
    let fixture = certificates.start_server(ServerTls::require_client_certificate);
    assert_handshake_fails(certificates.connect(&fixture, Some("untrusted")));
    assert_handshake_fails(certificates.connect(&fixture, None));
    assert_eq!(
        certificates.connect(&fixture, Some("client")).authenticate("EXTERNAL", b"").1,
        SaslCode::Ok
    );
}

#[test]
fn rust_client_authenticates_with_certificate() {
    let certificates = CertificateDirectory::new();
    let fixture = certificates.start_server(|tls| tls);
    let [ca, cert, key] = ["ca.pem", "client.pem", "client.key"]
        .map(|file| certificates.get_path(file).display().to_string());
    let url = format!("{}?ca={ca}", fixture.server.urls()[1].replace("127.0.0.1", "localhost"));
    assert!(ConnectionFactory::from_url(&url).unwrap().create_connection().is_err());
    let factory = ConnectionFactory::from_url(format!("{url}&cert={cert}&key={key}")).unwrap();
    factory
        .create_session(AckMode::Auto)
        .unwrap()
        .send(Queue::new(QUEUE).unwrap(), "invoice")
        .unwrap();
    assert_eq!(fixture.receive_all(QUEUE)[0].property("JMSXUserID"), Some("billing".into()));
}

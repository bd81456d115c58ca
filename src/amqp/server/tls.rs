//! The server's TLS configuration, and the names in client certificates.

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig};
use x509_cert::Certificate;
use x509_cert::der::Decode;

use crate::error::{Error, Result};
use crate::settings::ServerTls;

pub(super) fn create_server_config(tls: &ServerTls) -> Result<Arc<ServerConfig>> {
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let verifier = match &tls.client_ca {
        Some(file) => {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(read_certificates("client_ca", file)?);
            let mut builder =
                WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
            if !tls.require_client_certificate {
                builder = builder.allow_unauthenticated();
            }
            builder.build().map_err(|error| create_file_error("client_ca", file, error))?
        }
        None if tls.require_client_certificate => {
            let reason = "tls.require_client_certificate requires tls.client_ca";
            return Err(Error::InvalidSettings(reason.to_owned()));
        }
        None => WebPkiClientVerifier::no_client_auth(),
    };
    let chain = read_certificates("certificate", &tls.certificate)?;
    // A PEM syntax error can quote a line of the key.
    let key = PrivateKeyDer::from_pem_file(&tls.key).map_err(|error| match error {
        rustls::pki_types::pem::Error::Io(error) => create_file_error("key", &tls.key, error),
        _ => create_file_error("key", &tls.key, "the file contains no private key in PEM format"),
    })?;
    ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .and_then(|builder| {
            builder.with_client_cert_verifier(verifier).with_single_cert(chain, key)
        })
        .map(Arc::new)
        .map_err(|error| create_file_error("certificate", &tls.certificate, error))
}

fn read_certificates(key: &str, file: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let certificates = CertificateDer::pem_file_iter(file).and_then(Iterator::collect);
    certificates.map_err(|error| create_file_error(key, file, error))
}

fn create_file_error(key: &str, file: &Path, cause: impl Display) -> Error {
    Error::InvalidSettings(format!("cannot use {file:?} as tls.{key}: {cause}"))
}

/// Returns the subject's common name in the client's certificate, which the handshake has verified.
pub(super) fn find_client_name(connection: &rustls::Connection) -> Option<String> {
    let certificate = Certificate::from_der(connection.peer_certificates()?.first()?).ok()?;
    Some(certificate.tbs_certificate().subject().common_name().ok()??.into())
}

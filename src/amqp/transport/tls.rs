//! TLS configuration.

use std::path::Path;
use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore};

use crate::error::Error;

/// Creates a configuration that always verifies the peer's certificate and host name. It trusts the
/// authorities in `ca_file`, or else the system's. `client_files` are the PEM files of the client's
/// certificate chain and private key.
pub(crate) fn create_tls_config(
    ca_file: Option<&Path>,
    client_files: Option<(&Path, &Path)>,
) -> Result<Arc<ClientConfig>, Error> {
    let create_settings_error = |cause: &dyn ToString| {
        let cause = cause.to_string();
        Error::InvalidSettings(format!("no certificate authority could be loaded: {cause}"))
    };
    let certificates =
        match ca_file {
            Some(file) => CertificateDer::pem_file_iter(file).and_then(Iterator::collect).map_err(
                |error| create_settings_error(&format_args!("the file given as ca: {error}")),
            )?,
            None => rustls_native_certs::load_native_certs().certs,
        };
    let mut roots = RootCertStore::empty();
    if roots.add_parsable_certificates(certificates).0 == 0 {
        return Err(create_settings_error(
            &"no certificate was found; set the URL option ca to a PEM file",
        ));
    }
    #[allow(
        deprecated,
        reason = "this provider has no post-quantum key exchange, as the manual states"
    )]
    let provider = rustls::crypto::aws_lc_rs::default_provider();
    let builder = ClientConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()
        .map_err(|error| create_settings_error(&error))?
        .with_root_certificates(roots);
    let Some((certificate_file, key_file)) = client_files else {
        return Ok(Arc::new(builder.with_no_client_auth()));
    };
    let create_file_error = |option: &str, cause: &dyn ToString| {
        Error::InvalidSettings(format!(
            "the file given as {option} is not usable: {}",
            cause.to_string()
        ))
    };
    let chain = CertificateDer::pem_file_iter(certificate_file).and_then(Iterator::collect);
    let chain = chain.map_err(|error| create_file_error("cert", &error))?;
    let key =
        PrivateKeyDer::from_pem_file(key_file).map_err(|error| create_file_error("key", &error))?;
    let config = builder.with_client_auth_cert(chain, key);
    Ok(Arc::new(config.map_err(|error| create_file_error("cert or key", &error))?))
}

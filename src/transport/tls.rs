//! Which certificates a connection trusts.

use std::sync::Arc;

use rustls_platform_verifier::BuilderVerifierExt;
use tokio_rustls::rustls::crypto::{CryptoProvider, aws_lc_rs};
use tokio_rustls::rustls::pki_types::CertificateDer;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::{ClientConfig, RootCertStore};

use crate::error::{Error, Result};

/// Trusts `roots`, which are in PEM, or the platform's if there are none.
pub(super) fn tls_config(roots: &[Vec<u8>]) -> Result<ClientConfig> {
    let provider = CryptoProvider::get_default()
        .map_or_else(|| Arc::new(aws_lc_rs::default_provider()), Arc::clone);
    let builder = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .map_err(|error| Error::config(format!("cannot set up TLS: {error}")))?;
    let builder = match roots {
        [] => builder.with_platform_verifier().map_err(|error| {
            Error::config(format!(
                "the system's CA certificates cannot be loaded: install the package \
                 `ca-certificates`, or point SSL_CERT_FILE at a bundle ({error})"
            ))
        })?,
        _ => builder.with_root_certificates(root_store(roots)?),
    };
    let mut tls = builder.with_no_client_auth();
    tls.alpn_protocols = vec![b"h2".to_vec()];
    Ok(tls)
}

fn root_store(roots: &[Vec<u8>]) -> Result<RootCertStore> {
    // The parser's error is left out: it quotes its input, which could be a private key.
    let not_pem = || Error::config("a root certificate is not a certificate in PEM");
    let mut store = RootCertStore::empty();
    for pem in roots {
        let before = store.len();
        for certificate in CertificateDer::pem_slice_iter(pem) {
            store.add(certificate.map_err(|_| not_pem())?).map_err(|error| {
                Error::config(format!("a root certificate is not valid: {error}"))
            })?;
        }
        if store.len() == before {
            return Err(not_pem());
        }
    }
    Ok(store)
}

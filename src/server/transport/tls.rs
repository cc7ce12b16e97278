//! Builds the TLS acceptor from the operator's files.

use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        Error, RootCertStore, ServerConfig, crypto,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
        server::WebPkiClientVerifier,
    },
};

use crate::server::reload::TextFile;

/// Takes the certificate, the key, and perhaps the clients' authorities.
pub fn acceptor(files: &[TextFile]) -> Result<TlsAcceptor> {
    let (chain, private_key) = (files[0].parse(certificates)?, files[1].parse(private_key)?);
    let (cert, key) = (&files[0].name, &files[1].name);
    let provider = provider();
    let builder = ServerConfig::builder_with_provider(Arc::clone(&provider))
        .with_safe_default_protocol_versions()?;
    let builder = match files.get(2) {
        None => builder.with_no_client_auth(),
        Some(client_ca) => {
            let verifier = |pem: &str| {
                let mut roots = RootCertStore::empty();
                certificates(pem)?.into_iter().try_for_each(|root| roots.add(root))?;
                // A peer with no certificate may connect, so that it can ask for health.
                let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider);
                Ok(verifier.allow_unauthenticated().build()?)
            };
            builder.with_client_cert_verifier(client_ca.parse(verifier)?)
        }
    };
    let mut config = builder.with_single_cert(chain, private_key).map_err(|cause| match cause {
        Error::InconsistentKeys(_) => anyhow!("{key} does not go with {cert}"),
        Error::InvalidCertificate(why) => {
            anyhow!("{cert}: it must be a valid X.509 version 3 certificate ({why})")
        }
        _ => anyhow!("{key}: {cause}"),
    })?;
    config.alpn_protocols = vec![b"h2".to_vec()];
    Ok(Arc::new(config).into())
}

// It has no post-quantum key exchange, but the provider that does takes minutes to build.
#[allow(deprecated)]
fn provider() -> Arc<crypto::CryptoProvider> {
    Arc::new(crypto::ring::default_provider())
}

fn certificates(pem: &str) -> Result<Vec<CertificateDer<'static>>> {
    let chain: Vec<_> = CertificateDer::pem_slice_iter(pem.as_bytes())
        .collect::<Result<_, _>>()
        .map_err(|_| anyhow!("it is not valid PEM"))?;
    ensure!(!chain.is_empty(), "it holds no PEM certificate");
    Ok(chain)
}

fn private_key(pem: &str) -> Result<PrivateKeyDer<'static>> {
    // The parser's own errors can quote the file.
    PrivateKeyDer::from_pem_slice(pem.as_bytes())
        .map_err(|_| anyhow!("it holds no unencrypted PEM private key"))
}

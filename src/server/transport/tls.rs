//! Builds the TLS acceptor from the operator's files.

use std::{path::Path, sync::Arc};

use anyhow::{Context, Result, anyhow, ensure};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        Error, RootCertStore, ServerConfig, crypto,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
        server::WebPkiClientVerifier,
    },
};

use crate::text;

pub fn acceptor(
    cert_file: &Path,
    key_file: &Path,
    client_ca: Option<&Path>,
) -> Result<TlsAcceptor> {
    let named = |flag: &str, path: &Path| format!("{flag} {}", path.display());
    let (cert, key) = (named("--tls-cert", cert_file), named("--tls-key", key_file));
    let chain = certificates(cert_file).context(cert.clone())?;
    let private_key = private_key(key_file).context(key.clone())?;
    let provider = provider();
    let builder = ServerConfig::builder_with_provider(Arc::clone(&provider))
        .with_safe_default_protocol_versions()?;
    let builder = match client_ca {
        None => builder.with_no_client_auth(),
        Some(path) => {
            let verifier = || -> Result<_> {
                let mut roots = RootCertStore::empty();
                certificates(path)?.into_iter().try_for_each(|root| roots.add(root))?;
                // A peer with no certificate may connect, so that it can ask for health.
                let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider);
                Ok(verifier.allow_unauthenticated().build()?)
            };
            builder.with_client_cert_verifier(verifier().context(named("--tls-client-ca", path))?)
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

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let chain: Vec<_> = CertificateDer::pem_slice_iter(text::read(path)?.as_bytes())
        .collect::<Result<_, _>>()
        .map_err(|_| anyhow!("it is not valid PEM"))?;
    ensure!(!chain.is_empty(), "it holds no PEM certificate");
    Ok(chain)
}

fn private_key(path: &Path) -> Result<PrivateKeyDer<'static>> {
    // The parser's own errors can quote the file.
    PrivateKeyDer::from_pem_slice(text::read(path)?.as_bytes())
        .map_err(|_| anyhow!("it holds no unencrypted PEM private key"))
}

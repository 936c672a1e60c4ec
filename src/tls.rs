//! The `tls` option, which is the same for every connector.

use std::path::PathBuf;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls_platform_verifier::BuilderVerifierExt;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::yaml::{Error, Shorthand};

/// `true`, or the files to use. The server's certificate and name are always checked.
pub type TlsOptions = Shorthand<bool, Tls>;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Tls {
    /// PEM file of the authority that signed the server's certificate. Default: the system's.
    pub ca: Option<PathBuf>,
    /// PEM file of this client's certificate, for mutual TLS.
    pub cert: Option<PathBuf>,
    /// PEM file of this client's private key.
    pub key: Option<PathBuf>,
}

/// The content of the files. Read at each connection, so that renewed certificates are picked up.
#[derive(Default)]
pub struct Pem {
    pub ca: Option<String>,
    /// The certificate and its key.
    pub identity: Option<(String, String)>,
}

impl Tls {
    pub fn compile(options: Option<TlsOptions>) -> Result<Option<Self>, Error> {
        match options {
            None | Some(Shorthand::Short(false)) => Ok(None),
            Some(Shorthand::Short(true)) => Ok(Some(Self::default())),
            Some(Shorthand::Long(tls)) if tls.cert.is_some() != tls.key.is_some() => {
                Err(Error::new("`tls` needs both `cert` and `key`, or neither"))
            }
            Some(Shorthand::Long(tls)) => tls.read().map(|_| Some(tls)).map_err(Error::new),
        }
    }

    pub fn read(&self) -> Result<Pem, String> {
        let read = |path: &Option<PathBuf>| {
            let read = |path: &PathBuf| {
                std::fs::read_to_string(path)
                    .map_err(|error| format!("cannot read `{}`: {error}", path.display()))
            };
            path.as_ref().map(read).transpose()
        };
        Ok(Pem { ca: read(&self.ca)?, identity: read(&self.cert)?.zip(read(&self.key)?) })
    }

    pub fn client_config(&self) -> anyhow::Result<rustls::ClientConfig> {
        let pem = self.read().map_err(anyhow::Error::msg)?;
        let certificates = |pem: &str| {
            CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<Vec<_>, _>>()
        };
        let provider = rustls::crypto::aws_lc_rs::default_provider().into();
        let builder = rustls::ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?;
        let builder = match &pem.ca {
            Some(ca) => {
                let mut roots = rustls::RootCertStore::empty();
                certificates(ca)?.into_iter().try_for_each(|certificate| roots.add(certificate))?;
                builder.with_root_certificates(roots)
            }
            None => builder.with_platform_verifier()?,
        };
        Ok(match &pem.identity {
            Some((cert, key)) => builder.with_client_auth_cert(
                certificates(cert)?,
                PrivateKeyDer::from_pem_slice(key.as_bytes())?,
            )?,
            None => builder.with_no_client_auth(),
        })
    }
}

//! A pool of connections, made when first needed.

use std::time::Duration;

use deadpool_postgres::{Manager, Object, Pool, PoolError};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls_platform_verifier::BuilderVerifierExt;
use tokio::sync::OnceCell;
use tokio_postgres::Config;
use tokio_postgres::config::{Host, SslMode};

use crate::connectors::tls::{Tls, TlsOptions};
use crate::connectors::with_causes;
use crate::secret::Secret;
use crate::yaml::Error;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_CONNECTIONS: usize = 8;

pub struct Database {
    config: Config,
    tls: Tls,
    pool: OnceCell<Pool>,
}

impl Database {
    pub fn compile(url: &Secret, tls: Option<TlsOptions>) -> Result<Self, Error> {
        // The certificate and the name are always checked, so these ask for nothing more.
        let url = url
            .expose()
            .replace("sslmode=verify-full", "sslmode=require")
            .replace("sslmode=verify-ca", "sslmode=require");
        let invalid = || {
            Error::new("`url` is not a PostgreSQL URL")
                .help("write postgres://USER:PASSWORD@HOST:5432/DATABASE")
        };
        let mut config = url
            .parse::<Config>()
            .ok()
            .filter(|config| !config.get_hosts().is_empty())
            .ok_or_else(invalid)?;
        let tls = Tls::compile(tls)?;
        let is_remote = |host: &Host| matches!(host, Host::Tcp(name) if name != "localhost" && !name.parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback()));
        if tls.is_some() {
            config.ssl_mode(SslMode::Require);
        } else if config.get_ssl_mode() == SslMode::Prefer
            && !config.get_hosts().iter().any(is_remote)
        {
            config.ssl_mode(SslMode::Disable);
        }
        if config.get_application_name().is_none() {
            config.application_name("humpyard");
        }
        Ok(Self { config, tls: tls.unwrap_or_default(), pool: OnceCell::new() })
    }

    pub async fn connection(&self) -> Result<Object, String> {
        let pool = self
            .pool
            .get_or_try_init(async || self.build_pool().map_err(|error| format!("{error:#}")))
            .await?;
        pool.get().await.map_err(|error| match error {
            PoolError::Backend(error) => with_causes(&error),
            other => other.to_string(),
        })
    }

    fn build_pool(&self) -> anyhow::Result<Pool> {
        let manager = match self.config.get_ssl_mode() {
            SslMode::Disable => Manager::new(self.config.clone(), tokio_postgres::NoTls),
            _ => Manager::new(
                self.config.clone(),
                tokio_postgres_rustls::MakeRustlsConnect::new(self.tls_config()?),
            ),
        };
        let builder = Pool::builder(manager)
            .max_size(MAX_CONNECTIONS)
            .runtime(deadpool_postgres::Runtime::Tokio1);
        Ok(builder.create_timeout(Some(CONNECT_TIMEOUT)).build()?)
    }

    fn tls_config(&self) -> anyhow::Result<rustls::ClientConfig> {
        let pem = self.tls.read().map_err(anyhow::Error::msg)?;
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

//! A pool of connections to PostgreSQL, made when first needed.

use std::time::Duration;

use deadpool_postgres::{Manager, Object, Pool, PoolError};
use tokio::sync::OnceCell;
use tokio_postgres::Config;
use tokio_postgres::config::{Host, SslMode};

use crate::causes::with_causes;
use crate::secret::Secret;
use crate::tls::{Tls, TlsOptions};
use crate::yaml::Error;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const SILENCE: Duration = Duration::from_secs(15);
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
        let (url, tls_in_url) = take_tls_files(url);
        let tls = tls.or(tls_in_url.map(TlsOptions::Long));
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
        // Without these, a connection across a broken network hangs for a quarter of an hour.
        config.keepalives_idle(SILENCE / 3).tcp_user_timeout(SILENCE);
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

    /// A statement that waits for a lock would outlive its connection, and keep the locks that it has.
    pub fn cancel(&self, token: tokio_postgres::CancelToken) {
        let Ok(tls) = self.tls.client_config().map(tokio_postgres_rustls::MakeRustlsConnect::new)
        else {
            return;
        };
        tokio::spawn(tokio::time::timeout(CONNECT_TIMEOUT, async move {
            token.cancel_query(tls).await
        }));
    }

    fn build_pool(&self) -> anyhow::Result<Pool> {
        let manager = match self.config.get_ssl_mode() {
            SslMode::Disable => Manager::new(self.config.clone(), tokio_postgres::NoTls),
            _ => Manager::new(
                self.config.clone(),
                tokio_postgres_rustls::MakeRustlsConnect::new(self.tls.client_config()?),
            ),
        };
        let builder = Pool::builder(manager)
            .max_size(MAX_CONNECTIONS)
            .runtime(deadpool_postgres::Runtime::Tokio1);
        Ok(builder.create_timeout(Some(CONNECT_TIMEOUT)).build()?)
    }
}

/// Takes libpq's `sslrootcert`, `sslcert` and `sslkey` out of a URL, since the driver refuses them.
fn take_tls_files(url: String) -> (String, Option<Tls>) {
    let Some((base, query)) = url.split_once('?') else { return (url, None) };
    let mut tls = Tls::default();
    let is_other = |pair: &&str| {
        let (file, value) = match pair.split_once('=') {
            Some(("sslrootcert", value)) => (&mut tls.ca, value),
            Some(("sslcert", value)) => (&mut tls.cert, value),
            Some(("sslkey", value)) => (&mut tls.key, value),
            _ => return true,
        };
        *file =
            Some(percent_encoding::percent_decode_str(value).decode_utf8_lossy().as_ref().into());
        false
    };
    let query = query.split('&').filter(is_other).collect::<Vec<_>>().join("&");
    (format!("{base}?{query}"), Some(tls).filter(|tls| *tls != Tls::default()))
}

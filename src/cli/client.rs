//! Talks to a running process's admin address.

use anyhow::anyhow;
use reqwest::{Method, RequestBuilder, StatusCode};
use serde::de::DeserializeOwned;

use super::Failure;
use super::options::{AdminToken, DEFAULT_ADMIN};

#[derive(clap::Args)]
pub struct Client {
    /// The running process's admin address [default: 127.0.0.1:4870]
    #[arg(long, value_name = "ADDR", env = "HUMPYARD_ADMIN")]
    pub admin: Option<String>,
    #[command(flatten)]
    token: AdminToken,
    #[arg(skip)]
    http: std::sync::OnceLock<reqwest::Client>,
}

impl Client {
    pub fn address(&self) -> &str {
        self.admin.as_deref().unwrap_or(DEFAULT_ADMIN)
    }

    pub fn request(&self, method: Method, path: &str) -> Result<RequestBuilder, Failure> {
        let base = match self.address() {
            url if url.contains("://") => url.trim_end_matches('/').to_owned(),
            port if port.parse::<u16>().is_ok() => format!("http://127.0.0.1:{port}"),
            address => format!("http://{address}"),
        };
        let http = match self.http.get() {
            Some(http) => http,
            None => {
                let builder = reqwest::Client::builder()
                    .no_proxy()
                    .connect_timeout(std::time::Duration::from_secs(5));
                // Plain HTTP has no use for the system's certificates, which take a while to load.
                let http =
                    if base.starts_with("https") { builder } else { builder.tls_certs_only([]) }
                        .build()?;
                self.http.get_or_init(|| http)
            }
        };
        let request = http.request(method, format!("{base}/api/{path}"));
        Ok(self
            .token
            .admin_token
            .iter()
            .fold(request, |request, token| request.bearer_auth(token.expose())))
    }

    pub async fn send(&self, request: RequestBuilder) -> Result<reqwest::Response, Failure> {
        let response = request.send().await.map_err(|error| match error.is_connect() {
            true => anyhow!(
                "nothing answers at {}; is humpyard running with that `--admin`?",
                self.address()
            ),
            false => error.without_url().into(),
        })?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let text = response.text().await?;
        let error = serde_json::from_str::<serde_json::Value>(&text)
            .ok()
            .and_then(|reply| Some(reply["error"].as_str()?.to_owned()));
        Err(match (status, error) {
            (StatusCode::BAD_REQUEST, Some(error)) => Failure::Usage(error),
            (StatusCode::UNAUTHORIZED, _) => {
                anyhow!("a missing or wrong token; set HUMPYARD_ADMIN_TOKEN").into()
            }
            (_, error) => {
                anyhow!("{} answered {status}: {}", self.address(), error.unwrap_or(text)).into()
            }
        })
    }

    pub async fn fetch<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T, Failure> {
        Ok(self.send(request).await?.json().await?)
    }
}

//! Sends a request and says what kind of failure it met.

use std::collections::HashMap;
use std::sync::{LazyLock, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Limited};
use parking_lot::Mutex;
use reqwest::header::{HeaderMap, RETRY_AFTER};
use reqwest::{Request, StatusCode};

use crate::causes::with_causes;
use crate::flow::Verdict;
use crate::message::json;
use crate::tls::Tls;
use crate::units::{KIB, MIB};

pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_CONNECT_TIME: Duration = Duration::from_secs(10);
const MAX_REPLY: usize = 16 * MIB;
/// A reply that nobody wants is still read this far, so that its connection can be used again.
const MAX_SKIPPED: usize = 64 * KIB;
const MAX_EXCERPT: usize = 200;

pub struct Client {
    tls: Option<Tls>,
    connect_timeout: Duration,
    /// For other machines, and for this one.
    built: [OnceLock<reqwest::Client>; 2],
}

pub struct Response(reqwest::Response);

pub struct Reply {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Client {
    /// Connecting gives up before `timeout` does, so that "no connection" is not taken for "no reply".
    pub fn new(tls: Option<Tls>, timeout: Duration) -> Self {
        Self {
            tls,
            connect_timeout: MAX_CONNECT_TIME.min(timeout.mul_f32(0.9)),
            built: Default::default(),
        }
    }

    pub async fn send(&self, request: Request) -> Result<Response, Verdict> {
        if let Some(server) = super::stand_in::server() {
            return server(&request).map(|response| Response(response.into()));
        }
        let is_local = is_this_machine(request.url());
        let built = &self.built[usize::from(is_local)];
        let client = match built.get() {
            Some(client) => client,
            None => self
                .build(is_local)
                .map(|client| built.get_or_init(|| client))
                .map_err(Verdict::unavailable)?,
        };
        client.execute(request).await.map(Response).map_err(|error| {
            let host =
                error.url().map(|url| url.origin().ascii_serialization()).unwrap_or_default();
            if error.is_timeout() && !error.is_connect() {
                Verdict::failed(format!("{host}: no reply in time"))
            } else {
                // The rest of a URL may hold a secret.
                Verdict::unavailable(format!("{host}: {}", with_causes(&error.without_url())))
            }
        })
    }

    /// Clients without files of their own are shared: loading the system's certificates is costly.
    fn build(&self, is_local: bool) -> Result<reqwest::Client, String> {
        static SHARED: LazyLock<Mutex<HashMap<(Duration, bool), reqwest::Client>>> =
            LazyLock::new(Mutex::default);
        let Some(tls) = &self.tls else {
            let mut shared = SHARED.lock();
            if let Some(client) = shared.get(&(self.connect_timeout, is_local)) {
                return Ok(client.clone());
            }
            let client = self.builder(is_local).build().map_err(|error| with_causes(&error))?;
            return Ok(shared.entry((self.connect_timeout, is_local)).or_insert(client).clone());
        };
        let pem = tls.read()?;
        let build = || {
            let mut builder = self.builder(is_local);
            if let Some(ca) = &pem.ca {
                builder =
                    builder.tls_certs_only(reqwest::Certificate::from_pem_bundle(ca.as_bytes())?);
            }
            if let Some((cert, key)) = &pem.identity {
                builder = builder
                    .identity(reqwest::Identity::from_pem(format!("{cert}\n{key}").as_bytes())?);
            }
            builder.build()
        };
        build().map_err(|error| with_causes(&error))
    }

    /// `HTTP_PROXY` is not for loopback, which would mean the proxy's own.
    fn builder(&self, is_local: bool) -> reqwest::ClientBuilder {
        let builder = reqwest::Client::builder();
        if is_local { builder.no_proxy() } else { builder }
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(self.connect_timeout)
            .user_agent(concat!("humpyard/", env!("CARGO_PKG_VERSION")))
    }
}

pub fn is_this_machine(url: &reqwest::Url) -> bool {
    matches!(url.host_str(), Some("localhost" | "127.0.0.1" | "[::1]"))
}

impl Response {
    pub fn status(&self) -> StatusCode {
        self.0.status()
    }

    /// `Retry-After`, as seconds or as a date. A date is measured against the server's own clock.
    pub fn retry_after(&self) -> Option<Duration> {
        let header = |name| self.0.headers().get(name)?.to_str().ok();
        let date = |text| jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(text).ok();
        let asked = header(RETRY_AFTER)?;
        asked.trim().parse().map(Duration::from_secs).ok().or_else(|| {
            let now =
                || jiff::Timestamp::from_microsecond(crate::clock::Clock::System.now().0).ok();
            let now = header(reqwest::header::DATE).and_then(date).or_else(now)?;
            date(asked)?.duration_since(now).try_into().ok()
        })
    }

    /// The start of the body, for an error message.
    pub async fn excerpt(mut self) -> String {
        let (mut start, mut read) = (Vec::new(), 0);
        while read < MAX_SKIPPED
            && let Ok(Some(chunk)) = self.0.chunk().await
        {
            read += chunk.len();
            start.extend(chunk.iter().take(MAX_EXCERPT - start.len()));
        }
        String::from_utf8_lossy(start.trim_ascii()).into_owned()
    }

    /// The body, however long.
    pub fn reader(self) -> impl tokio::io::AsyncRead + Unpin {
        let broke =
            |error: reqwest::Error| std::io::Error::other(with_causes(&error.without_url()));
        tokio_util::io::StreamReader::new(Box::pin(futures_util::TryStreamExt::map_err(
            self.0.bytes_stream(),
            broke,
        )))
    }

    /// For a server that is trusted not to overdo it.
    #[cfg(feature = "pubsub")]
    pub async fn bytes(self) -> Result<Bytes, Verdict> {
        self.0.bytes().await.map_err(|_| Verdict::failed("the reply broke off"))
    }

    pub async fn read(self) -> Result<Reply, Verdict> {
        let (head, body) = hyper::Response::<reqwest::Body>::from(self.0).into_parts();
        match Limited::new(body, MAX_REPLY).collect().await {
            Ok(body) => {
                Ok(Reply { status: head.status, headers: head.headers, body: body.to_bytes() })
            }
            Err(error) if error.is::<http_body_util::LengthLimitError>() => {
                Err(Verdict::rejected("the reply is over 16 MiB"))
            }
            Err(_) => Err(Verdict::failed("the reply broke off")),
        }
    }
}

impl Reply {
    /// The body as it is if it is JSON; otherwise as a string, or null if there is none.
    pub fn body_json(&self) -> Vec<u8> {
        if self.body.is_empty() { b"null".into() } else { json::value_or_string(&self.body, true) }
    }

    pub fn to_json(&self) -> Vec<u8> {
        let headers = self
            .headers
            .iter()
            .map(|(name, value)| (name.as_str(), String::from_utf8_lossy(value.as_bytes())));
        let mut out = format!(r#"{{"status":{},"headers":"#, self.status.as_u16()).into_bytes();
        json::write(&headers.collect::<HashMap<_, _>>(), &mut out);
        [&out[..], br#","body":"#, &self.body_json(), b"}"].concat()
    }
}

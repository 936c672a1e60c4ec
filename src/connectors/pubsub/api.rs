//! Calls to one project, with credentials unless it is the emulator.

use std::collections::BTreeMap;
use std::time::Duration;

use google_cloud_auth::credentials::{Builder, CacheableResource, Credentials};
use reqwest::header::{CONTENT_TYPE, HeaderMap, HeaderValue};
use reqwest::{Method, Request, StatusCode, Url};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::Mutex;

use crate::causes::with_causes;
use crate::connectors::http::{Client, DEFAULT_TIMEOUT, parse_url};
use crate::flow::Verdict;
use crate::script::Compiler;
use crate::yaml::{Error, Span};

const GOOGLE: &str = "https://pubsub.googleapis.com";
const SCOPE: &str = "https://www.googleapis.com/auth/pubsub";

pub struct Api {
    client: Client,
    base: Url,
    project: String,
    /// `None` for the emulator. They are looked for at the first call, not when a file is checked.
    credentials: Option<Mutex<Option<Credentials>>>,
}

/// A message as the API spells it.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Wire {
    /// Base64.
    pub data: String,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub attributes: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub ordering_key: String,
    #[serde(skip_serializing)]
    pub message_id: String,
    #[serde(skip_serializing)]
    pub publish_time: String,
}

pub struct Refusal {
    pub status: Option<StatusCode>,
    pub verdict: Verdict,
}

impl Refusal {
    pub fn text(&self) -> String {
        self.verdict.error().unwrap_or_default().to_owned()
    }
}

impl From<Verdict> for Refusal {
    fn from(verdict: Verdict) -> Self {
        Self { status: None, verdict }
    }
}

/// A topic's or a subscription's own name, or `projects/PROJECT/KIND/NAME`.
pub fn check_name(name: &str) -> Result<String, String> {
    let own = match name.split('/').collect::<Vec<_>>()[..] {
        [own] | ["projects", _, "topics" | "subscriptions", own] => own,
        _ => "",
    };
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.~+%".contains(&byte);
    if (3..=255).contains(&own.len())
        && own.starts_with(char::is_alphabetic)
        && own.bytes().all(is_allowed)
    {
        Ok(name.to_owned())
    } else {
        Err(format!(
            "`{name}` is not a Pub/Sub name: a letter, then 2 to 254 letters, digits or `-_.~+%`"
        ))
    }
}

impl Api {
    pub fn compile(
        project: String,
        endpoint: Option<&str>,
        compiler: &Compiler<'_>,
    ) -> Result<Self, Error> {
        let emulator = compiler.fill("${PUBSUB_EMULATOR_HOST:-}", Span::point(0))?;
        let base = match emulator.trim_start_matches("http://") {
            "" => parse_url(endpoint.unwrap_or(GOOGLE))
                .map_err(|error| Error::new(format!("`endpoint`: {error}")))?,
            host => parse_url(&format!("http://{host}"))
                .map_err(|_| Error::new("PUBSUB_EMULATOR_HOST is not HOST:PORT"))?,
        };
        let is_private = base.scheme() == "https"
            || matches!(base.host_str(), Some("localhost" | "127.0.0.1" | "[::1]"));
        if emulator.is_empty() && !is_private {
            return Err(Error::new(
                "`endpoint` must start with https://, since credentials are sent to it",
            ));
        }
        if project.is_empty() || project.contains('/') {
            return Err(Error::new("`project` is not a project id"));
        }
        let credentials = emulator.is_empty().then(Mutex::default);
        Ok(Self { client: Client::new(None, DEFAULT_TIMEOUT), base, project, credentials })
    }

    pub fn topic(&self, name: &str) -> String {
        self.resource("topics", name)
    }

    pub fn subscription(&self, name: &str) -> String {
        self.resource("subscriptions", name)
    }

    fn resource(&self, kind: &str, name: &str) -> String {
        if name.contains('/') {
            name.into()
        } else {
            format!("projects/{}/{kind}/{name}", self.project)
        }
    }

    /// `path` is a resource, with `:method` after it if there is one.
    pub async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        body: &impl Serialize,
        timeout: Duration,
    ) -> Result<T, Refusal> {
        let mut url = self.base.clone();
        url.set_path(&format!("/v1/{}", path.replace('%', "%25").replace('+', "%2B")));
        let mut request = Request::new(method, url);
        *request.headers_mut() = self.authorization().await.map_err(Verdict::unavailable)?;
        *request.timeout_mut() = Some(timeout);
        if request.method() != Method::GET {
            request
                .headers_mut()
                .insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
            *request.body_mut() = Some(serde_json::to_vec(body).map_err(Verdict::rejected)?.into());
        }
        let response = self.client.send(request).await?;
        let (status, body) = (response.status(), response.bytes().await?);
        if status.is_success() {
            return Ok(serde_json::from_slice(&body)
                .map_err(|error| Verdict::failed(format!("{path}: {error}")))?);
        }
        let reply: Value = serde_json::from_slice(&body).unwrap_or_default();
        let text = format!(
            "{path}: {} ({status})",
            reply["error"]["message"].as_str().unwrap_or("refused")
        );
        // With exactly-once delivery, this says that some acknowledgements must be sent again.
        if memchr::memmem::find(&body, b"TRANSIENT_FAILURE").is_some() {
            return Err(Verdict::unavailable(text).into());
        }
        let verdict = match status.as_u16() {
            400 | 413 if reply["error"]["status"] != "FAILED_PRECONDITION" => {
                Verdict::rejected(text)
            }
            400 | 403 | 404 => Verdict::failed(text),
            _ => Verdict::unavailable(text),
        };
        Err(Refusal { status: Some(status), verdict })
    }

    pub async fn post(&self, path: &str, body: &impl Serialize) -> Result<(), Refusal> {
        self.call::<serde::de::IgnoredAny>(Method::POST, path, body, DEFAULT_TIMEOUT)
            .await
            .map(drop)
    }

    async fn authorization(&self) -> Result<HeaderMap, String> {
        let Some(credentials) = &self.credentials else { return Ok(HeaderMap::new()) };
        let describe =
            |error: &dyn std::error::Error| format!("Google credentials: {}", with_causes(error));
        let mut kept = credentials.lock().await;
        let found = kept.take().map_or_else(|| Builder::default().with_scopes([SCOPE]).build(), Ok);
        let found = found.map_err(|error| describe(&error))?;
        *kept = Some(found.clone());
        // After one refusal the library never asks again, so they are then looked for anew.
        let headers = found.headers(Default::default()).await.inspect_err(|_| *kept = None);
        match headers.map_err(|error| describe(&error))? {
            CacheableResource::New { data, .. } => Ok(data),
            CacheableResource::NotModified => Err("Google credentials: none were given".into()),
        }
    }

    /// Makes the topic, and subscriptions to it that keep keys in order. What exists is left as it is.
    pub async fn declare(&self, topic: &str, subscriptions: &[String]) -> Result<(), Refusal> {
        let topic = self.topic(topic);
        self.create(&topic, &json!({})).await?;
        for subscription in subscriptions.iter().map(|name| self.subscription(name)) {
            // By default it would be deleted, with its messages, after a month without a consumer.
            let settings =
                json!({ "topic": topic, "enableMessageOrdering": true, "expirationPolicy": {} });
            let found = self.create(&subscription, &settings).await?;
            if let Some(other) = found["topic"].as_str().filter(|other| *other != topic) {
                return Err(Verdict::unavailable(format!(
                    "`declare`: {subscription} exists, and is of {other}"
                ))
                .into());
            }
        }
        Ok(())
    }

    async fn create(&self, resource: &str, settings: &Value) -> Result<Value, Refusal> {
        match self.call(Method::PUT, resource, settings, DEFAULT_TIMEOUT).await {
            Err(Refusal { status: Some(StatusCode::CONFLICT), .. }) => {
                self.call(Method::GET, resource, &(), DEFAULT_TIMEOUT).await
            }
            created => created,
        }
    }
}

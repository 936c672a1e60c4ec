//! Makes a request from a message, and a verdict from the reply's status.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use bytes::Bytes;
use reqwest::header::{CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue};
use reqwest::{Method, Request, Url};
use rhai::Dynamic;
use schemars::JsonSchema;
use serde::Deserialize;

use super::HttpOptions;
use super::client::{Client, DEFAULT_TIMEOUT, Response};
use crate::flow::trace;
use crate::flow::{Route, SinkDefaults, Verdict};
use crate::message::json::Scanner;
use crate::message::{Death, Format, Message};
use crate::script::{self, Compiler, Escape, Script, Stop, Template};
use crate::tls::Tls;
use crate::units::parse_duration;
use crate::yaml::Error;

pub const JSON: HeaderValue = HeaderValue::from_static("application/json");
const TEXT: HeaderValue = HeaderValue::from_static("text/plain; charset=utf-8");

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum StatusKind {
    Ok,
    Unavailable,
    Failed,
    Rejected,
}

pub struct Requester {
    client: Client,
    url: Template,
    /// Parsed once if the URL is the same for every message.
    fixed_url: Option<Url>,
    method: Template,
    headers: Vec<(HeaderName, Template)>,
    body: Option<Script>,
    timeout: Option<Template>,
    status: BTreeMap<String, StatusKind>,
}

pub fn parse_url(text: &str) -> Result<Url, String> {
    let url = Url::parse(text).map_err(|error| format!("not a URL: {error}"))?;
    if matches!(url.scheme(), "http" | "https") {
        Ok(url)
    } else {
        Err("the URL must start with http:// or https://".into())
    }
}

pub fn parse_method(text: &str) -> Result<Method, String> {
    text.to_ascii_uppercase().parse().map_err(|_| format!("`{text}` is not an HTTP method"))
}

/// Text and bytes are sent as they are, and anything else as JSON.
pub fn encode_body(value: &Dynamic) -> Result<(Bytes, HeaderValue), String> {
    if value.is_blob() {
        Ok((script::to_bytes(value)?, HeaderValue::from_static("application/octet-stream")))
    } else if value.is_string() {
        Ok((script::to_bytes(value)?, TEXT))
    } else {
        Ok((script::to_json(value)?.into(), JSON))
    }
}

impl Requester {
    pub fn compile(
        options: HttpOptions,
        default_method: &str,
        compiler: &Compiler<'_>,
    ) -> Result<Self, Error> {
        let url = compiler.parsed_template(&options.url, Escape::Url, parse_url)?;
        if !url.prefix().is_empty() && !url.prefix().to_ascii_lowercase().starts_with("http") {
            return Err(Error::at(options.url.span, "the URL must start with http:// or https://"));
        }
        let header = |(name, value): (&String, &crate::yaml::Text)| {
            let name = name
                .parse()
                .map_err(|_| Error::at(value.span, format!("`{name}` is not a header name")))?;
            let check = |text: &str| {
                HeaderValue::from_bytes(text.as_bytes())
                    .map_err(|_| "a header cannot hold a line break".into())
            };
            Ok((name, compiler.parsed_template(value, Escape::Header, check)?))
        };
        let is_status = |code: &str| {
            matches!(
                code.as_bytes(),
                [b'1'..=b'5', b'x', b'x'] | [b'1'..=b'5', b'0'..=b'9', b'0'..=b'9']
            )
        };
        if let Some(code) = options.status.keys().find(|code| !is_status(code)) {
            return Err(Error::new(format!(
                "`{code}` in `status` is not a status such as 404 or 4xx"
            )));
        }
        let timeout = options
            .timeout
            .map(|text| compiler.parsed_template(&text, Escape::None, parse_duration))
            .transpose()?;
        let usual_timeout =
            timeout.as_ref().and_then(|timeout| parse_duration(timeout.fixed()?).ok());
        let method = options
            .method
            .unwrap_or(crate::yaml::Text { text: default_method.into(), span: options.url.span });
        Ok(Self {
            client: Client::new(
                Tls::compile(options.tls)?,
                usual_timeout.unwrap_or(DEFAULT_TIMEOUT),
            ),
            fixed_url: url.fixed().and_then(|url| parse_url(url).ok()),
            url,
            method: compiler.parsed_template(&method, Escape::None, parse_method)?,
            headers: options.headers.iter().map(header).collect::<Result<_, Error>>()?,
            body: options.body.map(|body| compiler.script(body, None)).transpose()?,
            timeout,
            status: options.status,
        })
    }

    pub fn fixed_url(&self) -> Option<&Url> {
        self.fixed_url.as_ref()
    }

    /// Whether a `{{ }}` comes before the end of the host.
    pub fn has_many_hosts(&self) -> bool {
        let after_scheme = self.url.prefix().split_once("://").map(|(_, rest)| rest);
        self.fixed_url.is_none() && !after_scheme.is_some_and(|rest| rest.contains(['/', '?']))
    }

    pub fn defaults(&self) -> SinkDefaults {
        SinkDefaults { many_destinations: self.has_many_hosts(), ..SinkDefaults::one_by_one(16) }
    }

    /// With `batched`, messages share a route only if they can share a request.
    pub fn route(
        &self,
        message: &Message,
        batched: bool,
        scanner: &mut Scanner,
    ) -> Result<Route, Stop> {
        let mut route = Route::default();
        if self.has_many_hosts() {
            let url = self.url.parse(message, scanner, parse_url)?;
            route.destination = url[url::Position::BeforeHost..url::Position::AfterPort].into();
        }
        if batched {
            let templates = [&self.url, &self.method]
                .into_iter()
                .chain(self.headers.iter().map(|(_, value)| value));
            let rendered = templates
                .map(|template| template.render(message, scanner))
                .collect::<Result<Vec<_>, _>>()?;
            route.group = BuildHasherDefault::<DefaultHasher>::new().hash_one(rendered);
        }
        Ok(route)
    }

    pub fn body(
        &self,
        message: &Message,
        scanner: &mut Scanner,
    ) -> Result<(Bytes, HeaderValue), Stop> {
        match &self.body {
            Some(script) => script.get(message, scanner, encode_body),
            None => Ok((
                message.payload().cloned().unwrap_or_default(),
                if message.format == Format::Json { JSON } else { TEXT },
            )),
        }
    }

    /// The request for one message, or with `batch` as its body, for several.
    pub fn request(
        &self,
        message: &Message,
        batch: Option<Bytes>,
        scanner: &mut Scanner,
    ) -> Result<Request, Stop> {
        let url = self
            .fixed_url
            .clone()
            .map_or_else(|| self.url.parse(message, scanner, parse_url), Ok)?;
        let mut request = self.head(url, message, scanner)?;
        let has_body =
            self.body.is_some() || !matches!(*request.method(), Method::GET | Method::HEAD);
        if message.meta.death.is_some() && batch.is_none() {
            let facts = message
                .headers
                .iter()
                .filter(|header| header.name.starts_with(Death::HEADER_PREFIX));
            for header in facts {
                let value =
                    header.value.bytes().and_then(|value| HeaderValue::from_bytes(value).ok());
                if let Some((name, value)) =
                    HeaderName::try_from(header.name.as_str()).ok().zip(value)
                {
                    request.headers_mut().entry(name).or_insert(value);
                }
            }
        }
        if has_body {
            let (body, content_type) =
                batch.map_or_else(|| self.body(message, scanner), |array| Ok((array, JSON)))?;
            request.headers_mut().entry(CONTENT_TYPE).or_insert(content_type);
            *request.body_mut() = Some(body.into());
        }
        let timeout = self
            .timeout
            .as_ref()
            .map(|timeout| timeout.parse(message, scanner, parse_duration))
            .transpose()?;
        *request.timeout_mut() = Some(timeout.unwrap_or(DEFAULT_TIMEOUT));
        Ok(request)
    }

    /// A request with the method and the headers, and neither body nor timeout.
    pub fn head(
        &self,
        mut url: Url,
        message: &Message,
        scanner: &mut Scanner,
    ) -> Result<Request, Stop> {
        let method = self.method.parse(message, scanner, parse_method)?;
        let mut headers = HeaderMap::new();
        headers.extend(
            take_credentials(&mut url).map(|value| (reqwest::header::AUTHORIZATION, value)),
        );
        for (name, value) in trace::headers(message) {
            headers.extend(
                HeaderValue::from_bytes(value)
                    .ok()
                    .map(|value| (HeaderName::from_static(name), value)),
            );
        }
        for (name, template) in &self.headers {
            let parse = |text: &str| {
                HeaderValue::from_bytes(text.as_bytes())
                    .map_err(|_| format!("`{name}` has a control character"))
            };
            headers.insert(name, template.parse(message, scanner, parse)?);
        }
        let mut request = Request::new(method, url);
        *request.headers_mut() = headers;
        Ok(request)
    }

    /// The response, if its status counts as a success.
    pub async fn send(&self, request: Request) -> Result<Response, Verdict> {
        let response = self.client.send(request).await?;
        self.judge(response).await
    }

    /// The same, but a 404 is an answer unless `status` says otherwise.
    pub async fn send_allowing_absence(
        &self,
        request: Request,
    ) -> Result<Option<Response>, Verdict> {
        let response = self.client.send(request).await?;
        if response.status() == 404 && !self.status.contains_key("404") {
            response.excerpt().await;
            return Ok(None);
        }
        self.judge(response).await.map(Some)
    }

    async fn judge(&self, response: Response) -> Result<Response, Verdict> {
        let status = response.status();
        let class = || self.status.get(&format!("{}xx", status.as_u16() / 100));
        let overridden = (!self.status.is_empty())
            .then(|| self.status.get(status.as_str()).or_else(class))
            .flatten();
        let kind = overridden.copied().unwrap_or(match status.as_u16() {
            200..300 => StatusKind::Ok,
            401 | 429 | 502 | 503 => StatusKind::Unavailable,
            403 | 404 | 408 => StatusKind::Failed,
            400..500 => StatusKind::Rejected,
            _ => StatusKind::Failed,
        });
        let retry_after = response.retry_after();
        let describe = async |response: Response| {
            format!("HTTP {status} {}", response.excerpt().await).trim_end().to_owned()
        };
        Err(match kind {
            StatusKind::Ok => return Ok(response),
            StatusKind::Unavailable => {
                Verdict::Unavailable { error: describe(response).await, retry_after }
            }
            StatusKind::Failed => Verdict::Failed { error: describe(response).await, retry_after },
            StatusKind::Rejected => Verdict::rejected(describe(response).await),
        })
    }
}

/// Moves `user:password@` out of the URL and into a Basic `Authorization` value.
fn take_credentials(url: &mut Url) -> Option<HeaderValue> {
    use base64::Engine;
    if url.username().is_empty() && url.password().is_none() {
        return None;
    }
    let pair = format!("{}:{}", url.username(), url.password().unwrap_or_default());
    let pair: Vec<_> = percent_encoding::percent_decode_str(&pair).collect();
    _ = (url.set_username(""), url.set_password(None));
    format!("Basic {}", base64::engine::general_purpose::STANDARD.encode(pair)).try_into().ok()
}

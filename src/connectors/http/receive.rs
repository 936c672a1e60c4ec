//! Turns a request into a message, and answers once that is safe.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use axum::body::Body;
use axum::extract::Request;
use axum::http::request::Parts;
use axum::http::{Method, StatusCode, header};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio::time::timeout;

use super::body;
use super::jobs::{self, Params};
use super::server::{Refusal, check_token};
use super::source::HttpPlan;
use crate::connectors::SourceSetup;
use crate::message::json::Scanner;
use crate::message::{Fact, Format, Message};
use crate::secret::is_credential_header;

/// How long a request waits for the pipeline to take it before it is told to come back.
const PATIENCE: Duration = Duration::from_secs(1);
const HOP_BY_HOP: &[&str] = &[
    "connection",
    "keep-alive",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
    "expect",
];

/// The source that a door belongs to.
pub struct Keeper {
    pub plan: Arc<HttpPlan>,
    pub setup: SourceSetup,
}

/// Where the requests for one path wait for their source.
#[derive(Default)]
pub struct Door {
    pub keeper: ArcSwapOption<Keeper>,
    pub paused: AtomicBool,
    pub waiting: Mutex<VecDeque<Caller>>,
    pub knocked: Notify,
}

pub struct Caller {
    pub message: Message,
    pub safe: oneshot::Sender<()>,
}

impl Door {
    pub async fn receive(&self, request: Request) -> Result<Response, Refusal> {
        let keeper =
            self.keeper.load_full().ok_or_else(|| Refusal::busy("the source is starting"))?;
        let (Keeper { plan, setup }, (head, body)) = (&*keeper, request.into_parts());
        // A bare GET is a health check or a crawler, but some senders do put their data in the query.
        let brings_data = matches!(head.method, Method::POST | Method::PUT | Method::PATCH)
            || (head.method == Method::GET && head.uri.query().is_some());
        if !brings_data {
            return Ok((StatusCode::METHOD_NOT_ALLOWED, [(header::ALLOW, "POST, PUT, PATCH")])
                .into_response());
        }
        check_token(plan.token.as_ref(), &head.headers)?;
        if head.headers.get(header::CONTENT_ENCODING).is_some_and(|coding| coding != "identity") {
            return Err(Refusal::new(
                StatusCode::UNSUPPORTED_MEDIA_TYPE,
                "a compressed body is not taken; send it without `Content-Encoding`",
            ));
        }
        let store = &setup.context.store;
        if self.paused.load(Ordering::Relaxed) {
            return Err(Refusal::busy("the source is paused"));
        } else if store.is_full(&store.summary()) {
            return Err(Refusal::busy("the store is full"));
        }
        if plan.takes_jobs && plan.verify.is_none() {
            return keeper.start_job(&head, body).await;
        }
        let (payload, _memory) = body::read_whole(body, setup.reading.max_size.0).await?;
        let mut message = message(&head, &payload, setup);
        if let Some(verify) = &plan.verify {
            let verdict = verify.holds(&message, &mut Scanner::default());
            if !verdict
                .inspect_err(|stop| tracing::debug!(?stop, "`verify` failed"))
                .unwrap_or(false)
            {
                return Err(Refusal::new(
                    StatusCode::UNAUTHORIZED,
                    "the request did not pass `verify`",
                ));
            }
        }
        if plan.takes_jobs {
            return keeper.start_job(&head, payload.into()).await;
        }
        drop_private_headers(&mut message, &head);
        let id = message.meta.id();
        self.hand_in(message).await?;
        Ok(axum::Json(serde_json::json!({ "id": id })).into_response())
    }

    async fn hand_in(&self, message: Message) -> Result<(), Refusal> {
        let (safe, mut answer) = oneshot::channel();
        let origin = Arc::clone(&message.meta.origin);
        {
            let mut waiting = self.waiting.lock();
            while waiting.pop_front_if(|caller| caller.safe.is_closed()).is_some() {}
            waiting.push_back(Caller { message, safe });
        }
        self.knocked.notify_waiters();
        let answer = match timeout(PATIENCE, &mut answer).await {
            Ok(answer) => answer,
            Err(_) => {
                // If it has been taken after all, this finds nothing and the answer will come.
                self.waiting
                    .lock()
                    .retain(|caller| !Arc::ptr_eq(&caller.message.meta.origin, &origin));
                answer.await
            }
        };
        answer.map_err(|_| Refusal::busy("the pipeline is full or stopping"))
    }
}

impl Keeper {
    async fn start_job(&self, head: &Parts, body: Body) -> Result<Response, Refusal> {
        let (id, mut params) = (uuid::Uuid::new_v4().as_u128(), query(head));
        let upload = jobs::store_upload(self, head, body, &mut params).await?;
        let mut message = assemble(format!("{id:032x}"), None, &params, head, &self.setup);
        drop_private_headers(&mut message, head);
        // These describe the upload, not its records.
        message.headers.retain(|name| !name.starts_with("content-"));
        upload
            .submit(&self.setup.context, &self.setup.station.path, id, message)
            .await
            .map_err(Refusal::busy)?;
        Ok(jobs::accepted(id))
    }
}

fn query(head: &Parts) -> Params {
    url::form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes())
        .into_owned()
        .collect()
}

fn message(head: &Parts, payload: &Bytes, setup: &SourceSetup) -> Message {
    let content_type =
        head.headers.get(header::CONTENT_TYPE).map(|value| value.as_bytes().to_ascii_lowercase());
    // `curl -d` labels everything as a form.
    let is_form = content_type
        .is_some_and(|kind| kind.starts_with(b"application/x-www-form-urlencoded"))
        && !matches!(payload.trim_ascii_start().first(), Some(b'{' | b'['))
        && !setup.reading.format.is_table()
        && payload.contains(&b'=');
    let mut params = query(head);
    params.extend(url::form_urlencoded::parse(if is_form { payload } else { b"" }).into_owned());
    let payload = (head.method != Method::GET).then(|| payload.clone());
    let mut message = assemble(uuid::Uuid::new_v4().to_string(), payload, &params, head, setup);
    if is_form {
        message.format = Format::Text;
    }
    message
}

fn assemble(
    id: String,
    payload: Option<Bytes>,
    params: &Params,
    head: &Parts,
    setup: &SourceSetup,
) -> Message {
    let origin = setup.origin(id).with("params", Fact::Json(serde_json::json!(params).to_string()));
    let mut message = Message::new(payload, Arc::new(origin), 0, setup.context.clock.now());
    head.headers
        .iter()
        .for_each(|(name, value)| message.headers.push(name.as_str(), value.as_bytes()));
    message
}

fn drop_private_headers(message: &mut Message, head: &Parts) {
    let named_by_connection =
        head.headers.get(header::CONNECTION).and_then(|value| value.to_str().ok());
    let is_hop_by_hop = |name: &str| {
        let mut named = named_by_connection.unwrap_or_default().split(',');
        HOP_BY_HOP.contains(&name) || named.any(|other| other.trim().eq_ignore_ascii_case(name))
    };
    message.headers.retain(|name| !is_hop_by_hop(name) && !is_credential_header(name));
}

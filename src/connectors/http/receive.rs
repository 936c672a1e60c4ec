//! Turns a request into a message, and answers once that is safe.

use std::collections::{BTreeMap, VecDeque};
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
use http_body_util::BodyExt;
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore, SemaphorePermit, oneshot};
use tokio::time::{Instant, timeout, timeout_at};

use super::server::{Refusal, check_token};
use super::source::HttpPlan;
use crate::connectors::SourceSetup;
use crate::formats::too_large;
use crate::message::json::Scanner;
use crate::message::{Fact, Format, Message};
use crate::secret::is_credential_header;
use crate::units::{KIB, MIB};

/// How long a request waits for the pipeline to take it before it is told to come back.
const PATIENCE: Duration = Duration::from_secs(1);
/// A body has this long, and a second more for each [`MIN_BYTES_A_SECOND`] that arrives.
const BODY_TIMEOUT: Duration = Duration::from_secs(10);
const MIN_BYTES_A_SECOND: f64 = 16.0 * KIB as f64;
const BODY_MEMORY: usize = 64 * MIB;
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

/// Shared by all sources. A body counts for at most half, so that one of any allowed size fits.
static BODY_BUDGET: Semaphore = Semaphore::const_new(BODY_MEMORY);

/// Where the requests for one path wait for their source.
#[derive(Default)]
pub struct Door {
    pub keeper: ArcSwapOption<(Arc<HttpPlan>, SourceSetup)>,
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
        let ((plan, setup), (head, body)) = (&*keeper, request.into_parts());
        // A bare GET is a health check or a crawler, but some senders do put their data in the query.
        let brings_data = matches!(head.method, Method::POST | Method::PUT | Method::PATCH)
            || (head.method == Method::GET && head.uri.query().is_some());
        if !brings_data {
            return Ok((StatusCode::METHOD_NOT_ALLOWED, [(header::ALLOW, "POST, PUT, PATCH")])
                .into_response());
        }
        check_token(plan.token.as_ref(), &head.headers)?;
        let store = &setup.context.store;
        if self.paused.load(Ordering::Relaxed) {
            return Err(Refusal::busy("the source is paused"));
        } else if store.is_full(&store.summary()) {
            return Err(Refusal::busy("the store is full"));
        }
        let (payload, _memory) = read_body(body, setup.reading.max_size.0).await?;
        let mut message = message(&head, payload, setup);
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
        let named_by_connection =
            head.headers.get(header::CONNECTION).and_then(|value| value.to_str().ok());
        let is_hop_by_hop = |name: &str| {
            let mut named = named_by_connection.unwrap_or_default().split(',');
            HOP_BY_HOP.contains(&name) || named.any(|other| other.trim().eq_ignore_ascii_case(name))
        };
        message.headers.retain(|name| !is_hop_by_hop(name) && !is_credential_header(name));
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

async fn read_body(
    mut body: Body,
    max_size: usize,
) -> Result<(Bytes, Option<SemaphorePermit<'static>>), Refusal> {
    let refuse_size =
        || Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, too_large("the body", max_size).error);
    if hyper::body::Body::size_hint(&body).lower() > max_size as u64 {
        return Err(refuse_size());
    }
    let (started, mut payload, mut memory) =
        (Instant::now(), Vec::new(), None::<SemaphorePermit<'_>>);
    while let Some(chunk) = next_chunk(&mut body, started, payload.len()).await? {
        if payload.len() + chunk.len() > max_size {
            return Err(refuse_size());
        }
        let counted = chunk.len().min((BODY_MEMORY / 2).saturating_sub(payload.len()));
        let permit = BODY_BUDGET
            .try_acquire_many(counted as u32)
            .map_err(|_| Refusal::busy("too many large requests at once"))?;
        match &mut memory {
            Some(memory) => memory.merge(permit),
            None => memory = Some(permit),
        }
        payload.extend_from_slice(&chunk);
    }
    Ok((payload.into(), memory))
}

async fn next_chunk(
    body: &mut Body,
    started: Instant,
    received: usize,
) -> Result<Option<Bytes>, Refusal> {
    let deadline =
        started + BODY_TIMEOUT + Duration::from_secs_f64(received as f64 / MIN_BYTES_A_SECOND);
    match timeout_at(deadline, body.frame()).await {
        Ok(Some(Ok(frame))) => Ok(Some(frame.into_data().unwrap_or_default())),
        Ok(Some(Err(_))) => Err(Refusal::new(StatusCode::BAD_REQUEST, "the body broke off")),
        Ok(None) => Ok(None),
        Err(_) => Err(Refusal::new(StatusCode::REQUEST_TIMEOUT, "the body is arriving too slowly")),
    }
}

fn message(head: &Parts, payload: Bytes, setup: &SourceSetup) -> Message {
    let content_type =
        head.headers.get(header::CONTENT_TYPE).map(|value| value.as_bytes().to_ascii_lowercase());
    // `curl -d` labels JSON as a form too.
    let is_form = content_type
        .is_some_and(|kind| kind.starts_with(b"application/x-www-form-urlencoded"))
        && !matches!(payload.trim_ascii_start().first(), Some(b'{' | b'['))
        && payload.contains(&b'=');
    let query = url::form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes());
    let params: BTreeMap<_, _> =
        query.chain(url::form_urlencoded::parse(if is_form { &payload } else { b"" })).collect();
    let origin = setup
        .origin(uuid::Uuid::new_v4().to_string())
        .with("params", Fact::Json(serde_json::json!(params).to_string()));
    let payload = (head.method != Method::GET).then_some(payload);
    let mut message = Message::new(payload, Arc::new(origin), 0, setup.context.clock.now());
    if is_form {
        message.format = Format::Text;
    }
    head.headers
        .iter()
        .for_each(|(name, value)| message.headers.push(name.as_str(), value.as_bytes()));
    message
}

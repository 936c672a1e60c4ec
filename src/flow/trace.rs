//! OpenTelemetry spans. A message's place in its trace is its `traceparent` header, so it goes wherever
//! the message does: into the store, through brokers, and to other nodes.
//!
//! Until [`start`] is called, all of this does nothing.

use std::sync::OnceLock;
use std::time::{Duration, SystemTime};

use opentelemetry::propagation::{Extractor, Injector, TextMapPropagator};
use opentelemetry::trace::{SpanKind, Status, TraceContextExt, Tracer, TracerProvider};
use opentelemetry::{Context, KeyValue};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{SdkTracer, SdkTracerProvider};

use super::{Exit, Verdict};
use crate::clock::Time;
use crate::message::{Envelope, Headers, Message, Station};
use crate::secret;

const PARENT: &str = "traceparent";
const STATE: &str = "tracestate";

/// One for the process, as the log is.
static TRACER: OnceLock<SdkTracer> = OnceLock::new();

pub fn start(provider: &SdkTracerProvider) {
    _ = TRACER.set(provider.tracer("humpyard"));
}

/// What a request must carry, although a sink sends only the headers that it lists.
pub fn headers(message: &Message) -> impl Iterator<Item = (&'static str, &[u8])> {
    let names = TRACER.get().into_iter().flat_map(|_| [PARENT, STATE]);
    names.filter_map(|name| Some((name, message.headers.get(name)?)))
}

/// Starts a trace, or joins the sender's.
pub fn received(station: &Station, message: &mut Message) {
    if let Some(span) = begin("receive", SpanKind::Consumer, station, message, None) {
        TraceContextPropagator::new().inject_context(&span, &mut message.headers);
    }
}

pub fn held(station: &Station, batch: &[Envelope], now: Time) {
    for Envelope { message, .. } in TRACER.get().map_or(&[][..], |_| batch) {
        begin("hold", SpanKind::Internal, station, message, Some(message.meta.since.min(now)));
    }
}

pub fn ended(station: &Station, exit: Exit<'_>, message: &Message) {
    let name = if exit == Exit::Dead { "dead-letter" } else { "discard" };
    let Some(span) = begin(name, SpanKind::Internal, station, message, None) else { return };
    let reason = match (exit, &message.meta.death) {
        (Exit::Discarded(reason), _) => reason,
        (_, Some(death)) => {
            span.span().set_status(Status::error(death.error.clone()));
            &death.reason
        }
        _ => return,
    };
    span.span().set_attribute(KeyValue::new("humpyard.reason", reason.to_owned()));
}

/// The span ends when the result is dropped.
fn begin(
    action: &str,
    kind: SpanKind,
    station: &Station,
    message: &Message,
    since: Option<Time>,
) -> Option<Context> {
    let tracer = TRACER.get()?;
    let parent =
        TraceContextPropagator::new().extract_with_context(&Context::new(), &message.headers);
    let mut span = tracer
        .span_builder(format!("{action} {}", station.path))
        .with_kind(kind)
        .with_attributes([
            KeyValue::new("humpyard.pipeline", station.pipeline().to_owned()),
            KeyValue::new("humpyard.step", station.step().to_owned()),
            KeyValue::new("humpyard.attempt", i64::from(message.meta.attempts) + 1),
            KeyValue::new("messaging.message.id", message.meta.id()),
        ]);
    span.start_time =
        since.map(|time| SystemTime::UNIX_EPOCH + Duration::from_micros(time.0.unsigned_abs()));
    Some(parent.with_span(span.start_with_context(tracer, &parent)))
}

/// A message's place in its trace, to be put back later.
pub struct Parent(Vec<(&'static str, Vec<u8>)>);

impl Parent {
    pub fn of(message: &Message) -> Option<Self> {
        TRACER
            .get()
            .map(|_| Self(headers(message).map(|(name, value)| (name, value.into())).collect()))
    }

    pub fn keep_on(&self, message: &mut Message) {
        if message.headers.get(PARENT).is_none() {
            self.put_on(message);
        }
    }

    fn put_on(&self, message: &mut Message) {
        self.0.iter().for_each(|(name, value)| message.headers.set(name, &value[..]));
    }
}

/// A span for each message of a flight. While it lasts, it is the parent that the message names.
pub struct Sending(Vec<(Context, Option<Parent>)>);

impl Sending {
    pub fn start(station: &Station, messages: &mut [Message]) -> Self {
        let start = |message: &mut Message| {
            let (span, parent) =
                (begin("send", SpanKind::Producer, station, message, None)?, Parent::of(message));
            TraceContextPropagator::new().inject_context(&span, &mut message.headers);
            Some((span, parent))
        };
        Self(messages.iter_mut().map_while(start).collect())
    }

    /// Puts the old parents back, so that the tries of a message stand side by side.
    pub fn end(self, messages: &mut [Message], verdicts: &[Verdict]) {
        for (((span, parent), message), verdict) in self.0.into_iter().zip(messages).zip(verdicts) {
            if let Some(error) = verdict.error() {
                span.span().set_status(Status::error(secret::mask(error).into_owned()));
            }
            parent.iter().for_each(|parent| parent.put_on(message));
        }
    }
}

impl Extractor for Headers {
    fn get(&self, name: &str) -> Option<&str> {
        str::from_utf8(Headers::get(self, name)?).ok()
    }

    fn keys(&self) -> Vec<&str> {
        self.iter().map(|header| header.name.as_str()).collect()
    }
}

impl Injector for Headers {
    fn set(&mut self, name: &str, value: String) {
        if !value.is_empty() {
            Headers::set(self, name, value);
        }
    }
}

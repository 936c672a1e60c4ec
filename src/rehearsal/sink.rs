//! Stands in for the other end of a sink or a request, and remembers what it was sent.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;
use serde_json::Value;

use super::compare::{self, Fields, fields_of};
use super::file::{FailureKind, Pattern, Reply};
use crate::clock::Clock;
use crate::connectors::http::stand_in::{SERVER, Server};
use crate::flow::{Rehearsal, Route, Sent, Sink, SinkDefaults, Verdict};
use crate::message::json::{self, Scanner};
use crate::message::{Download, Message};
use crate::script::Stop;
use crate::yaml::Span;

#[derive(Clone)]
pub enum Effect {
    Fail(FailureKind),
    Reply(Box<Reply>),
}

pub struct Rule {
    pub effect: Effect,
    /// `recover` ends it.
    pub is_failure: bool,
    pub matching: Pattern,
    pub times: Option<u64>,
    /// Of a rule with a `matching` that no try has had yet: where it is in the file.
    pub unused: Option<Span>,
}

#[derive(Default)]
pub struct Notes {
    pub rules: Vec<Rule>,
    pub tries: u64,
    pub got: Vec<Fields>,
    /// A request that needed a reply, and had none.
    pub unanswered: Option<Fields>,
}

pub struct StandInSink {
    real: Arc<dyn Sink>,
    pub rehearsal: Rehearsal,
    /// A stage can do nothing without a reply.
    needs_reply: bool,
    clock: Clock,
    pub notes: Arc<Mutex<Notes>>,
    /// Scripts run on other threads. One send at a time keeps the order the same in every run.
    turn: tokio::sync::Mutex<Vec<tempfile::TempDir>>,
}

impl Notes {
    /// The effect of the latest rule that fits, failures first.
    fn effect(&mut self, fields: &Fields, fits: impl Fn(&Effect) -> bool) -> Option<Effect> {
        let applies = |rule: &&mut Rule| {
            rule.times != Some(0) && fits(&rule.effect) && compare::matches(&rule.matching, fields)
        };
        let rule = self.rules.iter_mut().filter(applies).max_by_key(|rule| rule.is_failure)?;
        (rule.times, rule.unused) = (rule.times.map(|times| times - 1), None);
        Some(rule.effect.clone())
    }

    fn answer(
        &mut self,
        fields: &Fields,
        needs_reply: bool,
    ) -> Result<Option<Box<Reply>>, Verdict> {
        match self.effect(fields, |_| true) {
            Some(Effect::Fail(kind)) => Err(verdict(kind)),
            Some(Effect::Reply(reply)) => Ok(Some(reply)),
            None if needs_reply => {
                self.unanswered.get_or_insert(fields.clone());
                Err(verdict(FailureKind::Unavailable))
            }
            None => Ok(None),
        }
    }
}

fn verdict(kind: FailureKind) -> Verdict {
    const CAUSE: &str = "the test made it fail";
    match kind {
        FailureKind::Unavailable => Verdict::unavailable(CAUSE),
        FailureKind::Failed => Verdict::failed(CAUSE),
        FailureKind::Rejected => Verdict::rejected(CAUSE),
    }
}

#[async_trait]
impl Sink for StandInSink {
    fn defaults(&self) -> SinkDefaults {
        self.real.defaults()
    }

    fn route(&self, message: &Message, scanner: &mut Scanner) -> Result<Route, Stop> {
        self.real.route(message, scanner)
    }

    async fn send(&self, batch: &[Message]) -> Sent {
        let mut folders = self.turn.lock().await;
        if self.rehearsal == Rehearsal::Requests {
            let (sent, requests) = self.run(batch).await;
            let mut notes = self.notes.lock();
            notes.tries += requests.len() as u64;
            if verdicts(&sent).iter().any(Verdict::is_success) {
                notes.got.extend(requests);
            }
            return sent;
        }
        let mut verdicts = Vec::new();
        while let Some(message) =
            batch.get(verdicts.len()).filter(|_| verdicts.last().is_none_or(Verdict::is_final))
        {
            verdicts.push(self.take(message, &mut folders).await.unwrap_or_else(|verdict| verdict));
        }
        Sent::Each(verdicts)
    }
}

fn verdicts(sent: &Sent) -> &[Verdict] {
    match sent {
        Sent::All(verdict) => std::slice::from_ref(verdict),
        Sent::Each(verdicts) => verdicts,
    }
}

impl StandInSink {
    pub fn new(real: Arc<dyn Sink>, needs_reply: bool, clock: Clock) -> Self {
        Self {
            rehearsal: real.rehearsal(),
            real,
            needs_reply,
            clock,
            notes: Arc::default(),
            turn: Vec::new().into(),
        }
    }

    async fn take(
        &self,
        message: &Message,
        folders: &mut Vec<tempfile::TempDir>,
    ) -> Result<Verdict, Verdict> {
        let mut fields = fields_of(message);
        fields.entry("time").or_insert(self.clock.now().to_string().into());
        for (name, value) in self.real.preview(message, &mut Scanner::default())? {
            match (fields.get_mut(name), value) {
                (Some(Value::Object(own)), Value::Object(more)) => own.extend(more),
                (_, value) => _ = fields.insert(name.into(), value),
            }
        }
        self.notes.lock().tries += 1;
        let verdict = if self.rehearsal == Rehearsal::Runs {
            if let Some(Effect::Fail(kind)) =
                self.notes.lock().effect(&fields, |effect| matches!(effect, Effect::Fail(_)))
            {
                return Err(verdict(kind));
            }
            let (sent, requests) = self.run(std::slice::from_ref(message)).await;
            fields.insert("requests".into(), requests.into());
            verdicts(&sent).first().cloned().unwrap_or(Verdict::Unsent)
        } else {
            let body =
                self.notes.lock().answer(&fields, self.needs_reply)?.and_then(|reply| reply.body);
            match &self.rehearsal {
                Rehearsal::Asks(into) => Verdict::Answered(
                    (Arc::clone(into), body.unwrap_or_default().to_string().into()).into(),
                ),
                Rehearsal::Downloads => {
                    download(&fields, &as_bytes(body.as_ref()), folders).map_err(Verdict::failed)?
                }
                _ => Verdict::Delivered,
            }
        };
        if verdict.is_success() || matches!(verdict, Verdict::Discarded(_)) {
            self.notes.lock().got.push(fields);
        }
        Ok(verdict)
    }

    /// The real sink's send, and the requests that it made.
    async fn run(&self, batch: &[Message]) -> (Sent, Vec<Fields>) {
        let requests = Arc::<Mutex<Vec<Fields>>>::default();
        let (notes, seen, needs_reply) =
            (Arc::clone(&self.notes), Arc::clone(&requests), self.needs_reply);
        let mut common = batch.first().map(fields_of).unwrap_or_default();
        common.retain(|name, _| name != "body_encoding");
        common.entry("time").or_insert(self.clock.now().to_string().into());
        let server: Server = Arc::new(move |request| {
            let fields =
                Fields::from_iter(common.clone().into_iter().chain(request_fields(request)));
            seen.lock().push(fields.clone());
            let Some(reply) = notes.lock().answer(&fields, needs_reply)? else {
                return Ok(hyper::Response::default());
            };
            let head = hyper::Response::builder().status(reply.status.unwrap_or(200));
            let head =
                reply.headers.iter().fold(head, |head, (name, value)| head.header(name, value));
            head.body(as_bytes(reply.body.as_ref()))
                .map_err(|error| Verdict::rejected(format!("the test's reply: {error}")))
        });
        let sent = SERVER.scope(Some(server), self.real.send(batch)).await;
        (sent, std::mem::take(&mut *requests.lock()))
    }
}

fn request_fields(request: &reqwest::Request) -> [(String, Value); 4] {
    let headers = request
        .headers()
        .iter()
        .map(|(name, value)| (name.as_str(), String::from_utf8_lossy(value.as_bytes())));
    let body = request.body().and_then(reqwest::Body::as_bytes);
    let body =
        body.and_then(|body| serde_json::from_slice(&json::value_or_string(body, true)).ok());
    [
        ("method", request.method().as_str().into()),
        ("url", request.url().as_str().into()),
        ("headers", headers.collect()),
        ("body", body.unwrap_or_default()),
    ]
    .map(|(name, value)| (name.to_owned(), value))
}

/// Text as it is, and anything else as JSON.
pub fn as_bytes(body: Option<&Value>) -> Bytes {
    body.map(|body| body.as_str().map_or(body.to_string(), Into::into)).unwrap_or_default().into()
}

/// The file has the name that `to` gives it, in a folder that goes with the test.
fn download(
    fields: &Fields,
    content: &[u8],
    folders: &mut Vec<tempfile::TempDir>,
) -> std::io::Result<Verdict> {
    let name = fields
        .get("to")
        .and_then(Value::as_str)
        .and_then(|to| std::path::Path::new(to).file_name());
    let folder = tempfile::tempdir()?;
    let path = folder.path().join(name.unwrap_or("file".as_ref()));
    std::fs::write(&path, content)?;
    folders.push(folder);
    Ok(Verdict::Downloaded(Download::new(&path.to_string_lossy(), &path.metadata()?).into()))
}

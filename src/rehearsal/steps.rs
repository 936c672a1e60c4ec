//! Carries out the steps of one test.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use serde_json::Value;

use super::Trouble;
use super::cast::{Cast, Entrance};
use super::compare::{self, Fields};
use super::file::{Failure, FailureKind, Pattern, Reply, Sending, Step, Test};
use super::sink::{Effect, Rule, as_bytes};
use crate::clock::{Clock, Stopwatch};
use crate::connectors::http::stand_in::Unlisted;
use crate::flow::{Context, Rehearsal, jobs};
use crate::formats::Format;
use crate::pipeline::{DEAD_LETTER, Plan};
use crate::runtime::Runtime;
use crate::script::META;
use crate::store::memory::MemoryDisk;
use crate::store::{Role, Store};
use crate::yaml::{Diagnostic, Error, Shorthand, SourceFile, Text};

/// Timers, schedules and probes all run for real meanwhile, so there must be a limit.
const LONGEST_ADVANCE: Duration = Duration::from_secs(800 * 86_400);

enum Setback {
    Unexpected(Error),
    Mistake(Error),
}

impl From<Error> for Setback {
    fn from(error: Error) -> Self {
        Self::Mistake(error)
    }
}

struct Performance {
    runtime: Arc<Runtime>,
    cast: Cast,
    stopwatch: &'static Stopwatch,
}

pub async fn perform(
    test: &Test,
    mut plan: Plan,
    stopwatch: &'static Stopwatch,
    file: &Arc<SourceFile>,
) -> Result<(), Trouble> {
    let invalid = |error| Trouble::Invalid(Diagnostic::unreadable(&file.path, error).into());
    let clock = Clock::Stopwatch(stopwatch);
    let cast = Cast::take_over(&mut plan, &file.path, clock);
    let context = Context::new(
        clock,
        Store::open(Box::new(MemoryDisk::default()), u64::MAX).map_err(invalid)?,
    );
    let runtime = Runtime::new(context).await.map_err(invalid)?;
    runtime.apply(plan).map_err(Trouble::Invalid)?;
    let counters = runtime.context.all_counters().into_values();
    let _observations =
        Vec::from_iter(counters.map(|counters| counters.observe(cast.witness.clone())));

    let performance = Performance { runtime, cast, stopwatch };
    settle().await;
    for step in &test.steps {
        let done = performance.step(step).await;
        settle().await;
        match done.and_then(|()| performance.check_for_unanswered()) {
            Ok(()) => {}
            Err(Setback::Mistake(error)) => {
                return Err(Trouble::Mistaken(error.within(step.place).in_file(file)));
            }
            Err(Setback::Unexpected(error)) => {
                return Err(Trouble::Failed(
                    performance.with_hint(error).within(step.place).in_file(file),
                ));
            }
        }
    }
    let unused = performance
        .cast
        .sinks
        .values()
        .find_map(|sink| sink.notes.lock().rules.iter().find_map(|rule| rule.unused));
    let untested = |place| {
        Error::at(place, "no try was `matching` this, so nothing failed")
            .help("`body` must be equal; `body_has` names a part")
    };
    unused.map_or(Ok(()), |place| Err(Trouble::Failed(untested(place).in_file(file))))
}

/// Tokio moves a paused clock on only once every task is idle. The stopwatch stands still meanwhile.
async fn settle() {
    tokio::time::sleep(Duration::from_millis(1)).await;
}

fn unexpected(message: String, difference: Option<String>) -> Result<(), Setback> {
    difference
        .map_or(Ok(()), |difference| Err(Setback::Unexpected(Error::new(message).help(difference))))
}

fn has_fields(what: &str, expected: &Pattern, got: Value) -> Result<(), Setback> {
    let Value::Object(got) = got else {
        return unexpected(format!("{what} is missing"), Some("there is none".into()));
    };
    unexpected(
        format!("{what} is not as expected"),
        compare::difference(std::slice::from_ref(expected), &[got]),
    )
}

impl Performance {
    async fn step(&self, step: &Step) -> Result<(), Setback> {
        match step {
            Step { send: Some(sending), .. } => self.send(sending).await,
            Step { advance: Some(period), .. } if period.0 > LONGEST_ADVANCE => {
                Err(Error::new("a step advances by at most 800 days").into())
            }
            Step { advance: Some(period), .. } => {
                self.stopwatch.run_for(period.0).await;
                Ok(())
            }
            Step { expect: Some(all), .. } => {
                all.iter().try_for_each(|(name, expected)| self.expect(name, expected))
            }
            Step { fail: Some(Shorthand::Short(to)), .. } => self.fail(&Failure {
                to: to.clone(),
                kind: None,
                status: None,
                times: None,
                matching: Pattern::new(),
            }),
            Step { fail: Some(Shorthand::Long(failure)), .. } => self.fail(failure),
            Step { recover: Some(Text { text, span }), .. } => {
                self.cast
                    .other_end(text)
                    .map_err(|error| error.within(*span))?
                    .notes
                    .lock()
                    .rules
                    .iter_mut()
                    .filter(|rule| rule.is_failure)
                    .for_each(|rule| rule.times = Some(0));
                Ok(())
            }
            Step { reply: Some(reply), .. } => {
                self.add_rule(reply, Effect::Reply(reply.clone().into()), false)
            }
            Step { tried: Some(all), .. } => all.iter().try_for_each(|(name, &expected)| {
                let tries = self.cast.other_end(name)?.notes.lock().tries;
                unexpected(
                    format!("the tries at `{name}` number {tries}"),
                    (tries != expected).then(|| format!("expected: {expected}")),
                )
            }),
            Step { status: Some(all), .. } => {
                for (name, expected) in all {
                    has_fields(
                        &format!("the status of `{name}`"),
                        expected,
                        self.status(name).await?,
                    )?;
                }
                Ok(())
            }
            Step { job: Some(expected), .. } => {
                let context = &self.runtime.context;
                let recent =
                    jobs::recent(&context.store, context.clock.now()).await.map_err(Error::new)?;
                has_fields(
                    "the latest job",
                    expected,
                    recent.first().map(|(.., job)| job.progress()).unwrap_or_default(),
                )
            }
            Step { pause: Some(target), .. } => self.set_paused(target, true).await,
            Step { resume: Some(target), .. } => self.set_paused(target, false).await,
            _ => Ok(()),
        }
    }

    async fn send(&self, sending: &Sending) -> Result<(), Setback> {
        let Sending { to, body, raw, file, .. } = sending;
        let source =
            self.cast.find("source", &to.text, |station| self.cast.sources.contains_key(station));
        let (entrance, format) =
            &self.cast.sources[source.map_err(|error| error.within(to.span))?];
        let payload = match (body, raw, file) {
            (None, None, None) => None,
            (Some(body), None, None) if *format == Format::Json => Some(body.to_string().into()),
            (Some(body), None, None) => Some(as_bytes(Some(body))),
            (None, Some(raw), None) => Some(raw.text.clone().into()),
            (None, None, Some(path)) => Some(
                std::fs::read(path)
                    .map_err(|error| Error::new(format!("{}: {error}", path.display())))?
                    .into(),
            ),
            _ => return Err(Error::new("give one of `body`, `raw` and `file`").into()),
        };
        if let Some(unknown) = sending.meta.keys().find(|name| !META.contains(&name.as_str())) {
            return Err(Error::unknown("field of `meta`", unknown, &META).into());
        }
        match entrance {
            Entrance::Http(_) if sending.key.is_some() || !sending.meta.is_empty() => {
                Err(Error::new("a request has no `key` or `meta`")
                    .help("an `http` source takes `headers` and `params`")
                    .into())
            }
            Entrance::Http(source) => post(source, sending, payload.unwrap_or_default()).await,
            Entrance::Other(_) if sending.status.is_some() || !sending.params.is_empty() => {
                Err(Error::new("`status` and `params` are for an `http` source").into())
            }
            Entrance::Other(source) => Ok(source
                .send(sending, payload, self.runtime.context.clock.now())
                .map_err(Error::new)?),
        }
    }

    fn expect(&self, name: &str, expected: &[Pattern]) -> Result<(), Setback> {
        let (witness, found) = (
            &self.cast.witness,
            self.cast.find("sink or stage", name, |station| station.role != Role::Source),
        );
        let got: Vec<Fields> = match (name, found) {
            (DEAD_LETTER, _) => std::mem::take(&mut witness.dead.lock()),
            ("discarded", Err(_)) => std::mem::take(&mut witness.discarded.lock()),
            (_, found) => {
                let station = found?;
                match self.cast.sinks.get(station) {
                    Some(sink) => std::mem::take(&mut sink.notes.lock().got),
                    None => witness.passed.lock().remove(station).unwrap_or_default(),
                }
            }
        };
        let message = match got.len() {
            count if count == expected.len() => format!("`{name}` got something else"),
            1 => format!("`{name}` got 1 message, not {}", expected.len()),
            count => format!("`{name}` got {count} messages, not {}", expected.len()),
        };
        unexpected(message, compare::difference(expected, &got))
    }

    fn fail(&self, Failure { to, kind, status, times, matching }: &Failure) -> Result<(), Setback> {
        let reply = Reply {
            to: to.clone(),
            body: None,
            status: *status,
            headers: [].into(),
            times: *times,
            matching: matching.clone(),
        };
        let effect = match (kind, status) {
            (Some(_), Some(_)) => return Err(Error::new("give either `as` or `status`").into()),
            (None, Some(_)) => Effect::Reply(reply.clone().into()),
            (kind, None) => Effect::Fail(kind.unwrap_or(FailureKind::Unavailable)),
        };
        self.add_rule(&reply, effect, true)
    }

    fn add_rule(
        &self,
        Reply { to, status, times, matching, .. }: &Reply,
        effect: Effect,
        is_failure: bool,
    ) -> Result<(), Setback> {
        let sink = self.cast.other_end(&to.text).map_err(|error| error.within(to.span))?;
        if status.is_some() && !matches!(sink.rehearsal, Rehearsal::Requests | Rehearsal::Runs) {
            return Err(Error::at(to.span, format!("`{}` has no HTTP `status`", to.text))
                .help("make it fail with `as`")
                .into());
        }
        sink.notes.lock().rules.push(Rule {
            effect,
            is_failure,
            matching: matching.clone(),
            times: *times,
            unused: (is_failure && !matching.is_empty()).then_some(to.span),
        });
        Ok(())
    }

    async fn status(&self, name: &str) -> Result<Value, Error> {
        let (station, status) =
            (self.cast.find("source, stage or sink", name, |_| true)?, self.runtime.status().await);
        let mut parts = status
            .pipelines
            .iter()
            .filter(|pipeline| pipeline.name == station.pipeline())
            .flat_map(|pipeline| pipeline.parts());
        let part = parts.find(|(role, part)| *role == station.role && part.name == station.step());
        serde_json::to_value(part.map(|(_, part)| part)).map_err(Error::new)
    }

    async fn set_paused(&self, Text { text, span }: &Text, paused: bool) -> Result<(), Setback> {
        let is_pipeline =
            self.runtime.plan().pipelines.iter().any(|pipeline| pipeline.name == *text);
        let target = if is_pipeline {
            text
        } else {
            &*self.cast.find("target", text, |_| true).map_err(|error| error.within(*span))?.path
        };
        Ok(self
            .runtime
            .set_paused(target, paused)
            .await
            .map_err(|error| Error::at(*span, error))?)
    }

    fn check_for_unanswered(&self) -> Result<(), Setback> {
        self.cast.sinks.iter().try_for_each(|(station, sink)| {
            let asked = sink.notes.lock().unanswered.take();
            let asked = asked
                .map(|fields| fields.get("url").or(fields.get("key")).cloned().unwrap_or_default());
            let advice = asked.map(|asked| {
                format!(
                    "it asked for {asked}; add before this: `- reply: {{ to: {}, body: ... }}`",
                    station.step()
                )
            });
            unexpected(format!("`{}` has no reply", station.path), advice)
        })
    }

    /// A missing message is most often a dead one.
    fn with_hint(&self, mut error: Error) -> Error {
        if let Some((letter, help)) = self.cast.witness.dead.lock().first().zip(error.help.as_mut())
        {
            let [step, cause] = ["step", "error"]
                .map(|name| letter.get(name).and_then(Value::as_str).unwrap_or_default());
            help.push_str(&format!("\nthere was a dead letter at `{step}`: {cause}"));
        }
        error
    }
}

async fn post(source: &Unlisted, sending: &Sending, payload: Bytes) -> Result<(), Setback> {
    let query =
        url::form_urlencoded::Serializer::new(String::new()).extend_pairs(&sending.params).finish();
    let head = sending
        .headers
        .iter()
        .fold(hyper::Request::post(format!("/?{query}")), |head, (name, value)| {
            head.header(name, value)
        });
    let mut request: axum::extract::Request = head.body(payload.into()).map_err(Error::new)?;
    if sending.body.as_ref().is_some_and(|body| !body.is_string()) {
        request
            .headers_mut()
            .entry(CONTENT_TYPE)
            .or_insert(HeaderValue::from_static("application/json"));
    }
    let response = source.receive(request).await;
    let status = response.status();
    let is_expected = sending.status.map_or(status.is_success(), |expected| status == expected);
    let body = axum::body::to_bytes(response.into_body(), usize::MAX).await.unwrap_or_default();
    unexpected(
        format!("`{}` answered {status}", sending.to.text),
        (!is_expected).then(|| String::from_utf8_lossy(&body).into()),
    )
}

//! Streams a sample of the messages that leave some stations.
//!
//! The pipeline only copies messages while there is an allowance, and never waits. The condition runs
//! on the copies, elsewhere. The allowance is renewed when the client has taken the last lines, so a slow
//! client or a slow condition sees fewer messages and holds up none.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicIsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::flow::{Context, Exit, Observation, Observer, Phase};
use crate::message::json::{self, Scanner};
use crate::message::{Message, Station, View};
use crate::runtime::{Runtime, is_within};
use crate::script::{Compiler, Script};
use crate::yaml::{Error, Settings, SourceFile, Span, Text};

const ROUND: Duration = Duration::from_millis(100);
const BYTES_A_ROUND: isize = 512 << 10;
/// The condition gets one part in this many of one core.
const SHARE_OF_A_CORE: u32 = 20;
const DEFAULT_RATE: u32 = 100;
const MAX_RATE: u32 = 10_000;
/// An empty line this often is how a client that has gone is noticed.
const KEEP_ALIVE: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize, clap::Args)]
#[serde(deny_unknown_fields)]
pub struct Request {
    /// `pipeline`, or `pipeline/name` for a source, a stage or a sink
    pub target: String,
    /// Only messages for which this Rhai gives `true`
    #[arg(long, value_name = "RHAI")]
    pub when: Option<String>,
    /// The most messages to show each second [default: 100]
    #[arg(long, value_name = "COUNT")]
    pub rate: Option<std::num::NonZeroU32>,
}

struct Sighting {
    at: Arc<str>,
    outcome: &'static str,
    discarded_as: Option<String>,
    message: Message,
}

#[derive(Serialize)]
struct Line<'a> {
    at: &'a str,
    outcome: &'a str,
    #[serde(rename = "reason", skip_serializing_if = "Option::is_none")]
    discarded_as: Option<&'a str>,
    #[serde(flatten)]
    message: View,
}

#[derive(Default)]
struct Net {
    /// In bytes, and in messages.
    allowance: [AtomicIsize; 2],
    caught: Mutex<Vec<Sighting>>,
}

impl Observer for Net {
    fn see(&self, station: &Station, exit: Exit<'_>, message: &Message) {
        let [bytes, count] = &self.allowance;
        if bytes.load(Relaxed) <= 0 || count.load(Relaxed) <= 0 {
            return;
        }
        bytes.fetch_sub(message.weight().cast_signed(), Relaxed);
        count.fetch_sub(1, Relaxed);
        let (outcome, discarded_as) = match exit {
            Exit::Passed => ("passed", None),
            Exit::Discarded(reason) => ("discarded", Some(reason.to_owned())),
            Exit::Dead => ("dead", None),
        };
        let mut message = message.clone();
        message.detach();
        message.meta.death.take_if(|_| discarded_as.is_some());
        self.caught.lock().push(Sighting {
            at: Arc::clone(&station.path),
            outcome,
            discarded_as,
            message,
        });
    }
}

struct Tap {
    context: Arc<Context>,
    target: String,
    net: Arc<Net>,
    observations: BTreeMap<Station, Observation>,
    condition: Option<Script>,
    rate: f64,
    /// How many more may be shown now.
    credit: f64,
    rest: Duration,
    has_complained: bool,
}

/// A JSON object a line, until the client hangs up or the process stops.
pub fn open(runtime: &Runtime, request: &Request) -> Result<Response, String> {
    let (plan, context) = (runtime.plan(), Arc::clone(&runtime.context));
    if !plan.targets().contains(&request.target.as_str()) {
        return Err(Error::unknown("target", &request.target, &plan.targets()).in_one_line());
    }
    let compile = |(when, plugins): (&String, _)| {
        let (file, settings) =
            (SourceFile { path: "when".into(), text: when.clone() }, Settings::default());
        let compiler = Compiler::new(&file, &settings, plugins);
        let script = compiler
            .expression(&Text { text: when.clone(), span: Span { start: 0, end: when.len() } });
        compiler.take_mistakes().pop().map_or(script, Err).map_err(|error| error.in_one_line())
    };
    let condition = request.when.as_ref().zip(plan.plugins.as_ref()).map(compile).transpose()?;

    let rate = request.rate.map_or(DEFAULT_RATE, |rate| rate.get().min(MAX_RATE)).into();
    let mut tap = Tap {
        context,
        target: request.target.clone(),
        net: Arc::default(),
        observations: BTreeMap::new(),
        condition,
        rate,
        credit: rate,
        rest: ROUND,
        has_complained: false,
    };
    tap.renew_allowance();
    let lines = futures_util::stream::unfold(tap, Tap::next_lines);
    Ok(([(CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(lines)).into_response())
}

impl Tap {
    async fn next_lines(mut self) -> Option<(Result<Vec<u8>, Infallible>, Self)> {
        let (mut lines, mut waited) = (Vec::new(), Duration::ZERO);
        while lines.is_empty() {
            if self.context.signals.borrow().phase != Phase::Running {
                return None;
            }
            tokio::time::sleep(self.rest).await;
            waited += self.rest;
            self.credit = self.rate.min(self.credit + self.rate * self.rest.as_secs_f64());
            let caught = std::mem::take(&mut *self.net.caught.lock());
            self.rest = ROUND;
            if !caught.is_empty() {
                (lines, self) = tokio::task::spawn_blocking(move || (self.describe(caught), self))
                    .await
                    .ok()?;
            }
            self.renew_allowance();
            lines.extend((waited >= KEEP_ALIVE && lines.is_empty()).then_some(b'\n'));
        }
        Some((Ok(lines), self))
    }

    fn renew_allowance(&mut self) {
        // A reload may have added some.
        for (station, counters) in self
            .context
            .all_counters()
            .into_iter()
            .filter(|(station, _)| is_within(&station.path, &self.target))
        {
            self.observations.entry(station).or_insert_with(|| counters.observe(self.net.clone()));
        }
        let wanted = self.credit as isize;
        self.net.allowance[0].store(BYTES_A_ROUND, Relaxed);
        self.net.allowance[1].store(
            if self.condition.is_some() && wanted > 0 { isize::MAX } else { wanted },
            Relaxed,
        );
    }

    fn describe(&mut self, caught: Vec<Sighting>) -> Vec<u8> {
        let (began, mut lines, mut scanner) = (Instant::now(), Vec::new(), Scanner::default());
        for Sighting { at, outcome, discarded_as, mut message } in caught {
            if self.credit < 1.0 || began.elapsed() > ROUND {
                break;
            }
            // First, so that the condition cannot be used to guess at them.
            message.mask_credentials();
            match self
                .condition
                .as_ref()
                .map_or(Ok(true), |condition| condition.holds(&message, &mut scanner))
            {
                Ok(true) => {
                    self.credit -= 1.0;
                    let line = Line {
                        at: &at,
                        outcome,
                        discarded_as: discarded_as.as_deref(),
                        message: message.view(),
                    };
                    json::write(&line, &mut lines);
                }
                Err(stop) if !std::mem::replace(&mut self.has_complained, true) => {
                    let warning = format!(
                        "messages that the condition fails on are left out: {}",
                        stop.into_fault().error
                    );
                    json::write(&serde_json::json!({ "warning": warning }), &mut lines);
                }
                _ => continue,
            }
            lines.push(b'\n');
        }
        self.rest = ROUND.max(began.elapsed() * SHARE_OF_A_CORE);
        lines
    }
}

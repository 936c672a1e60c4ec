//! The outside world of a simulated run: stand-ins for sources and sinks around the real engine.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::Notify;

use crate::clock::{Clock, Time};
use crate::connectors::{Input, SourcePlan, SourceSetup};
use crate::flow::{
    Arrival, Context, Limit, Sent, Sink, SinkDefaults, Source, SourceError, Verdict,
};
use crate::message::{Format, Message, Origin, Settled, Ticket};
use crate::pipeline::{Destination, Files, Plan};
use crate::runtime::Runtime;
use crate::store::Store;
use crate::store::memory::MemoryDisk;
use crate::yaml::{Settings, SourceFile};

pub const START: Time = Time(1_900_000_000_000_000);

/// One message as a sink sees it.
#[derive(Clone, Debug)]
pub struct Attempt {
    pub sink: String,
    pub time: Time,
    pub body: Value,
    pub message: Message,
    pub verdict: Verdict,
}

impl Attempt {
    pub fn id(&self) -> u64 {
        self.body["id"].as_u64().unwrap()
    }
}

type Behaviour = Box<dyn FnMut(&Attempt) -> Verdict + Send>;
type Latency = Box<dyn FnMut(&str, &Value) -> Duration + Send>;

#[derive(Default)]
pub struct Topic {
    /// Each with the time from which it can be read.
    pub records: Vec<(Time, Value)>,
    pub acknowledged: Vec<bool>,
    /// Like Kafka, it repeats everything after the first unacknowledged record.
    pub by_offset: bool,
    /// It ends after its last record, like a file.
    pub finite: bool,
    pub first_read: BTreeMap<u64, Time>,
    pub most_outstanding: usize,
    pub times_opened: usize,
}

pub struct World {
    pub disk: MemoryDisk,
    pub store_limit: u64,
    pub topics: Mutex<BTreeMap<String, Topic>>,
    pub attempts: Mutex<Vec<Attempt>>,
    pub behaviour: Mutex<Behaviour>,
    pub latency: Mutex<Latency>,
    published: Notify,
}

impl World {
    pub fn new(disk: MemoryDisk, store_limit: u64) -> Arc<Self> {
        let (topics, attempts, published) = Default::default();
        let behaviour = Mutex::new(Box::new(|_: &Attempt| Verdict::Delivered) as Behaviour);
        let latency =
            Mutex::new(Box::new(|_: &str, _: &Value| Duration::from_millis(10)) as Latency);
        Arc::new(Self { disk, store_limit, topics, attempts, behaviour, latency, published })
    }

    /// A body's `key` field becomes the message's key.
    pub fn publish(&self, topic: &str, from: Time, body: Value) {
        let mut topics = self.topics.lock();
        let topic = topics.entry(topic.into()).or_default();
        topic.records.push((from, body));
        topic.acknowledged.push(false);
        self.published.notify_waiters();
    }

    pub fn behave(&self, behaviour: impl FnMut(&Attempt) -> Verdict + Send + 'static) {
        *self.behaviour.lock() = Box::new(behaviour);
    }

    pub async fn boot(self: &Arc<Self>, clock: Clock, pipelines: &[(&str, &str)]) -> Arc<Runtime> {
        let store = Store::open(Box::new(self.disk.clone()), self.store_limit).unwrap();
        let runtime = Runtime::new(Context::new(clock, store)).await.unwrap();
        self.reload(&runtime, pipelines);
        runtime
    }

    /// Every `file` source reads the topic of its name, and every sink is a stand-in of its name.
    pub fn reload(self: &Arc<Self>, runtime: &Runtime, pipelines: &[(&str, &str)]) {
        let file = |(name, text): &(&str, &str)| {
            Arc::new(SourceFile { path: format!("{name}.yaml").into(), text: (*text).into() })
        };
        let files = Files { pipelines: pipelines.iter().map(file).collect(), plugins: Vec::new() };
        let clock = runtime.context.clock;
        let mut plan = Plan::compile(&files, &Settings::default(), clock)
            .unwrap_or_else(|e| panic!("{}", e.render(false)));
        for pipeline in &mut plan.pipelines {
            for source in &mut pipeline.sources {
                if let (Input::Source(plan), "file") = (&mut source.input, source.connector) {
                    *plan = Arc::new(Arc::clone(self));
                }
            }
            for spec in pipeline.sinks.iter_mut().chain(&mut pipeline.dead_letter) {
                if let Destination::Sink { sink, .. } = &mut spec.destination {
                    *sink = Arc::new(StandInSink {
                        world: Arc::clone(self),
                        name: spec.station.step().into(),
                        clock,
                    });
                }
            }
        }
        runtime.apply(plan).unwrap();
    }
}

impl SourcePlan for Arc<World> {
    fn open(self: Arc<Self>, setup: SourceSetup) -> Result<Box<dyn Source>, String> {
        let (world, name) = (Arc::clone(&*self), setup.station.step().to_owned());
        world.topics.lock().entry(name.clone()).or_default().times_opened += 1;
        let origin =
            Arc::new(Origin::new(&name, Format::Json, format!("{name}:")).counting("offset"));
        Ok(Box::new(StandInSource {
            world,
            name,
            origin,
            clock: setup.context.clock,
            cursor: None,
            outstanding: 0,
        }))
    }
}

struct StandInSource {
    world: Arc<World>,
    name: String,
    origin: Arc<Origin>,
    clock: Clock,
    cursor: Option<usize>,
    outstanding: usize,
}

impl StandInSource {
    /// `Err` is when to look again; `Ok(None)` is the end.
    fn read(&mut self, limit: Limit) -> Result<Option<Vec<Arrival>>, Option<Time>> {
        let (mut topics, now) = (self.world.topics.lock(), self.clock.now());
        let topic = topics.get_mut(&self.name).unwrap();
        let cursor = self
            .cursor
            .get_or_insert_with(|| topic.acknowledged.iter().take_while(|&&done| done).count());
        let (mut arrivals, mut bytes) = (Vec::new(), 0);
        while let Some((_, body)) = topic.records.get(*cursor).filter(|(from, _)| *from <= now)
            && arrivals.len() < limit.count
            && bytes < limit.bytes
        {
            if topic.by_offset || !topic.acknowledged[*cursor] {
                let position = *cursor as u64;
                let mut message = Message::new(
                    Some(body.to_string().into()),
                    Arc::clone(&self.origin),
                    position,
                    now,
                );
                message.key = body["key"].as_str().map(|key| key.to_owned().into());
                bytes += message.weight();
                topic.first_read.entry(body["id"].as_u64().unwrap_or(0)).or_insert(now);
                arrivals.push(Arrival::new(message, Ticket { stream: 0, position }));
            }
            *cursor += 1;
        }
        self.outstanding += arrivals.len();
        topic.most_outstanding = topic.most_outstanding.max(self.outstanding);
        match topic.records.get(*cursor) {
            _ if !arrivals.is_empty() => Ok(Some(arrivals)),
            None if topic.finite => Ok(None),
            next => Err(next.map(|(from, _)| *from)),
        }
    }
}

#[async_trait]
impl Source for StandInSource {
    async fn next(&mut self, limit: Limit) -> Result<Option<Vec<Arrival>>, SourceError> {
        loop {
            match self.read(limit) {
                Ok(read) => return Ok(read),
                Err(time) => tokio::select! {
                    biased;
                    () = self.clock.reach(time) => {}
                    () = self.world.published.notified() => {}
                },
            }
        }
    }

    async fn settle(&mut self, outcomes: &[Settled]) {
        self.outstanding -= outcomes.len();
        let mut topics = self.world.topics.lock();
        let acknowledged = &mut topics.get_mut(&self.name).unwrap().acknowledged;
        outcomes
            .iter()
            .for_each(|outcome| acknowledged[outcome.ticket.position as usize] |= outcome.safe);
    }
}

struct StandInSink {
    world: Arc<World>,
    name: String,
    clock: Clock,
}

#[async_trait]
impl Sink for StandInSink {
    fn defaults(&self) -> SinkDefaults {
        unreachable!("the policy was compiled for the sink that this one replaces")
    }

    /// The message takes effect first and the answer comes later, as over a network.
    async fn send(&self, batch: &[Message]) -> Sent {
        let mut attempts = Vec::<Attempt>::new();
        for message in batch {
            let body = serde_json::from_slice(message.bytes()).unwrap_or_default();
            let mut attempt = Attempt {
                sink: self.name.clone(),
                time: self.clock.now(),
                body,
                message: message.clone(),
                verdict: Verdict::Unsent,
            };
            if attempts.last().is_none_or(|last| last.verdict.is_final()) {
                attempt.verdict = self.world.behaviour.lock()(&attempt);
            }
            attempts.push(attempt);
        }
        let latency = self.world.latency.lock()(&self.name, &attempts[0].body);
        let rejection =
            attempts.iter().find(|attempt| matches!(attempt.verdict, Verdict::Rejected(_)));
        let sent = match rejection.filter(|_| batch.len() > 1) {
            Some(culprit) => Sent::All(culprit.verdict.clone()),
            None => {
                let verdicts = attempts.iter().map(|attempt| attempt.verdict.clone()).collect();
                self.world.attempts.lock().extend(
                    attempts.into_iter().filter(|attempt| attempt.verdict != Verdict::Unsent),
                );
                Sent::Each(verdicts)
            }
        };
        tokio::time::sleep(latency).await;
        sent
    }
}

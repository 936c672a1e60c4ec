//! The connectors, a file or folder each. They move bytes and classify errors; none has a retry loop
//! or a breaker of its own. To add one, write it and name it in [`CONNECTORS`].

pub mod custom;
mod discard;
mod file;
pub mod http;
#[cfg(feature = "kafka")]
mod kafka;
mod line;
mod link;
#[cfg(feature = "postgres")]
pub mod postgres;
#[cfg(feature = "pubsub")]
mod pubsub;
#[cfg(feature = "pulsar")]
mod pulsar;
#[cfg(feature = "rabbitmq")]
mod rabbitmq;
mod reader_thread;
#[cfg(feature = "redis")]
pub mod redis;
mod schedule;
mod script;
mod signal;
pub mod stdio;
pub mod transfer;

use std::sync::Arc;
use std::sync::OnceLock;

use schemars::{JsonSchema, SchemaGenerator};
use serde::de::DeserializeOwned;

use crate::flow::{Context, Sink, Source, Terminal};
use crate::formats::Reading;
use crate::message::{Origin, Station};
use crate::script::Compiler;
use crate::yaml::Describe;
use crate::yaml::{Error, Node};

const CONNECTORS: &[Connector] = &[
    #[cfg(feature = "kafka")]
    Connector::named("kafka")
        .source::<kafka::KafkaSourceOptions>()
        .sink::<kafka::KafkaSinkOptions>(),
    #[cfg(feature = "rabbitmq")]
    Connector::named("rabbitmq")
        .source::<rabbitmq::RabbitSourceOptions>()
        .sink::<rabbitmq::RabbitSinkOptions>(),
    #[cfg(feature = "pulsar")]
    Connector::named("pulsar")
        .source::<pulsar::PulsarSourceOptions>()
        .sink::<pulsar::PulsarSinkOptions>(),
    #[cfg(feature = "pubsub")]
    Connector::named("pubsub")
        .source::<pubsub::PubSubSourceOptions>()
        .sink::<pubsub::PubSubSinkOptions>(),
    Connector::named("http").source::<http::HttpSourceOptions>().sink::<http::HttpOptions>(),
    Connector::named("file").source::<file::FileSourceOptions>().sink::<file::FileSinkOptions>(),
    Connector::named("watch").source::<transfer::WatchOptions>(),
    Connector::named("upload").sink::<transfer::UploadOptions>(),
    Connector::named("stdin").source::<stdio::StdinOptions>(),
    Connector::named("stdout").sink::<stdio::StdoutOptions>(),
    Connector::named("pipeline")
        .source::<link::LinkSourceOptions>()
        .sink::<link::LinkSinkOptions>(),
    Connector::named("script").sink::<script::ScriptSinkOptions>(),
    Connector::named("schedule").source::<schedule::ScheduleOptions>(),
    #[cfg(feature = "postgres")]
    Connector::named("postgres").sink::<postgres::PostgresOptions>(),
    Connector::named("signal").sink::<signal::SignalOptions>(),
    Connector::named("discard").sink::<discard::DiscardOptions>(),
];

/// Those of a program that uses the library. Set before any pipeline is read.
pub static ADDED: OnceLock<Vec<Connector>> = OnceLock::new();

pub fn all() -> impl Iterator<Item = &'static Connector> {
    ADDED.get().into_iter().flatten().chain(CONNECTORS)
}

/// The connectors that each have a Cargo feature of their name.
pub const OPTIONAL: &[&str] = &["kafka", "postgres", "pubsub", "pulsar", "rabbitmq"];

pub fn missing_feature(name: &str) -> Error {
    Error::new(format!("this build has no `{name}`"))
        .help(format!("build with `--features {name}`"))
}

type CompileSource = fn(&Node, &Compiler<'_>, &Reading) -> Result<Input, Error>;
type CompileSink = fn(&Node, &Compiler<'_>, SinkUse) -> Result<Output, Error>;

pub struct Connector {
    pub name: &'static str,
    pub source: Option<(CompileSource, Describe)>,
    pub sink: Option<(CompileSink, Describe)>,
}

impl Connector {
    const fn named(name: &'static str) -> Self {
        Self { name, source: None, sink: None }
    }

    const fn source<T: SourceOptions>(self) -> Self {
        let compile: CompileSource =
            |node, compiler, reading| compiler.options::<T>(node)?.compile(compiler, reading);
        Self { source: Some((compile, SchemaGenerator::subschema_for::<T>)), ..self }
    }

    const fn sink<T: SinkOptions>(self) -> Self {
        let compile: CompileSink =
            |node, compiler, usage| compiler.options::<T>(node)?.compile(compiler, usage);
        Self { sink: Some((compile, SchemaGenerator::subschema_for::<T>)), ..self }
    }
}

/// The doc comments of the options are what editors and `docs/connectors.md` show.
trait SourceOptions: DeserializeOwned + JsonSchema {
    /// Checks all that can be checked without connecting.
    fn compile(self, compiler: &Compiler<'_>, reading: &Reading) -> Result<Input, Error>;
}

trait SinkOptions: DeserializeOwned + JsonSchema {
    /// Checks all that can be checked without connecting. The sink connects when it is first used.
    fn compile(self, compiler: &Compiler<'_>, usage: SinkUse) -> Result<Output, Error>;
}

#[derive(Clone, Copy)]
pub struct SinkUse {
    /// The user asked for `batch`.
    pub batched: bool,
}

#[derive(Clone)]
pub enum Input {
    Source(Arc<dyn SourcePlan>),
    /// Receives from other pipelines.
    Link,
}

pub enum Output {
    Sink(Arc<dyn Sink>),
    Terminal(Arc<dyn Terminal>),
    /// Sends to the pipeline of this name.
    Link(String),
}

/// A checked source that has not been opened.
pub trait SourcePlan: Send + Sync {
    /// Does what could fail at once, such as taking a port, and reads nothing yet. A reload opens all
    /// of its new sources before it changes anything.
    fn open(self: Arc<Self>, setup: SourceSetup) -> Result<Box<dyn Source>, String>;

    /// The places that it reads from, as its connector's sink would name them.
    fn endpoints(&self) -> Vec<String> {
        Vec::new()
    }

    fn reads(&self, endpoint: &str) -> bool {
        self.endpoints().iter().any(|own| own == endpoint)
    }

    /// Whether no other source may have the same endpoints.
    fn is_exclusive(&self) -> bool {
        false
    }

    /// Whether a caller waits for the acknowledgement, which must then not depend on a sink.
    fn needs_inbox(&self) -> bool {
        false
    }

    /// Whether it stores uploads for an [`Unpacker`](crate::flow::Unpacker) to read.
    fn takes_jobs(&self) -> bool {
        false
    }

    /// Whether it comes to an end by itself.
    fn is_finite(&self) -> bool {
        false
    }

    /// For `humpyard test`.
    fn as_http(self: Arc<Self>) -> Option<Arc<http::HttpPlan>> {
        None
    }

    /// Whether it cuts its input into records itself, as opposed to receiving whole messages.
    fn reads_streams(&self) -> bool {
        false
    }
}

#[derive(Clone)]
pub struct SourceSetup {
    pub station: Station,
    pub reading: Reading,
    pub context: Arc<Context>,
    pub listeners: Arc<http::Listeners>,
}

impl SourceSetup {
    fn origin(&self, identity: impl Into<compact_str::CompactString>) -> Origin {
        Origin::new(self.station.step(), self.reading.format.of_records(), identity)
    }
}

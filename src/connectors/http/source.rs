//! The `http` source.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::sync::oneshot;

use super::listener::{self, Listener};
use super::receive::{Caller, Door, Keeper};
use super::server::Address;
use crate::connectors::{Input, SourceOptions, SourcePlan, SourceSetup};
use crate::flow::{Arrival, Limit, Source, SourceError};
use crate::formats::Reading;
use crate::message::{Settled, Ticket};
use crate::script::{Compiler, Script, ScriptOptions};
use crate::secret::Secret;
use crate::units::{MIB, Size};
use crate::yaml::Error;

/// Takes each request as a message. Sources can share a port. It speaks plain HTTP/1.1; put a proxy in
/// front for TLS.
///
/// | Answer | When |
/// |---|---|
/// | 200 `{"id": ...}` | The message is safe: delivered, discarded or stored. It waits at most 25 ms for a sink |
/// | 401 | No `Authorization: Bearer` with the `token`, or `verify` did not give `true` |
/// | 405 | Not `POST`, `PUT`, `PATCH`, or a `GET` with a query |
/// | 408, 413, 415 | The body is too slow, too large, or compressed |
/// | 503, with `Retry-After` | Paused, stopping, or the store or a stage's `capacity` is full |
///
/// Query and form fields are in `meta.params`. Header names are in lower case. Hop-by-hop headers are
/// dropped, and so are credentials, which only `verify` sees: names that end in `authorization`, `cookie`,
/// `token`, `secret`, `password` or `api-key`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct HttpSourceOptions {
    /// `HOST:PORT`. Off loopback, `token`, `verify` or `public` is needed.
    listen: Address,
    /// Default: `/`.
    #[serde(default)]
    path: String,
    /// Callers must send `Authorization: Bearer` with this.
    token: Option<Secret>,
    /// Rhai that must give `true`, as for a signature. It alone sees credential headers.
    verify: Option<ScriptOptions>,
    /// Lets anyone on the network send. Default: `false`.
    #[serde(default)]
    public: bool,
    /// Takes each request's body, or its multipart file, as a job: it answers 202 once that is stored,
    /// makes a message of each record, and reports on them at `/jobs/ID`. Default: `false`.
    #[serde(default)]
    jobs: bool,
    /// The largest upload for a job. With `verify`, which reads it whole, `max_size` applies too.
    /// Default: 1GiB.
    max_upload: Option<Size>,
}

pub struct HttpPlan {
    listen: Address,
    path: String,
    pub(super) token: Option<Secret>,
    pub(super) verify: Option<Script>,
    pub(super) takes_jobs: bool,
    pub(super) max_upload: usize,
}

impl SourceOptions for HttpSourceOptions {
    fn compile(self, compiler: &Compiler<'_>, _: &Reading) -> Result<Input, Error> {
        let is_guarded = self.token.is_some() || self.verify.is_some();
        if !(self.listen.0.ip().is_loopback() || is_guarded || self.public) {
            return Err(Error::new("anyone on the network could send to this source")
                .help("give it a `token` or a `verify`, or say `public: true`"));
        }
        Ok(Input::Source(Arc::new(HttpPlan {
            listen: self.listen,
            path: listener::normalize(&self.path),
            token: self.token,
            takes_jobs: self.jobs,
            max_upload: self.max_upload.map_or(1024 * MIB, |size| size.0),
            verify: self.verify.map(|verify| compiler.script(verify, None)).transpose()?,
        })))
    }
}

impl HttpPlan {
    pub(super) fn source(
        self: Arc<Self>,
        door: Arc<Door>,
        listener: Option<Arc<Listener>>,
        setup: SourceSetup,
    ) -> Box<dyn Source> {
        let keeper = Arc::new(Keeper { plan: self, setup });
        Box::new(HttpSource { keeper, listener, door, unanswered: HashMap::new(), taken: 0 })
    }
}

impl SourcePlan for HttpPlan {
    fn open(self: Arc<Self>, setup: SourceSetup) -> Result<Box<dyn Source>, String> {
        let listener = setup.listeners.listen(self.listen.0, &setup.context)?;
        let door = listener.door(&self.path);
        Ok(self.source(door, Some(listener), setup))
    }

    fn as_http(self: Arc<Self>) -> Option<Arc<Self>> {
        Some(self)
    }

    fn endpoints(&self) -> Vec<String> {
        vec![super::endpoint(self.listen.0.port(), &self.path)]
    }

    fn is_exclusive(&self) -> bool {
        true
    }

    fn takes_jobs(&self) -> bool {
        self.takes_jobs
    }

    fn needs_inbox(&self) -> bool {
        true
    }
}

struct HttpSource {
    keeper: Arc<Keeper>,
    listener: Option<Arc<Listener>>,
    door: Arc<Door>,
    unanswered: HashMap<u64, oneshot::Sender<()>>,
    taken: u64,
}

#[async_trait]
impl Source for HttpSource {
    fn start(&mut self) {
        self.door.keeper.store(Some(Arc::clone(&self.keeper)));
        let Keeper { plan, setup } = &*self.keeper;
        if let Some(listener) = &self.listener {
            tracing::info!(source = %setup.station.path, url = format!("http://{}{}", listener.address, plan.path), "listening");
        }
    }

    async fn next(&mut self, limit: Limit) -> Result<Option<Vec<Arrival>>, SourceError> {
        loop {
            let knock = self.door.knocked.notified();
            let (mut arrivals, mut bytes) = (Vec::new(), 0);
            while arrivals.len() < limit.count && bytes < limit.bytes {
                let Some(Caller { message, safe }) = self.door.waiting.lock().pop_front() else {
                    break;
                };
                bytes += message.weight();
                self.taken += 1;
                self.unanswered.insert(self.taken, safe);
                arrivals.push(Arrival::new(message, Ticket { stream: 0, position: self.taken }));
            }
            if !arrivals.is_empty() {
                return Ok(Some(arrivals));
            }
            knock.await;
        }
    }

    async fn settle(&mut self, outcomes: &[Settled]) {
        for outcome in outcomes {
            if let Some(caller) =
                self.unanswered.remove(&outcome.ticket.position).filter(|_| outcome.safe)
            {
                _ = caller.send(());
            }
        }
    }

    async fn set_paused(&mut self, paused: bool) {
        self.door.paused.store(paused, Ordering::Relaxed);
    }
}

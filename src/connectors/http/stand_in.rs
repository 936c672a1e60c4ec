//! HTTP without a network, for `humpyard test`. All else is the real thing: templates, `status`,
//! `verify` and jobs.

use std::sync::Arc;

use axum::response::IntoResponse;
use bytes::Bytes;

use super::receive::Door;
use super::source::HttpPlan;
use crate::connectors::{SourcePlan, SourceSetup};
use crate::flow::{Source, Verdict};

pub type Server =
    Arc<dyn Fn(&reqwest::Request) -> Result<hyper::Response<Bytes>, Verdict> + Send + Sync>;

tokio::task_local! {
    /// Where it is set, it answers every request.
    pub static SERVER: Option<Server>;
}

pub fn server() -> Option<Server> {
    SERVER.try_get().ok().flatten()
}

/// An `http` source that has no port.
pub struct Unlisted {
    plan: Arc<HttpPlan>,
    door: Arc<Door>,
}

impl Unlisted {
    pub fn new(plan: Arc<HttpPlan>) -> Self {
        Self { plan, door: Arc::default() }
    }

    /// The request gets the source's `token`, unless it has an `Authorization` of its own.
    pub async fn receive(&self, mut request: axum::extract::Request) -> axum::response::Response {
        if let Some(bearer) = self
            .plan
            .token
            .as_ref()
            .and_then(|token| format!("Bearer {}", token.expose()).parse().ok())
        {
            request.headers_mut().entry(hyper::header::AUTHORIZATION).or_insert(bearer);
        }
        self.door.receive(request).await.into_response()
    }
}

impl SourcePlan for Unlisted {
    fn open(self: Arc<Self>, setup: SourceSetup) -> Result<Box<dyn Source>, String> {
        Ok(Arc::clone(&self.plan).source(Arc::clone(&self.door), None, setup))
    }

    fn takes_jobs(&self) -> bool {
        self.plan.takes_jobs()
    }

    fn needs_inbox(&self) -> bool {
        self.plan.needs_inbox()
    }
}

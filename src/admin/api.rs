//! The routes under `/api`.

use std::sync::Arc;

use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use axum::response::Response;
use axum::routing::{get, post};
use axum::{Json, Router};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Shared;
use super::stored::{self, Action, Done, Page, Selector, Shelf};
use super::{history, overview, tap};
use crate::connectors::http::server::Refusal;
use crate::flow::jobs;
use crate::runtime::status::Status;

type Reply<T> = Result<Json<T>, Refusal>;

pub fn routes() -> Router<Arc<Shared>> {
    Router::new()
        .route("/status", get(status))
        .route("/pause", post(async |state, target| set_paused(state, target, true).await))
        .route("/resume", post(async |state, target| set_paused(state, target, false).await))
        .route("/history", get(history))
        .route("/overview", get(overview))
        .route("/jobs", get(recent_jobs))
        .route("/tap", post(tap))
        .route("/{shelf}", get(list))
        .route("/{shelf}/{action}", post(act))
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Target {
    pub target: String,
}

#[derive(Serialize, Deserialize)]
pub struct Listing {
    /// The `next` of the page before.
    pub after: Option<String>,
    pub limit: Option<usize>,
}

async fn status(State(shared): State<Arc<Shared>>) -> Reply<Status> {
    Ok(Json(shared.runtime()?.status().await))
}

#[derive(Deserialize)]
struct OfPipeline {
    pipeline: String,
}

async fn history(
    State(shared): State<Arc<Shared>>,
    Query(of): Query<OfPipeline>,
) -> Json<Vec<history::Sample>> {
    Json(shared.history.of(&of.pipeline))
}

async fn overview(
    State(shared): State<Arc<Shared>>,
    Query(selector): Query<Selector>,
) -> Reply<overview::Overview> {
    overview::of_held(&shared.runtime()?.context, &selector).await.map(Json).map_err(Refusal::busy)
}

async fn recent_jobs(State(shared): State<Arc<Shared>>) -> Reply<Vec<Value>> {
    let context = &shared.runtime()?.context;
    let describe = |(id, created, job): (u128, crate::clock::Time, jobs::Job)| {
        let mut progress = job.progress();
        (progress["job"], progress["source"]) = (format!("{id:032x}").into(), job.source.into());
        progress["created"] = created.to_string().into();
        progress
    };
    let recent = jobs::recent(&context.store, context.clock.now()).await.map_err(Refusal::busy)?;
    Ok(Json(recent.into_iter().map(describe).collect()))
}

async fn tap(
    State(shared): State<Arc<Shared>>,
    Json(request): Json<tap::Request>,
) -> Result<Response, Refusal> {
    tap::open(shared.runtime()?, &request).map_err(bad_request)
}

async fn set_paused(
    State(shared): State<Arc<Shared>>,
    Json(target): Json<Target>,
    paused: bool,
) -> Reply<Target> {
    shared.runtime()?.set_paused(&target.target, paused).await.map_err(bad_request)?;
    Ok(Json(target))
}

async fn list(
    State(shared): State<Arc<Shared>>,
    Path(shelf): Path<Shelf>,
    Query(selector): Query<Selector>,
    Query(listing): Query<Listing>,
) -> Reply<Page> {
    stored::list(&shared.runtime()?.context.store, shelf, &selector, &listing)
        .await
        .map(Json)
        .map_err(bad_request)
}

async fn act(
    State(shared): State<Arc<Shared>>,
    Path((shelf, action)): Path<(Shelf, Action)>,
    Json(selector): Json<Selector>,
) -> Reply<Done> {
    let runtime = Arc::clone(shared.runtime()?);
    if action.shelf() != shelf {
        return Err(Refusal::new(StatusCode::NOT_FOUND, "no such action"));
    }
    let plan = runtime.plan();
    if let Some(to) = selector.to.as_deref().filter(|&to| plan.paths().all(|path| path != to)) {
        return Err(bad_request(
            crate::yaml::Error::unknown("source, stage or sink", to, &Vec::from_iter(plan.paths()))
                .in_one_line(),
        ));
    }
    // On a task of its own: a client that hangs up must not leave entries leased.
    let work = tokio::spawn(async move {
        stored::act(&runtime.context, action, &selector, || runtime.notice_store_edit()).await
    });
    work.await.map_err(Refusal::busy)?.map(Json).map_err(bad_request)
}

fn bad_request(error: impl std::fmt::Display) -> Refusal {
    Refusal::new(StatusCode::BAD_REQUEST, error)
}

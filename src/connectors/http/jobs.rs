//! Takes uploads as jobs, and answers for them under `/jobs/`.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, TryStreamExt, stream};

use super::body;
use super::receive::Keeper;
use super::server::{Refusal, check_token};
use crate::flow::jobs::{self, Job};
use crate::flow::upload::Upload;
use crate::flow::{Context, Phase};
use crate::message::json;
use crate::units::MIB;

/// What an upload in progress takes, whatever its size.
const UPLOAD_MEMORY: usize = 3 * MIB;
/// The fields of a form travel with every record.
const MAX_FIELDS: usize = 64 << 10;
const EVENT_EVERY: Duration = Duration::from_millis(200);
const PAGES_A_READ: usize = 64;

pub type Params = BTreeMap<String, String>;

/// Stores the whole body, or the file of a multipart form, whose other fields go to `params`.
pub async fn store_upload(
    keeper: &Keeper,
    head: &Parts,
    body: Body,
    params: &mut Params,
) -> Result<Upload, Refusal> {
    let (store, _memory) = (&keeper.setup.context.store, body::reserve(UPLOAD_MEMORY)?);
    let mut upload = Upload::new(store);
    let mut chunks = body::chunks(body, ("max_upload", keeper.plan.max_upload)).boxed();
    let content_type = head.headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok());
    let Some(boundary) = content_type.and_then(|kind| multer::parse_boundary(kind).ok()) else {
        while let Some(chunk) = chunks.try_next().await? {
            write(&mut upload, &chunk).await?;
        }
        return Ok(upload);
    };
    let (mut form, mut files, mut field_bytes) = (multer::Multipart::new(chunks, boundary), 0, 0);
    while let Some(mut field) = form.next_field().await.map_err(unreadable)? {
        let (name, is_file, mut value) =
            (field.name().unwrap_or_default().to_owned(), field.file_name().is_some(), Vec::new());
        files += usize::from(is_file);
        field_bytes += name.len() + 1;
        while let Some(chunk) = field
            .chunk()
            .await
            .map_err(unreadable)?
            .filter(|_| field_bytes <= MAX_FIELDS && files <= 1)
        {
            if is_file {
                write(&mut upload, &chunk).await?;
            } else {
                field_bytes += chunk.len();
                value.extend_from_slice(&chunk);
            }
        }
        if field_bytes > MAX_FIELDS {
            return Err(Refusal::new(
                StatusCode::PAYLOAD_TOO_LARGE,
                "the form's fields, other than its file, are over 64 KiB",
            ));
        } else if files > 1 {
            break;
        } else if !is_file {
            let not_text = |_| {
                Refusal::new(StatusCode::BAD_REQUEST, format!("the field `{name}` is not UTF-8"))
            };
            params.insert(name.clone(), String::from_utf8(value).map_err(not_text)?);
        }
    }
    if files == 1 {
        Ok(upload)
    } else {
        Err(Refusal::new(StatusCode::BAD_REQUEST, "the form must have exactly one file"))
    }
}

async fn write(upload: &mut Upload, chunk: &[u8]) -> Result<(), Refusal> {
    if upload.has_space() {
        upload.write(chunk).await.map_err(Refusal::busy)
    } else {
        Err(Refusal::busy("the store is full"))
    }
}

fn unreadable(error: multer::Error) -> Refusal {
    match error {
        multer::Error::StreamReadFailed(cause) => cause
            .downcast()
            .map_or_else(|other| Refusal::new(StatusCode::BAD_REQUEST, other), |own| *own),
        other => Refusal::new(StatusCode::BAD_REQUEST, format!("the form cannot be read: {other}")),
    }
}

pub fn accepted(id: u128) -> Response {
    let id = format!("{id:032x}");
    (
        StatusCode::ACCEPTED,
        [(header::LOCATION, format!("/jobs/{id}"))],
        axum::Json(serde_json::json!({ "job": id })),
    )
        .into_response()
}

/// `path` is what follows `/jobs/`. `keepers` are the port's sources that take jobs.
pub async fn answer(
    keepers: &[Arc<Keeper>],
    path: &str,
    head: &Parts,
) -> Result<Response, Refusal> {
    let not_found = || Refusal::new(StatusCode::NOT_FOUND, "no such job");
    let verdicts = keepers
        .iter()
        .map(|keeper| check_token(keeper.plan.token.as_ref(), &head.headers).map(|()| keeper));
    let (allowed, refused): (Vec<_>, Vec<_>) = verdicts.partition(Result::is_ok);
    let allowed: Vec<_> = allowed.into_iter().flatten().collect();
    let Some(context) = allowed.first().map(|keeper| Arc::clone(&keeper.setup.context)) else {
        return Err(refused.into_iter().find_map(Result::err).unwrap_or_else(not_found));
    };
    let (id, part) = path.split_once('/').unwrap_or((path, ""));
    let id = u128::from_str_radix(id, 16).map_err(|_| not_found())?;
    let job = find(&context, id)
        .await?
        .filter(|job| allowed.iter().any(|keeper| *keeper.setup.station.path == job.source));
    let job = job.ok_or_else(not_found)?;
    let wants_events = head
        .headers
        .get(header::ACCEPT)
        .is_some_and(|accept| accept.as_bytes().starts_with(b"text/event-stream"));
    match part {
        "" if !wants_events => Ok(axum::Json(job.progress()).into_response()),
        "" | "events" => Ok(events(context, id)),
        "failures" => Ok(failures(context, id, &job)),
        _ => Err(not_found()),
    }
}

async fn find(context: &Context, id: u128) -> Result<Option<Job>, Refusal> {
    jobs::find(&context.store, id, context.clock.now()).await.map_err(Refusal::busy)
}

/// An event for each change, up to the one that says `done`.
fn events(context: Arc<Context>, id: u128) -> Response {
    let changes = stream::unfold((context, None::<Job>), move |(context, last)| async move {
        while !last.as_ref().is_some_and(Job::is_done)
            && context.signals.borrow().phase == Phase::Running
        {
            if last.is_some() {
                tokio::time::sleep(EVENT_EVERY).await;
            }
            let job = find(&context, id).await.ok()??;
            if last.as_ref() != Some(&job) {
                return Some((
                    Ok::<_, Infallible>(Event::default().data(job.progress().to_string())),
                    (context, Some(job)),
                ));
            }
        }
        None
    });
    Sse::new(changes).keep_alive(KeepAlive::new()).into_response()
}

/// A JSON array, streamed.
fn failures(context: Arc<Context>, id: u128, job: &Job) -> Response {
    let read = move |pages| {
        let context = Arc::clone(&context);
        async move { jobs::failures(&context.store, id, pages, context.clock.now()).await }
    };
    let mut is_first = true;
    let items = stream::iter(job.pages()).chunks(PAGES_A_READ).then(read).map_ok(move |failures| {
        let mut text = Vec::new();
        for failure in failures {
            text.extend_from_slice(if std::mem::take(&mut is_first) { b"\n" } else { b",\n" });
            json::write(&failure, &mut text);
        }
        text
    });
    let array =
        stream::iter([Ok(b"[".to_vec())]).chain(items).chain(stream::iter([Ok(b"\n]\n".to_vec())]));
    ([(header::CONTENT_TYPE, "application/json")], Body::from_stream(array)).into_response()
}

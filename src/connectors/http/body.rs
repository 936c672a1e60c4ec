//! A request's body, within limits of size, speed and memory.

use std::time::Duration;

use axum::body::Body;
use axum::http::StatusCode;
use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use http_body_util::BodyExt;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{Instant, timeout_at};

use super::server::Refusal;
use crate::units::{KIB, MIB, display_size};

/// A body has this long, and a second more for each [`MIN_BYTES_A_SECOND`] that arrives.
const TIMEOUT: Duration = Duration::from_secs(10);
const MIN_BYTES_A_SECOND: f64 = 16.0 * KIB as f64;
const MEMORY: usize = 64 * MIB;

/// Shared by all sources. A body counts for at most half, so that one of any allowed size fits.
static BUDGET: Semaphore = Semaphore::const_new(MEMORY);

/// `option` names the limit, for the refusal.
pub fn chunks(
    body: Body,
    (option, limit): (&'static str, usize),
) -> impl Stream<Item = Result<Bytes, Refusal>> + Send {
    let started = Instant::now();
    futures_util::stream::try_unfold((body, 0), move |(mut body, received)| async move {
        let too_large = || {
            Refusal::new(
                StatusCode::PAYLOAD_TOO_LARGE,
                format!("the body is over the source's `{option}` of {}", display_size(limit)),
            )
        };
        if hyper::body::Body::size_hint(&body).lower() > (limit - received) as u64 {
            return Err(too_large());
        }
        let deadline =
            started + TIMEOUT + Duration::from_secs_f64(received as f64 / MIN_BYTES_A_SECOND);
        match timeout_at(deadline, body.frame()).await {
            Ok(Some(Ok(frame))) => {
                let chunk = frame.into_data().unwrap_or_default();
                let received = Some(received + chunk.len())
                    .filter(|&received| received <= limit)
                    .ok_or_else(too_large)?;
                Ok(Some((chunk, (body, received))))
            }
            Ok(Some(Err(_))) => Err(Refusal::new(StatusCode::BAD_REQUEST, "the body broke off")),
            Ok(None) => Ok(None),
            Err(_) => {
                Err(Refusal::new(StatusCode::REQUEST_TIMEOUT, "the body is arriving too slowly"))
            }
        }
    })
}

/// The permit stands for the memory, for as long as the caller keeps the body.
pub async fn read_whole(
    body: Body,
    max_size: usize,
) -> Result<(Bytes, SemaphorePermit<'static>), Refusal> {
    let (mut chunks, mut payload, mut memory) =
        (std::pin::pin!(chunks(body, ("max_size", max_size))), Vec::new(), reserve(0)?);
    while let Some(chunk) = chunks.try_next().await? {
        memory.merge(reserve(chunk.len().min((MEMORY / 2).saturating_sub(payload.len())))?);
        payload.extend_from_slice(&chunk);
    }
    Ok((payload.into(), memory))
}

pub fn reserve(bytes: usize) -> Result<SemaphorePermit<'static>, Refusal> {
    BUDGET
        .try_acquire_many(bytes as u32)
        .map_err(|_| Refusal::busy("too many large requests at once"))
}

//! Keeps other people's web pages and other machines away from the admin address.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;

use super::Shared;
use crate::connectors::http::server::{Refusal, check_token};

pub async fn token(
    State(shared): State<Arc<Shared>>,
    request: Request,
    next: Next,
) -> Result<Response, Refusal> {
    check_token(shared.token.as_ref(), request.headers())?;
    Ok(next.run(request).await)
}

pub async fn host_and_origin(
    State(shared): State<Arc<Shared>>,
    request: Request,
    next: Next,
) -> Result<Response, Refusal> {
    check_host_and_origin(request.headers(), shared.is_loopback)?;
    let mut response = next.run(request).await;
    response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
        .headers_mut()
        .insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    Ok(response)
}

fn check_host_and_origin(headers: &HeaderMap, is_loopback: bool) -> Result<(), Refusal> {
    let text = |name| headers.get(name).map(|value| value.to_str().unwrap_or_default());
    let host = text(header::HOST).unwrap_or_default();
    // A page can point a name of its own at loopback, but it cannot send an address or `localhost`.
    // Off loopback the token does this job, and any name may lead here.
    if is_loopback && !host.parse().is_ok_and(|host| is_this_machine(&host)) {
        return Err(Refusal::new(
            StatusCode::FORBIDDEN,
            "the Host header must be localhost or a loopback address",
        ));
    }
    if text(header::ORIGIN)
        .is_some_and(|origin| origin.split_once("://").is_none_or(|(_, from)| from != host))
    {
        return Err(Refusal::new(StatusCode::FORBIDDEN, "requests from other origins are refused"));
    }
    Ok(())
}

fn is_this_machine(authority: &Authority) -> bool {
    let host = authority.host().trim_matches(['[', ']']);
    host.eq_ignore_ascii_case("localhost")
        || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

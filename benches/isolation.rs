//! `pipelines/webhooks`: the healthy tenants' rate with and without a million events parked for one that
//! is down. Two processes take turns, so that both see the same machine.

use std::time::Instant;

use aws_lc_rs::hmac;
use serde_json::json;

use crate::measure::median;
use crate::support::process::memory;
use crate::support::{Humpyard, Project, Service, client, until};

const TENANTS: u64 = 20;
const SENDERS: u64 = 40;
const EVENTS: u64 = 20_000;
const ROUNDS: usize = 7;
const PARKED_A_STEP: u64 = 250_000;

fn event(tenant: &str, id: u64) -> String {
    json!({ "tenant": tenant, "id": id, "data": format!("{:0250x}", fastrand::u128(..)) })
        .to_string()
}

/// The shipped pipeline, with a file as a second source, to park the million quickly.
fn project(healthy: &Service, down: &Service) -> Project {
    let project = Project::shipped("webhooks")
        .env("WEBHOOKS_LISTEN", "127.0.0.1:0")
        .env("WEBHOOKS_SECRET", "s");
    let rows: String =
        (0..TENANTS).map(|tenant| format!("t{tenant},{},s\n", healthy.url())).collect();
    project.write(
        "pipelines/webhooks/tenants.csv",
        format!("tenant,url,secret\n{rows}down,{},s\n", down.url()),
    );
    project.edit(
        "pipelines/webhooks/webhooks.yaml",
        "sources:\n",
        "sources:\n  bulk: { file: { path: bulk.jsonl, follow: true } }\n",
    );
    project
}

/// Events a second, from the first sent to the last delivered. With `down_too`, that tenant goes on
/// getting its share.
async fn healthy_rate(process: &Humpyard, healthy: &Service, down_too: bool) -> f64 {
    let (began, before, url) = (Instant::now(), healthy.count(), process.url("webhooks/events"));
    let (http, key) = (client(), hmac::Key::new(hmac::HMAC_SHA256, b"s"));
    let sender = async |number: u64| {
        for id in (number * EVENTS / SENDERS..).take((EVENTS / SENDERS) as usize) {
            let extra = (down_too && id % TENANTS == 0).then(|| "down".to_owned());
            for body in [format!("t{}", id % TENANTS)]
                .into_iter()
                .chain(extra)
                .map(|tenant| event(&tenant, id))
            {
                let signature =
                    format!("sha256={}", hex::encode(hmac::sign(&key, body.as_bytes())));
                assert_eq!(
                    http.post(&url)
                        .header("x-signature", signature)
                        .body(body)
                        .send()
                        .await
                        .unwrap()
                        .status(),
                    200
                );
            }
        }
    };
    futures_util::future::join_all((0..SENDERS).map(sender)).await;
    until("all are delivered", async || healthy.count() == before + EVENTS as usize).await;
    EVENTS as f64 / began.elapsed().as_secs_f64()
}

pub async fn run() {
    println!(
        "isolation: {TENANTS} healthy tenants, median of {ROUNDS} alternating runs of {EVENTS} events"
    );
    let (healthy, mut down) = (Service::ok(), Service::ok());
    down.go_down().await;
    let projects = [project(&healthy, &down), project(&healthy, &down)];
    let (calm, burdened) = (projects[0].start().await, projects[1].start().await);
    for step in 1..=4 {
        projects[1].append(
            "bulk.jsonl",
            &(0..PARKED_A_STEP).map(|id| event("down", id) + "\n").collect::<String>(),
        );
        burdened.shows("webhooks/tenants", "held", step * PARKED_A_STEP).await;
        let now = memory(burdened.child.id().unwrap(), "VmRSS").unwrap();
        println!(
            "  {:7} parked: {now} MiB now, {} MiB at most",
            step * PARKED_A_STEP,
            burdened.peak_memory()
        );
    }
    let mut rates = [Vec::new(), Vec::new()];
    for _ in 0..ROUNDS {
        rates[0].push(healthy_rate(&calm, &healthy, false).await);
        rates[1].push(healthy_rate(&burdened, &healthy, true).await);
    }
    let [without, with] = rates.map(median);
    println!(
        "  {without:.0} a second with none down, {with:.0} with one: {:.0}%",
        100.0 * with / without
    );
}

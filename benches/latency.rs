//! HTTP to HTTP at a steady rate: the time from a request's start to its arrival at the far end.

use std::time::{Duration, Instant};

use serde_json::json;

use crate::ends::End;
use crate::measure::{median, percentile, promptly};
use crate::race::Contender;
use crate::support::{Project, client};

const ROUNDS: usize = 3;
const REQUESTS: usize = 4000;
const WARM_UP: usize = 20_000;

fn contenders(from: &str, to: &str) -> [Contender; 5] {
    [
        Contender::humpyard(format!(
            "sources: {{ in: {{ http: {{ listen: '{from}' }} }} }}\nsinks: {{ out: {{ http: {{ url: '{to}' }} }} }}"
        )),
        Contender::bare(&["http-http", from, to]),
        Contender::mq_bridge(
            json!({ "input": { "http": { "url": from } }, "output": { "http": { "url": to } } }),
            (1, 16),
        ),
        Contender::benthos(json!({
            "input": { "http_server": { "address": from, "path": "/" } },
            "output": { "http_client": { "url": to, "verb": "POST", "max_in_flight": 16 } },
        })),
        Contender::camel(&["http-http", from, to]),
    ]
}

pub async fn run() {
    println!(
        "latency: 1,000 requests a second, median of {ROUNDS} runs of {REQUESTS}; milliseconds"
    );
    let (project, to) = (Project::new(), End::server().await);
    let direct = percentiles(to.name(), &to).await;
    println!("  {:12} p50 {:.3}  p99 {:.3}", "no proxy", direct[0], direct[1]);
    let from = End::callers();
    for contender in contenders(from.name(), to.name()).into_iter().filter(Contender::takes_part) {
        let mut child = contender.command(&project).await.spawn().unwrap();
        from.feed(&vec!["{}"; WARM_UP]).await;
        promptly(async || to.count().await == WARM_UP).await;
        to.contents().await;
        let [p50, p99] = percentiles(&format!("http://{}/", from.name()), &to).await;
        println!(
            "  {:12} p50 {p50:.3}  p99 {p99:.3}  added at p99 {:.3}",
            contender.name,
            p99 - direct[1]
        );
        child.kill().await.unwrap();
    }
}

/// Requests start on time, whether or not the earlier ones have been answered.
async fn percentiles(url: &str, to: &End) -> [f64; 2] {
    let (End::Server(_, received), http, mut runs) = (to, client(), Vec::new()) else {
        panic!("not a server")
    };
    for _ in 0..ROUNDS {
        let (mut ticks, mut starts) = (tokio::time::interval(Duration::from_millis(1)), Vec::new());
        for number in 0..REQUESTS {
            ticks.tick().await;
            starts.push(Instant::now());
            let sending = http.post(url).body(number.to_string()).send();
            tokio::spawn(async {
                sending.await.unwrap().error_for_status().unwrap().bytes().await
            });
        }
        promptly(async || to.count().await == REQUESTS).await;
        let took = |(time, body): (Instant, axum::body::Bytes)| {
            (time - starts[serde_json::from_slice::<usize>(&body).unwrap()]).as_secs_f64() * 1000.0
        };
        let mut times = Vec::from_iter(received.lock().drain(..).map(took));
        runs.push([0.5, 0.99].map(|share| percentile(&mut times, share)));
    }
    [0, 1].map(|column| median(runs.iter().map(|run| run[column])))
}

use serde_json::json;

use super::*;
use crate::runtime::status::State;

fn sink(options: &str) -> String {
    format!("sinks: {{ out: {{ script: '0', {options} }} }}")
}

fn down_for(rig: &Rig, seconds: u64, verdict: Verdict) {
    rig.world.behave(move |attempt| {
        if attempt.time.since(START).as_secs() < seconds {
            verdict.clone()
        } else {
            Verdict::Delivered
        }
    });
}

#[tokio::test(start_paused = true)]
async fn a_failing_message_follows_its_levels_then_dies_and_holds_up_nobody() {
    let rig = Rig::new(&sink("concurrency: 1, retry: { levels: [1s, 5s, 10m] }")).await;
    rig.world.behave(
        |attempt| if attempt.id() == 0 { Verdict::failed("500") } else { Verdict::Delivered },
    );
    rig.send(ids(0..3));
    pass("500ms").await;
    assert_eq!((rig.delivered("out"), rig.acknowledged()), (vec![1, 2], 3));
    pass("1h").await;
    assert_eq!(rig.seconds("out"), [0, 0, 0, 1, 6, 606]);
    let letter = &rig.list(Shelf::Dead).await[0];
    assert_eq!(
        (&letter["reason"], &letter["error"], &letter["attempts"]),
        (&json!("failed"), &json!("500"), &json!(4))
    );
}

#[tokio::test(start_paused = true)]
async fn a_sink_that_refuses_or_fails_everything_for_a_while_loses_nothing() {
    for verdict in [Verdict::failed("HTTP 404"), Verdict::unavailable("HTTP 401")] {
        let rig = Rig::new(&sink("concurrency: 16")).await;
        down_for(&rig, 30, verdict.clone());
        rig.send(ids(0..100));
        pass("20s").await;
        let status = rig.runtime.status().await;
        let (source, out) = (&status.pipelines[0].sources[0], &status.pipelines[0].sinks[0]);
        assert_eq!(
            (source.state, out.state, out.error.as_deref()),
            (State::PushedBack, State::Down, verdict.error())
        );
        pass("1m").await;
        assert_eq!(sorted(rig.delivered("out")), Vec::from_iter(0..100));
        assert!(rig.dead().await.is_empty());
    }
}

#[tokio::test(start_paused = true)]
async fn an_open_breaker_sends_one_probe_at_a_time_and_spends_no_attempts() {
    let rig = Rig::new(&sink(
        "concurrency: 1, retry: { attempts: 1 }, breaker: { failures: 2, cooldown: 10s }",
    ))
    .await;
    down_for(&rig, 180, Verdict::unavailable("down"));
    rig.send(ids(0..1000));
    pass("3m").await;
    assert_eq!(rig.seconds("out"), [0, 0, 10, 30, 70, 130]);
    assert_eq!(
        rig.attempts("out").iter().map(Attempt::id).collect::<Vec<_>>(),
        [0, 0, 1, 2, 3, 4],
        "probes rotate"
    );
    assert!(rig.world.topics.lock()["in"].first_read.len() < 30, "consumption stops");
    pass("1m").await;
    assert_eq!(sorted(rig.delivered("out")), Vec::from_iter(0..1000));
}

#[tokio::test(start_paused = true)]
async fn retry_after_is_honoured() {
    let retry_after = Some(Duration::from_secs(90));
    for verdict in [
        Verdict::Unavailable { error: "429".into(), retry_after },
        Verdict::Failed { error: "500".into(), retry_after },
    ] {
        let rig = Rig::new(&sink("concurrency: 1")).await;
        down_for(&rig, 1, verdict);
        rig.send(ids(0..1));
        pass("5m").await;
        assert_eq!(rig.seconds("out"), [0, 90]);
    }
}

#[tokio::test(start_paused = true)]
async fn max_age_ends_the_wait_even_in_an_outage() {
    for options in ["", ", breaker: { key: '1' }"] {
        let rig = Rig::new(&sink(&format!("retry: {{ max_age: 1m }}{options}"))).await;
        down_for(&rig, 3600, Verdict::unavailable("down"));
        rig.send([
            json!({ "id": 0, "key": "k" }),
            json!({ "id": 1, "key": "k" }),
            json!({ "id": 2 }),
        ]);
        pass("59s").await;
        assert!(rig.dead().await.is_empty());
        pass("2s").await;
        assert_eq!(
            rig.dead().await.iter().filter(|letter| letter.ends_with("out expired")).count(),
            3
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_key_keeps_its_order_through_a_retry_and_a_restart_while_others_flow() {
    let pipeline = sink("retry: { backoff: 1m }");
    let mut rig = Rig::new(&pipeline).await;
    rig.world.behave(|attempt| {
        if attempt.id() == 0 && attempt.message.meta.attempts == 0 {
            Verdict::failed("500")
        } else {
            Verdict::Delivered
        }
    });
    let keyed = |range: std::ops::Range<u64>| {
        range.map(|id| json!({ "id": id, "key": if id % 2 == 0 { "stuck" } else { "free" } }))
    };
    rig.send(keyed(0..6));
    pass("1s").await;
    rig.restart(&pipeline).await;
    rig.send(keyed(6..8));
    pass("2m").await;
    assert_eq!(rig.delivered("out"), [1, 3, 5, 7, 0, 2, 4, 6]);
}

#[tokio::test(start_paused = true)]
async fn a_rejected_batch_is_split_until_the_culprit_is_alone() {
    let rig = Rig::new(&sink("batch: { count: 100, linger: 1s }, breaker: { failures: 1 }")).await;
    rig.world.behave(|attempt| {
        if attempt.id() == 37 { Verdict::rejected("too large") } else { Verdict::Delivered }
    });
    rig.send(ids(0..100));
    pass("2s").await;
    assert_eq!(sorted(rig.delivered("out")), Vec::from_iter((0..100).filter(|&id| id != 37)));
    assert_eq!(rig.dead().await, ["37 out rejected"]);
    assert_eq!(rig.runtime.status().await.pipelines[0].sinks[0].state, State::Running);
}

#[tokio::test(start_paused = true)]
async fn a_batch_lingers_only_until_it_is_full() {
    let rig = Rig::new(&sink("batch: { count: 3, linger: 10s }")).await;
    rig.send(ids(0..4));
    pass("1m").await;
    assert_eq!(rig.seconds("out"), [0, 0, 0, 10]);
}

#[tokio::test(start_paused = true)]
async fn a_dead_or_hanging_tenant_is_parked_and_holds_up_nobody() {
    for hangs in [false, true] {
        let rig = Rig::new(&sink("breaker: { key: key }")).await;
        let is_down = |time: crate::clock::Time| time.since(START).as_secs() < 600;
        rig.world.behave(move |attempt| {
            if attempt.body["key"] == "down" && is_down(attempt.time) {
                Verdict::unavailable("503")
            } else {
                Verdict::Delivered
            }
        });
        let mut slow_replies = 0..u8::from(hangs) * 3;
        *rig.world.latency.lock() = Box::new(move |_, body| {
            Duration::from_millis(if body["key"] == "down" && slow_replies.next().is_some() {
                30_000
            } else {
                1
            })
        });
        rig.send(
            (0..3000)
                .map(|id| json!({ "id": id, "key": if id % 10 == 0 { "up" } else { "down" } })),
        );
        pass("5s").await;
        assert_eq!((rig.delivered("out").len(), rig.acknowledged()), (300, 3000));
        let out = &rig.runtime.status().await.pipelines[0].sinks[0];
        assert!(out.held == 2700 && out.waiting < 70, "{out:?}");
        pass("15m").await;
        assert_eq!(
            rig.delivered("out")[300..],
            Vec::from_iter((0..3000).filter(|id| id % 10 != 0))
        );
    }
}

#[tokio::test(start_paused = true)]
async fn the_store_keeps_what_the_dead_letter_sink_cannot_take() {
    let rig = Rig::new("stages: [script: 'body.x = 1; throw \"bad\"']\nsinks: { out: { script: '0' } }\ndead_letter: { script: '0' }").await;
    rig.world.behave(|attempt| {
        if attempt.id() == 0 { Verdict::Delivered } else { Verdict::unavailable("down") }
    });
    rig.send(ids(0..50));
    pass("1s").await;
    let sent = &rig.attempts("dead_letter")[0];
    assert_eq!(
        (&sent.body, sent.message.headers.get("humpyard-reason")),
        (&json!({ "id": 0 }), Some(&b"bad"[..]))
    );
    assert_eq!((rig.dead().await.len(), rig.acknowledged()), (49, 50));
    assert!(rig.dead().await.iter().all(|letter| letter.ends_with("script bad")));
}

#[tokio::test(start_paused = true)]
async fn a_stop_ends_in_time_when_a_sink_never_answers() {
    let mut rig = Rig::new(&sink("concurrency: 2")).await;
    *rig.world.latency.lock() = Box::new(|_, _| Duration::from_secs(3600));
    rig.send(ids(0..10));
    pass("1s").await;
    *rig.world.latency.lock() = Box::new(|_, _| Duration::ZERO);
    let began = tokio::time::Instant::now();
    rig.restart(&sink("concurrency: 2")).await;
    assert!(began.elapsed() <= Duration::from_secs(20));
    pass("1s").await;
    assert_eq!(
        sorted(rig.delivered("out")),
        [0, 0, 1, 1, 2, 3, 4, 5, 6, 7, 8, 9],
        "only the unanswered are repeated"
    );
}

use serde_json::json;

use super::*;

const SLOW_SINK: &str = "sinks: { out: { script: '0', concurrency: 1 } }";

#[tokio::test(start_paused = true)]
async fn priority_releases_the_highest_first_and_in_order_within_a_number() {
    let rig = Rig::new(&format!("stages: [priority: {{ by: 'body.p ?? 0' }}]\n{SLOW_SINK}")).await;
    rig.send(
        [json!(1), json!(9), json!(null), json!(9), json!(-2), json!(1.5), json!("high")]
            .into_iter()
            .zip(0..)
            .map(|(p, id)| json!({ "id": id, "p": p })),
    );
    pass("1s").await;
    assert_eq!(rig.delivered("out"), [1, 3, 5, 0, 2, 4]);
    assert_eq!(rig.dead().await, ["6 priority script"]);
}

#[tokio::test(start_paused = true)]
async fn an_urgent_message_waits_only_for_the_deliveries_in_flight() {
    for key in [None, Some("one key")] {
        let rig = Rig::new(
            "stages: [priority: { by: body.p }]\nsinks: { out: { script: '0', concurrency: 4 } }",
        )
        .await;
        *rig.world.latency.lock() = Box::new(|_, _| Duration::from_secs(1));
        rig.send((1..2000).map(|id| json!({ "id": id, "p": 0, "key": key })));
        pass("2500ms").await;
        let before = rig.delivered("out").len();
        rig.send([json!({ "id": 0, "p": 1, "key": key })]);
        pass("5s").await;
        // With one key, a message that was already beside the one in flight may have its turn first.
        let overtaken_by = rig.delivered("out").iter().position(|&id| id == 0).unwrap() - before;
        assert!(overtaken_by <= usize::from(key.is_some()), "{overtaken_by} went first");
    }
}

#[tokio::test(start_paused = true)]
async fn aging_lets_a_long_wait_outrank_a_higher_priority() {
    let rig =
        Rig::new(&format!("stages: [priority: {{ by: body.p, aging: 10s }}]\n{SLOW_SINK}")).await;
    rig.runtime.set_paused("p/out", true).await.unwrap();
    rig.send([json!({ "id": 0, "p": 0 })]);
    pass("25s").await;
    rig.send([json!({ "id": 2, "p": 2 }), json!({ "id": 3, "p": 3 })]);
    pass("1s").await;
    rig.runtime.set_paused("p/out", false).await.unwrap();
    pass("1s").await;
    assert_eq!(rig.delivered("out"), [3, 0, 2]);
}

#[tokio::test(start_paused = true)]
async fn ttl_expires_messages_even_while_nothing_is_released() {
    let rig = Rig::new(&format!("stages: [priority: {{ ttl: 1m }}]\n{SLOW_SINK}")).await;
    rig.runtime.set_paused("p/out", true).await.unwrap();
    rig.send(ids(0..1));
    pass("30s").await;
    rig.send(ids(1..2));
    pass("29s").await;
    assert!(rig.dead().await.is_empty());
    pass("2s").await;
    assert_eq!(rig.dead().await, ["0 priority expired"]);
    rig.runtime.set_paused("p/out", false).await.unwrap();
    pass("1s").await;
    assert_eq!(rig.delivered("out"), [1]);
}

#[tokio::test(start_paused = true)]
async fn a_full_hold_pushes_back_until_it_has_room() {
    let rig = Rig::new(&format!("stages: [delay: {{ for: 1m, capacity: 10 }}]\n{SLOW_SINK}")).await;
    rig.send(ids(0..25));
    pass("59s").await;
    assert_eq!(rig.acknowledged(), 10);
    pass("3m").await;
    assert_eq!(rig.delivered("out"), Vec::from_iter(0..25));
}

#[tokio::test(start_paused = true)]
async fn a_full_store_or_disk_pushes_back_and_then_resumes() {
    let rig =
        Rig::with_store_limit(&format!("stages: [delay: {{ for: 1m }}]\n{SLOW_SINK}"), 5000).await;
    rig.world.disk.set_full(true);
    rig.send(ids(0..1000));
    pass("10s").await;
    assert_eq!(rig.acknowledged(), 0);
    assert!(rig.runtime.status().await.store.error.is_some());
    rig.world.disk.set_full(false);
    pass("10s").await;
    assert!((1..300).contains(&rig.acknowledged()) && rig.runtime.status().await.store.full);
    pass("1h").await;
    assert_eq!(rig.delivered("out"), Vec::from_iter(0..1000));
}

#[tokio::test(start_paused = true)]
async fn each_delayed_message_leaves_at_its_own_time_through_a_restart() {
    let pipeline =
        format!("stages: [delay: {{ for: '{{{{ body.wait }}}}', at_most: 90d }}]\n{SLOW_SINK}");
    let mut rig = Rig::new(&pipeline).await;
    rig.send(
        ["40s", "30s", "400d", "soon"]
            .into_iter()
            .zip(0..)
            .map(|(wait, id)| json!({ "id": id, "wait": wait })),
    );
    pass("10s").await;
    rig.restart(&pipeline).await;
    pass("91d").await;
    assert_eq!(
        (rig.delivered("out"), rig.seconds("out")),
        (vec![1, 0, 2], vec![30, 40, 90 * 86_400])
    );
    assert_eq!(rig.dead().await, ["3 delay script"]);
}

#[tokio::test(start_paused = true)]
async fn a_newer_message_replaces_the_held_one_with_its_key() {
    let rig =
        Rig::new(&format!("stages: [delay: {{ until: body.at, key: body.booking }}]\n{SLOW_SINK}"))
            .await;
    let booking = |id, booking: Value, after: i64| json!({ "id": id, "booking": booking, "at": START.millis() / 1000 + after });
    rig.send([booking(0, json!(7), 60), booking(1, json!(8), 90)]);
    pass("10s").await;
    rig.send([booking(2, json!("7"), 120), booking(3, json!(null), 5)]);
    pass("5m").await;
    assert_eq!((rig.delivered("out"), rig.seconds("out")), (vec![1, 2], vec![90, 120]));
    assert_eq!(rig.dead().await, ["3 delay script"]);
}

#[tokio::test(start_paused = true)]
async fn retry_after_runs_the_stage_again_on_the_unchanged_message() {
    let stage = "stages: [{ script: 'body.n += 1; ctx.seen = true; if meta.attempt < body.id { retry_after(\"1m\") }', retry: { attempts: 3 } }]";
    let rig = Rig::new(&format!("{stage}\n{SLOW_SINK}")).await;
    rig.send([json!({ "id": 3, "n": 0 }), json!({ "id": 4, "n": 0 })]);
    pass("1h").await;
    assert_eq!((rig.seconds("out"), &rig.attempts("out")[0].body["n"]), (vec![120], &json!(1)));
    assert_eq!(rig.dead().await, ["4 script failed"]);
}

use serde_json::json;

use super::*;

#[tokio::test(start_paused = true)]
async fn a_reload_under_load_repeats_nothing_and_leaves_the_source_open() {
    let version = |n: u64| {
        format!(
            "stages: [script: body.version = {n}]\nsinks: {{ out: {{ script: '0', concurrency: {} }} }}",
            n % 3 + 1
        )
    };
    let rig = Rig::new(&version(0)).await;
    rig.send((0..500).map(|id| json!({ "id": id, "key": "k" })));
    for n in 1..=20 {
        pass("105ms").await;
        rig.reload(&version(n));
    }
    pass("1m").await;
    assert_eq!(rig.delivered("out"), Vec::from_iter(0..500));
    assert_eq!(rig.attempts("out")[499].body["version"], 20);
    assert_eq!(rig.world.topics.lock()["in"].times_opened, 1);
}

#[tokio::test(start_paused = true)]
async fn correcting_a_dead_sink_frees_its_messages_at_once_and_in_order() {
    let rig = Rig::new("sinks: { out: { script: '0', concurrency: 1 } }").await;
    rig.world.behave(|_| Verdict::unavailable("no connection"));
    rig.send(ids(0..50));
    pass("10m").await;
    rig.world.behave(|_| Verdict::Delivered);
    rig.reload("sinks: { out: { script: '1', concurrency: 1 } }");
    pass("1s").await;
    assert_eq!(rig.delivered("out"), Vec::from_iter(0..50));
}

#[tokio::test(start_paused = true)]
async fn what_waits_for_a_removed_sink_is_stranded_until_it_returns() {
    let rig = Rig::new("sinks: { out: { script: '0' } }").await;
    rig.world.behave(|_| Verdict::unavailable("down"));
    rig.send(ids(0..5));
    pass("1s").await;
    rig.world.behave(|_| Verdict::Delivered);
    rig.reload("sinks: { other: { script: '0' } }");
    pass("1m").await;
    let stranded = &rig.runtime.status().await.stranded[0];
    assert_eq!(
        (stranded.name.as_str(), stranded.messages, rig.delivered("other").len()),
        ("p/out", 5, 0)
    );
    rig.reload("sinks: { out: { script: '0' } }");
    pass("1s").await;
    assert_eq!(sorted(rig.delivered("out")), [0, 1, 2, 3, 4]);
}

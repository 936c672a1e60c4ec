use serde_json::json;

use super::*;
use crate::admin::stored::Action;

impl Rig {
    async fn act(&self, action: Action, selector: Value) -> u64 {
        let selector = serde_json::from_value(selector).unwrap();
        stored::act(&self.runtime.context, action, &selector, || self.runtime.notice_store_edit())
            .await
            .unwrap()
            .count
    }
}

#[tokio::test(start_paused = true)]
async fn a_replay_resumes_at_the_failed_step_for_that_sink_only() {
    let pipeline = |check| {
        format!(
            "stages: [script: body.n += 1, script: '{check}']\nsinks: {{ a: {{ script: '0' }}, b: {{ script: '0' }} }}"
        )
    };
    let rig = Rig::new(&pipeline("if body.id == 0 { throw \"bug\" }")).await;
    rig.world.behave(|attempt| {
        if attempt.sink == "b" { Verdict::rejected("400") } else { Verdict::Delivered }
    });
    rig.send((0..3).map(|id| json!({ "id": id, "n": 0 })));
    pass("1s").await;
    assert_eq!(rig.dead().await, ["0 script#2 bug", "1 b rejected", "2 b rejected"]);
    assert_eq!(
        rig.act(Action::Replay, json!({ "reason": "bug" })).await,
        1,
        "one that dies again is not replayed again"
    );
    assert_eq!(rig.act(Action::Purge, json!({ "id": "in:2" })).await, 1);
    pass("1s").await;
    rig.world.behave(|_| Verdict::Delivered);
    rig.reload(&pipeline("()"));
    assert_eq!(rig.act(Action::Replay, json!({ "all": true })).await, 2);
    pass("1s").await;
    assert_eq!(
        (sorted(rig.delivered("a")), sorted(rig.delivered("b"))),
        (vec![0, 1, 2], vec![0, 1])
    );
    assert!(
        rig.attempts("b")
            .iter()
            .all(|attempt| attempt.body["n"] == 1 && attempt.message.headers.iter().count() == 0)
    );
    assert!(rig.dead().await.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_renamed_delay_strands_its_messages_and_a_move_keeps_their_time() {
    for to in ["p/new", "p/out"] {
        let pipeline = |name| {
            format!(
                "stages: [{{ name: {name}, delay: {{ for: 1m }} }}]\nsinks: {{ out: {{ script: '0', concurrency: 100 }} }}"
            )
        };
        let clock_start = tokio::time::Instant::now();
        let rig = Rig::new(&pipeline("old")).await;
        rig.send(ids(0..100));
        pass("20s").await;
        rig.reload(&pipeline("new"));
        assert_eq!(rig.runtime.status().await.stranded[0].messages, 100);
        assert_eq!(rig.act(Action::Move, json!({ "pipeline": "p/old", "to": to })).await, 100);
        tokio::time::sleep_until(clock_start + Duration::from_secs(120)).await;
        assert_eq!(rig.seconds("out"), [60; 100]);
        assert!(rig.runtime.status().await.stranded.is_empty());
    }
}

#[tokio::test(start_paused = true)]
async fn held_messages_can_be_released_early_or_cancelled() {
    let rig = Rig::new("stages: [delay: { for: 1h, key: body.id }]\nsinks: { out: { script: '0', retry: { backoff: 1h } } }").await;
    rig.world.behave(|attempt| {
        if attempt.message.meta.attempts == 0 { Verdict::failed("500") } else { Verdict::Delivered }
    });
    rig.send((0..3).map(|id| json!({ "id": id, "key": format!("k{id}") })));
    pass("1s").await;
    assert_eq!(rig.act(Action::Cancel, json!({ "key": "0" })).await, 1);
    assert_eq!(rig.act(Action::Release, json!({ "key": "k1" })).await, 1);
    pass("1s").await;
    let reasons: Vec<_> =
        rig.list(Shelf::Held).await.iter().map(|held| held["reason"].clone()).collect();
    assert_eq!(reasons, ["delay", "retry"]);
    assert_eq!(rig.act(Action::Release, json!({ "pipeline": "p/out" })).await, 1);
    pass("1s").await;
    assert_eq!(rig.delivered("out"), [1]);
    pass("3h").await;
    assert_eq!(rig.delivered("out"), [1, 2]);
}

#[tokio::test(start_paused = true)]
async fn a_pause_lasts_through_a_reload_and_a_restart() {
    const PIPELINE: &str = "sinks: { out: { script: '0' } }";
    let mut rig = Rig::new(PIPELINE).await;
    rig.runtime.set_paused("p/in", true).await.unwrap();
    rig.send(ids(0..1));
    rig.reload(PIPELINE);
    rig.restart(PIPELINE).await;
    pass("1m").await;
    assert!(rig.delivered("out").is_empty());
    assert!(
        rig.runtime
            .set_paused("p/inn", false)
            .await
            .unwrap_err()
            .to_string()
            .contains("did you mean `p/in`")
    );
    rig.runtime.set_paused("p", false).await.unwrap();
    pass("1s").await;
    assert_eq!(rig.delivered("out"), [0]);
}

#[tokio::test(start_paused = true)]
async fn a_listing_is_paged() {
    let rig = Rig::new("stages: [script: throw]\nsinks: { out: { script: '0' } }").await;
    rig.send(ids(0..25));
    pass("1s").await;
    let (mut after, mut sizes) = (None, Vec::new());
    while sizes.is_empty() || after.is_some() {
        let listing = Listing { after, limit: Some(10) };
        let page =
            stored::list(&rig.runtime.context.store, Shelf::Dead, &Selector::default(), &listing)
                .await
                .unwrap();
        sizes.push(page.messages.len());
        after = page.next;
    }
    assert_eq!(sizes, [10, 10, 5]);
}

use serde_json::json;

use super::*;

#[tokio::test(start_paused = true)]
async fn each_sink_takes_what_its_when_holds_for() {
    let sinks = "sinks:\n  big: { script: '0', when: body.n > 1 }\n  even: { script: '0', when: body.id % 2 == 0, stages: [script: body.n = 0] }\n";
    let messages = || {
        [json!(5), json!(0), json!("text")]
            .into_iter()
            .zip(0..)
            .map(|(n, id)| json!({ "id": id, "n": n }))
    };
    let rig = Rig::new(sinks).await;
    rig.send(messages());
    pass("1s").await;
    assert_eq!((rig.delivered("big"), rig.delivered("even")), (vec![0], vec![0, 2]));
    assert_eq!(rig.attempts("big")[0].body["n"], 5, "a branch changes its own copy only");
    assert_eq!(rig.dead().await, ["1 sinks unrouted", "2 big/when script"]);

    let rig = Rig::new(&format!("{sinks}  rest: {{ script: '0', when: otherwise }}")).await;
    rig.send(messages());
    pass("1s").await;
    assert_eq!(rig.delivered("rest"), [1]);
}

#[tokio::test(start_paused = true)]
async fn a_source_is_acknowledged_only_when_every_copy_is_safe_across_a_link() {
    let rig = Rig::new("sinks: { near: { script: '0' } }").await;
    let first = format!(
        "{SOURCE}sinks: {{ near: {{ script: '0' }}, onward: {{ pipeline: {{ to: q }} }} }}"
    );
    rig.world.reload(
        &rig.runtime,
        &[
            ("p", &first),
            ("q", "sources: { link: { pipeline: {} } }\nsinks: { far: { script: '0' } }"),
        ],
    );
    *rig.world.latency.lock() =
        Box::new(|sink, _| Duration::from_secs(if sink == "far" { 10 } else { 0 }));
    rig.send(ids(0..1));
    pass("9s").await;
    assert_eq!((rig.delivered("near").len(), rig.acknowledged()), (1, 0));
    pass("2s").await;
    assert_eq!(rig.acknowledged(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_filter_must_say_true_or_false_and_discards_are_counted_by_reason() {
    let rig = Rig::new("stages: [filter: body.keep, filter: 'if body.id == 3 { discard(\"spam\") } true']\nsinks: { out: { script: '0' } }").await;
    rig.send(
        [json!(true), json!(false), json!(1), json!(true)]
            .into_iter()
            .zip(0..)
            .map(|(keep, id)| json!({ "id": id, "keep": keep })),
    );
    pass("1s").await;
    assert_eq!(
        (rig.delivered("out"), rig.dead().await, rig.acknowledged()),
        (vec![0], vec!["2 filter script".into()], 4)
    );
    let stages = &rig.runtime.status().await.pipelines[0].stages;
    assert_eq!(
        (stages[0].discarded["filtered"], stages[1].name.as_str(), stages[1].discarded["spam"]),
        (1, "filter#2", 1)
    );
}

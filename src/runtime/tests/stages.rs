use serde_json::json;

use super::*;

const OUT: &str = "sinks: { out: { script: '0' } }";

async fn rig(stages: &str) -> Rig {
    Rig::new(&format!("stages: [{stages}]\n{OUT}")).await
}

fn with_k(pairs: &[(u64, &str)]) -> Vec<Value> {
    pairs.iter().map(|(id, k)| json!({ "id": id, "k": k })).collect()
}

impl Rig {
    /// The process dies, losing what it had not synced, and starts again.
    async fn crash(&mut self, rest: &str) {
        let (disk, topics) =
            (self.world.disk.snapshot(), std::mem::take(&mut *self.world.topics.lock()));
        // The old process lingers on a world of its own, with nothing more to read.
        self.world.topics.lock().extend(topics.keys().map(|name| {
            (name.clone(), Topic { acknowledged: vec![false; 10_000], ..Topic::default() })
        }));
        let world = World::new(disk, u64::MAX);
        (*world.topics.lock(), *world.attempts.lock()) =
            (topics, self.world.attempts.lock().clone());
        self.runtime =
            world.boot(self.runtime.context.clock, &[("p", &format!("{SOURCE}{rest}"))]).await;
        self.world = world;
    }

    async fn discarded(&self, reason: &str) -> u64 {
        let pipeline = self.runtime.status().await.pipelines.remove(0);
        pipeline
            .stages
            .iter()
            .chain(&pipeline.sinks)
            .filter_map(|part| part.discarded.get(reason))
            .sum()
    }
}

#[tokio::test(start_paused = true)]
async fn tags_match_whole_tags() {
    for (expression, expected) in
        [("'A || B'", vec![0, 1]), ("'*'", vec![0, 1, 2, 3]), ("{ pattern: 'A.*' }", vec![0, 2])]
    {
        let rig = rig(&format!("script: headers.tags = body.k, tags: {expression}")).await;
        rig.send(with_k(&[(0, "A"), (1, "C, B"), (2, "AB")]).into_iter().chain(ids(3..4)));
        pass("1s").await;
        assert_eq!(sorted(rig.delivered("out")), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn split_and_decode_make_children_with_ids_of_their_own() {
    let rig = rig("script: ctx.parent = body.id, split: body.parts, script: 'body.from = `${ctx.parent} ${meta.id}`'").await;
    rig.send([
        json!({ "id": 7, "parts": [{ "id": 0, "z": 1, "a": 2 }, { "id": 1 }] }),
        json!({ "id": 8, "parts": [] }),
        json!({ "id": 9, "parts": 5 }),
    ]);
    pass("1s").await;
    assert_eq!(
        rig.attempts("out")[0].message.bytes(),
        br#"{"id":0,"z":1,"a":2,"from":"7 in:0.0"}"#
    );
    assert_eq!(
        (rig.delivered("out").len(), rig.discarded("empty").await, rig.dead().await),
        (2, 1, vec!["9 split script".into()])
    );

    let pipeline = "stages: [script: body = body.csv.to_blob(), decode: csv, script: body.id = parse_int(body.id)]\nsinks: { out: { script: '0', concurrency: 1 } }";
    let mut rig = Rig::new(pipeline).await;
    rig.send([json!({ "csv": (0..2000).fold("id;x\n".to_owned(), |csv, id| format!("{csv}{id};y\n")) + "bad\n" })]);
    pass("3s").await;
    assert!(rig.acknowledged() == 1 && rig.delivered("out").len() < 2000);
    rig.restart(pipeline).await;
    pass("1m").await;
    assert_eq!(
        sorted(rig.delivered("out")),
        Vec::from_iter(0..2000),
        "a stop in the middle repeats none"
    );
    assert_eq!(rig.list(Shelf::Dead).await[0]["id"], "in:0.2002");
    assert!(rig.list(Shelf::Held).await.is_empty());
}

#[tokio::test(start_paused = true)]
async fn dedupe_remembers_a_key_through_a_restart_and_only_within_its_time() {
    let pipeline = format!("stages: [dedupe: {{ key: body.k, within: 1h }}]\n{OUT}");
    let mut rig = Rig::new(&pipeline).await;
    rig.send(with_k(&[(0, "a"), (1, "a"), (2, "b")]));
    pass("30m").await;
    rig.crash(&pipeline).await;
    rig.send(with_k(&[(3, "a")]));
    pass("31m").await;
    assert!(rig.runtime.context.store.summary().queues.is_empty(), "expired marks are swept away");
    rig.send(with_k(&[(4, "a")]));
    pass("1s").await;
    assert_eq!((rig.delivered("out"), rig.acknowledged()), (vec![0, 2, 4], 5));
}

#[tokio::test(start_paused = true)]
async fn a_dead_letter_or_a_crash_frees_a_dedupe_key() {
    for hold in ["", ", delay: { for: 1s }"] {
        let rig = rig(&format!("dedupe: {{ key: body.k, within: 1h }}{hold}")).await;
        rig.world.behave(|attempt| {
            if attempt.id() == 0 { Verdict::rejected("400") } else { Verdict::Delivered }
        });
        rig.send(with_k(&[(0, "a")]));
        if !hold.is_empty() {
            pass("5s").await;
        }
        rig.send(with_k(&[(1, "a"), (2, "a")]));
        pass("5s").await;
        assert_eq!(
            (rig.delivered("out"), rig.discarded("duplicate").await),
            (vec![1], 1),
            "{hold}"
        );
    }
    let pipeline = format!("stages: [dedupe: {{ key: body.k, within: 1h }}]\n{OUT}");
    let mut rig = Rig::new(&pipeline).await;
    rig.world.behave(|_| Verdict::unavailable("down"));
    rig.send(with_k(&[(0, "a"), (1, "a")]));
    pass("5s").await;
    rig.crash(&pipeline).await;
    pass("1s").await;
    assert_eq!(rig.delivered("out"), [0]);
}

#[tokio::test(start_paused = true)]
async fn a_hold_marks_the_dedupe_key_in_its_own_commit() {
    let pipeline =
        format!("stages: [dedupe: {{ key: body.k, within: 1h }}, delay: {{ for: 1m }}]\n{OUT}");
    for millis in 0..8 {
        let mut rig = Rig::new(&pipeline).await;
        rig.send(with_k(&[(0, "a")]));
        pass(&format!("{millis}ms")).await;
        rig.crash(&pipeline).await;
        // The source repeats it, whether or not it had been acknowledged.
        rig.send(with_k(&[(0, "a")]));
        pass("2m").await;
        assert_eq!(rig.delivered("out"), [0], "a crash after {millis} ms");
    }
}

#[tokio::test(start_paused = true)]
async fn a_throttle_paces_each_key_apart_and_lets_no_backlog_out_in_a_rush() {
    let pipeline = format!("stages: [throttle: {{ rate: 1/10s, burst: 2, key: body.k }}]\n{OUT}");
    let mut rig = Rig::new(&pipeline).await;
    rig.send(with_k(&[
        (0, "busy"),
        (1, "busy"),
        (2, "busy"),
        (3, "busy"),
        (4, "busy"),
        (5, "busy"),
        (6, "other"),
    ]));
    pass("15s").await;
    rig.restart(&pipeline).await;
    pass("6s").await;
    rig.runtime.set_paused("p/out", true).await.unwrap();
    pass("79s").await;
    rig.runtime.set_paused("p/out", false).await.unwrap();
    pass("1m").await;
    assert_eq!(
        (sorted(rig.delivered("out")[..3].into()), &rig.delivered("out")[3..]),
        (vec![0, 1, 6], &[2, 3, 4, 5][..])
    );
    assert_eq!(rig.seconds("out"), [0, 0, 0, 10, 20, 100, 100]);
}

#[tokio::test(start_paused = true)]
async fn a_throttle_without_a_key_reaches_its_rate_and_pushes_back() {
    let rig = Rig::new(
        "stages: [throttle: { rate: 1000/s }]\nsinks: { out: { script: '0', concurrency: 100 } }",
    )
    .await;
    rig.send(ids(0..10_000));
    pass("3s").await;
    assert!((2950..=3001).contains(&rig.delivered("out").len()), "{}", rig.delivered("out").len());
    assert!(rig.acknowledged() < 4200);
}

#[tokio::test(start_paused = true)]
async fn a_quota_charges_each_id_once_and_starts_afresh_each_day_in_its_zone() {
    // The clock starts at 17:46 UTC, which is 01:46 in Shanghai.
    let pipeline = format!(
        "stages: [quota: {{ key: body.k, limit: 5, cost: body.id, per: day, timezone: Asia/Shanghai }}]\n{OUT}"
    );
    let mut rig = Rig::new(&pipeline).await;
    rig.world.behave(|_| Verdict::unavailable("down"));
    rig.send(with_k(&[(3, "a"), (4, "a"), (2, "a"), (5, "b")]));
    pass("1s").await;
    rig.crash(&pipeline).await;
    pass("22h").await;
    rig.send(with_k(&[(1, "a")]));
    pass("15m").await;
    assert_eq!(
        sorted(rig.delivered("out")),
        [2, 3, 5],
        "what came again after the crash was not charged again"
    );
    rig.send(with_k(&[(4, "a")]));
    pass("1s").await;
    assert_eq!(rig.delivered("out").last(), Some(&4));
}

const WAITING: &str = r#"
sinks:
  out:
    when: body.id < 100
    stages:
      - wait: { key: body.k, timeout: 30m }
      - script: body.by = meta.signal.id
    script: "0"
  pay:
    when: otherwise
    signal: { to: p/out/wait, key: body.k, keep: 10m }
"#;

impl Rig {
    /// Each waiter that came out: its id, its signal's, and the minute.
    fn woken(&self) -> Vec<(u64, Option<u64>, u64)> {
        self.attempts("out")
            .iter()
            .map(|attempt| {
                (
                    attempt.id(),
                    attempt.body["by"].as_u64(),
                    attempt.time.since(START).as_secs() / 60,
                )
            })
            .collect()
    }
}

#[tokio::test(start_paused = true)]
async fn a_signal_wakes_every_waiter_whether_it_comes_after_before_or_twice() {
    let mut rig = Rig::new(WAITING).await;
    rig.send(with_k(&[(0, "a"), (1, "a"), (2, "never"), (101, "early"), (102, "early")]));
    pass("5m").await;
    rig.crash(WAITING).await;
    rig.send(with_k(&[(103, "a"), (104, "a")]));
    pass("1m").await;
    rig.send(with_k(&[(3, "early"), (4, "a")]));
    pass("2h").await;
    assert_eq!(
        rig.woken(),
        [(0, Some(103), 5), (1, Some(103), 5), (3, Some(101), 6), (4, Some(103), 6), (2, None, 30)]
    );
    assert_eq!((rig.discarded("duplicate").await, rig.dead().await.len()), (1, 0));
    assert!(rig.runtime.context.store.summary().queues.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_signal_that_comes_too_late_is_a_dead_letter_even_if_the_timeout_is_still_held() {
    let rig = Rig::new(WAITING).await;
    rig.send(with_k(&[(0, "a")]));
    pass("1m").await;
    rig.runtime.set_paused("p/out/wait", true).await.unwrap();
    pass("30m").await;
    rig.send(with_k(&[(100, "a")]));
    pass("9m").await;
    assert!(rig.dead().await.is_empty());
    rig.runtime.set_paused("p/out/wait", false).await.unwrap();
    pass("2m").await;
    assert_eq!(
        (rig.woken(), rig.dead().await),
        (vec![(0, None, 40)], vec!["100 pay unclaimed".into()])
    );
}

#[tokio::test(start_paused = true)]
async fn a_schedule_keeps_its_times_and_makes_up_for_a_stop_once() {
    // The clock starts at 17:46:40 UTC.
    for (schedule, minutes) in [
        ("every: 1h", [60, 120, 330, 360]),
        ("cron: '0 * * * *', timezone: Asia/Kolkata", [43, 103, 330, 343]),
    ] {
        let pipeline = format!("sources: {{ clock: {{ schedule: {{ {schedule} }} }} }}\n{OUT}");
        let (world, clock) =
            (World::new(MemoryDisk::default(), u64::MAX), Clock::starting_at(START));
        let runtime = world.boot(clock, &[("p", &pipeline)]).await;
        pass("150m").await;
        runtime.stop().await;
        pass("3h").await;
        let rig = Rig { runtime: world.boot(clock, &[("p", &pipeline)]).await, world };
        pass("45m").await;
        assert_eq!(
            rig.seconds("out").iter().map(|second| second / 60).collect::<Vec<_>>(),
            minutes
        );
    }
}

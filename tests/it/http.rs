//! The `http` source and sink, and the `script` sink.

use std::time::Duration;

use serde_json::json;

use crate::support::{
    Project, Reply, Service, client, numbered_lines, post_numbered, sorted_ids, until,
};

fn file_to(service: &Service, sink: &str, input: &str) -> Project {
    let project = Project::of(&format!(
        "sources: {{ in: {{ file: {{ path: in.jsonl }} }} }}\nsinks:\n  out:\n{sink}"
    ))
    .env("URL", service.url());
    project.write("in.jsonl", input);
    project
}

#[tokio::test]
async fn a_request_is_made_from_templates_and_carries_only_the_listed_headers() {
    let service = Service::ok();
    let sink = r##"
    stages: [script: headers.private = 1]
    http:
      url: ${URL}/to/{{ body.to }}?n={{ body.n }}
      method: put
      headers: { x-to: "{{ body.to }}" }
      body: "#{ wrapped: body.n }"
"##;
    let project = file_to(
        &service,
        sink,
        "{\"to\":\"a/b c\",\"n\":1}\n{\"to\":\"x\\r\\nevil: 1\",\"n\":2}\n",
    );
    project.run(3).await;
    let [request] = &service.received()[..] else { panic!("one request") };
    assert_eq!(
        (request.method.as_str(), request.uri.as_str(), &request.body),
        ("PUT", "/to/a%2Fb%20c?n=1", &json!({ "wrapped": 1 }))
    );
    assert_eq!(
        [&request.headers["x-to"], &request.headers["content-type"]],
        ["a/b c", "application/json"]
    );
    assert!(!request.headers.contains_key("private"));
    assert!(project.dead_letters().await[0]["error"].as_str().unwrap().contains("line break"));
}

#[tokio::test]
async fn each_status_is_its_kind_of_failure() {
    // Each is answered with its own status twice, and then with 200.
    let mut seen = std::collections::HashMap::new();
    let service = Service::answering(move |request| {
        let status = request.body["id"].as_u64().unwrap() as u16;
        let times = seen.entry(status).and_modify(|times| *times += 1).or_insert(1);
        Reply::from(if *times <= 2 { status } else { 200 }).header("location", "/elsewhere")
    });
    let statuses = [204, 302, 400, 401, 403, 404, 408, 409, 410, 429, 500, 502, 503, 504];
    let input: String =
        statuses.iter().map(|status| format!("{}\n", json!({ "id": status }))).collect();
    let sink = "    http: { url: '${URL}', status: { 409: ok, 410: unavailable } }\n    retry: { attempts: 2, backoff: 10ms }\n    breaker: { failures: 99, cooldown: 50ms }";
    let project = file_to(&service, sink, &input);
    project.run(3).await;
    let mut dead: Vec<_> = project
        .dead_letters()
        .await
        .iter()
        .map(|l| format!("{} {} {}", l["body"]["id"], l["reason"].as_str().unwrap(), l["attempts"]))
        .collect();
    dead.sort();
    assert_eq!(
        dead,
        [
            "302 failed 2",
            "400 rejected 1",
            "403 failed 2",
            "404 failed 2",
            "408 failed 2",
            "500 failed 2",
            "504 failed 2"
        ]
    );
    assert_eq!(sorted_ids(&service.accepted()), [401, 410, 429, 502, 503]);
    assert!(
        service.received().iter().all(|request| request.uri == "/"),
        "a redirect is not followed"
    );
}

#[tokio::test]
async fn retry_after_is_honoured_and_silence_is_a_failure() {
    let mut replies = [Reply::from(429).header("retry-after", "1")].into_iter();
    let service = Service::answering(move |_| replies.next().unwrap_or(200.into()));
    service.stall();
    service.allow(1);
    let project = file_to(
        &service,
        "    http: { url: '${URL}', timeout: 2s }\n    retry: { attempts: 1 }",
        "{}\n",
    );
    project.run(3).await;
    let requests = service.received();
    assert!(requests[1].time - requests[0].time >= Duration::from_secs(1));
    assert!(
        project.dead_letters().await[0]["error"].as_str().unwrap().ends_with("no reply in time")
    );
}

#[tokio::test]
async fn a_batch_is_an_array_and_an_oversized_message_costs_only_itself() {
    let service = Service::answering(|request| if request.raw.len() > 5000 { 413 } else { 200 });
    let input = format!(
        "{}{}\n{}",
        numbered_lines(0..40),
        json!({ "id": 40, "pad": "x".repeat(9000) }),
        numbered_lines(41..100)
    );
    let project = file_to(
        &service,
        "    http: { url: '${URL}' }\n    batch: { count: 100, linger: 1s }\n    breaker: { failures: 1 }",
        &input,
    );
    assert!(!project.run(3).await.stderr.contains("breaker opened"));
    let arrays = service.accepted();
    assert_eq!(
        sorted_ids(arrays.iter().flat_map(|array| array.as_array().unwrap())),
        Vec::from_iter((0..100).filter(|&id| id != 40))
    );
    assert!(arrays.len() < 10 && project.dead_letters().await.len() == 1);
}

#[tokio::test]
async fn a_dead_letter_sent_over_http_has_its_cause_in_headers() {
    let service = Service::answering(|request| if request.uri == "/dead" { 200 } else { 422 });
    file_to(
        &service,
        "    http: { url: '${URL}' }\ndead_letter: { http: { url: '${URL}/dead' } }",
        "{ \"id\": 1 }\n",
    )
    .run(3)
    .await;
    let letter = &service.received()[1];
    assert_eq!(letter.raw, "{ \"id\": 1 }");
    assert_eq!(
        [&letter.headers["humpyard-step"], &letter.headers["humpyard-reason"]],
        ["out", "rejected"]
    );
}

#[tokio::test]
async fn a_script_sink_makes_requests_and_its_errors_are_retried() {
    let mut replies = [json!({ "ready": false }), json!({ "ready": true })].into_iter();
    let service = Service::answering(move |_| replies.next().unwrap());
    let sink = r##"
    retry: { backoff: 10ms }
    script:
      vars: { url: "${URL}" }
      source: |
        let reply = http::post(vars.url, #{ try_number: meta.attempt }, #{ "x-id": body.id });
        if reply.status != 200 || !reply.body.ready { throw "not yet" }
"##;
    file_to(&service, sink, "{\"id\":5}\n").run(0).await;
    assert_eq!(service.accepted(), [json!({ "try_number": 1 }), json!({ "try_number": 2 })]);
    assert_eq!(service.received()[0].headers["x-id"], "5");
}

#[tokio::test]
async fn sources_share_a_port_and_guard_their_doors() {
    let project = Project::of(
        r#"
sources:
  open: { max_size: 1KiB, http: { listen: "127.0.0.1:0", path: /open } }
  token: { http: { listen: "127.0.0.1:0", path: /token, token: s3cret } }
  signed: { http: { listen: "127.0.0.1:0", path: /signed, verify: 'secure_eq(headers["x-sig"], hmac_sha256("k", raw))' } }
stages:
  - script: "body = #{ source: meta.source, raw: raw, params: meta.params, headers: headers }"
sinks: { out: { file: { path: out.jsonl } } }
"#,
    );
    let (process, http) = (project.start().await, client());
    let url = process.url("p/open").replace("/open", "");
    let post = |path: &str, body: &str| http.post(format!("{url}{path}")).body(body.to_owned());
    let signature = hex::encode(aws_lc_rs::hmac::sign(
        &aws_lc_rs::hmac::Key::new(aws_lc_rs::hmac::HMAC_SHA256, b"k"),
        b"signed",
    ));
    let cases = [
        (post("/nowhere", "{}"), 404),
        (http.get(format!("{url}/open")), 405),
        (post("/open", &"x".repeat(1025)), 413),
        (post("/token", "{}"), 401),
        (post("/token", "{}").bearer_auth("wrong"), 401),
        (post("/signed", "{}"), 401),
        (post("/signed", "tampered").header("x-sig", &signature), 401),
        (
            post("/open?a=1", "b=x+y").header("content-type", "application/x-www-form-urlencoded"),
            200,
        ),
        (
            post("/token", "{}")
                .bearer_auth("s3cret")
                .header("Cookie", "c")
                .header("X-Trace", "t")
                .header("connection", "x-hop")
                .header("x-hop", "1"),
            200,
        ),
        (post("/signed", "signed").header("x-sig", &signature), 200),
    ];
    for (index, (request, status)) in cases.into_iter().enumerate() {
        assert_eq!(request.send().await.unwrap().status(), status, "case {index}");
    }
    let lines = project.lines("out.jsonl", 3).await;
    let from = |source: &str| lines.iter().find(|line| line["source"] == source).unwrap();
    assert_eq!(
        (&from("open")["params"], &from("signed")["raw"]),
        (&json!({ "a": "1", "b": "x y" }), &json!("signed"))
    );
    let headers: Vec<_> = from("token")["headers"].as_object().unwrap().keys().collect();
    assert_eq!(headers, ["accept", "content-length", "host", "x-trace"]);
}

#[tokio::test]
async fn the_source_answers_without_its_sink_and_what_it_accepted_survives_a_kill() {
    let mut service = Service::ok();
    service.go_down().await;
    let pipeline = "sources: { in: { http: { listen: '127.0.0.1:0' } } }\nsinks: { out: { http: { url: '${URL}' } } }";
    let project = Project::of(pipeline).env("URL", service.url());
    let mut process = project.start().await;
    post_numbered(&process.url("p/in"), 0..100).await;
    process.kill().await;
    service.come_up();
    let _process = project.start().await;
    assert_eq!(sorted_ids(&service.has_accepted(100).await), Vec::from_iter(0..100));
}

#[tokio::test]
async fn a_full_hold_or_store_gives_503_until_there_is_room() {
    for (capacity, options) in [(", capacity: 3", ""), ("", "--store-limit 1KB")] {
        let project = Project::of(&format!(
            "sources: {{ in: {{ http: {{ listen: '127.0.0.1:0' }} }} }}\nstages: [delay: {{ for: 1h{capacity} }}]\nsinks: {{ out: {{ discard: {{}} }} }}"
        ));
        let (process, http) = (project.start_with(options).await, client());
        let send = async || http.post(process.url("p/in")).body("{}").send().await.unwrap();
        let mut accepted = 0;
        let refusal = loop {
            match send().await {
                reply if reply.status() == 200 && accepted < 10 => accepted += 1,
                reply => break reply,
            }
        };
        assert!(
            refusal.status() == 503
                && refusal.headers().contains_key("retry-after")
                && accepted > 0
        );
        process.shows("p/delay", "held", accepted).await;
        process.ask("held release --all").await;
        until("it accepts again", async || send().await.status() == 200).await;
    }
}

#[tokio::test]
async fn what_went_straight_to_a_sink_that_then_stalled_is_answered_and_outlives_a_kill_in_order() {
    let service = Service::ok();
    let project = Project::of(&format!(
        "sources: {{ in: {{ http: {{ listen: '127.0.0.1:0' }} }} }}\nstages: [script: key = 1]\nsinks: {{ out: {{ http: {{ url: '{}' }} }} }}",
        service.url()
    ));
    let mut process = project.start().await;
    service.stall();
    crate::support::post_numbered(&process.url("p/in"), 0..100).await;
    service.has_received(1).await;
    process.kill().await;
    service.unstall();
    let mut process = project.start().await;
    crate::support::post_numbered(&process.url("p/in"), 100..200).await;
    process.shows("p/out", "passed", 200).await;
    process.stop().await;
    let ids = Vec::from_iter(service.accepted().iter().map(|body| body["id"].as_u64().unwrap()));
    assert_eq!(ids, Vec::from_iter([0].into_iter().chain(0..200)));
    assert_eq!(project.exec("held list --data humpyard-data").await.stdout, "");
}

#[tokio::test]
async fn a_proxy_is_not_used_for_this_machine() {
    let (service, proxy) = (Service::ok(), Service::ok());
    let project = Project::of(&format!(
        "sources: {{ in: {{ file: {{ path: in }} }} }}\nsinks: {{ out: {{ http: {{ url: '{}' }} }} }}",
        service.url()
    ));
    project.write("in", "{}");
    let mut run = project.command("run --admin off");
    assert!(
        run.env_remove("NO_PROXY")
            .env_remove("no_proxy")
            .env("HTTP_PROXY", proxy.url())
            .status()
            .await
            .unwrap()
            .success()
    );
    assert_eq!((service.count(), proxy.count()), (1, 0));
}

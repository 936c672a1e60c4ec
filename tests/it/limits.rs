//! Input past a stated limit is refused clearly, with the process's memory capped.

use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::{Humpyard, Project, client, numbered_lines};

const TO_FILE: &str = "sinks: { out: { file: { path: out.jsonl } } }\n";

/// Follows `in.jsonl`, which is written only once the caps are in place.
async fn capped(rest: &str, input: &str) -> (Project, Humpyard) {
    let project = Project::of(&format!(
        "sources: {{ in: {{ file: {{ path: in.jsonl, follow: true }} }} }}\n{rest}"
    ));
    let process = project.start().await;
    let pid = process.child.id().unwrap().cast_signed();
    // The allocator reserves address space a gigabyte at a time, so the cap cannot be much lower.
    for (resource, limit) in [(rlimit::Resource::DATA, 3 << 30), (rlimit::Resource::NOFILE, 64)] {
        rlimit::prlimit(pid, resource, Some((limit, limit)), None).unwrap();
    }
    project.write("in.jsonl", input);
    (project, process)
}

#[tokio::test]
async fn an_oversized_or_too_deep_message_is_one_dead_letter() {
    let input = format!("\"{}\"\n{}\n{{\"id\":0}}\n", "x".repeat(200 << 20), "[".repeat(1 << 20));
    let (project, process) =
        capped(&format!("stages: [filter: body.id == 0]\n{TO_FILE}"), &input).await;
    project.lines("out.jsonl", 1).await;
    let dead = process.dead_letters(2).await;
    assert_eq!(
        dead[0]["error"],
        "line 1 (cut short here) is over the source's `max_size` of 16.0 MiB"
    );
    assert!(dead[1]["error"].as_str().unwrap().ends_with("nested more than 200 levels deep"));
    assert!(process.peak_memory() < 150, "{} MiB", process.peak_memory());
}

#[tokio::test]
async fn a_runaway_script_is_one_dead_letter() {
    let scripts = [
        ("loop {}", ["Too many operations", "ran for over"]),
        ("let s = \"x\"; loop { s += s }", ["MiB of memory"; 2]),
        ("let a = [1]; loop { a = [a, a] }", ["MiB of memory", "ran for over"]),
    ];
    for (script, complaints) in scripts {
        let (project, process) = capped(
            &format!("stages: [script: 'if body.id == 0 {{ {script} }}']\n{TO_FILE}"),
            &numbered_lines(0..2),
        )
        .await;
        project.lines("out.jsonl", 1).await;
        let error = process.dead_letters(1).await[0]["error"].to_string();
        assert!(complaints.iter().any(|complaint| error.contains(complaint)), "{error}");
        assert!(process.peak_memory() < 1200, "{} MiB", process.peak_memory());
    }
}

#[tokio::test]
async fn a_templated_path_can_name_more_files_than_can_be_open() {
    let (project, process) =
        capped("sinks: { out: { file: { path: 'out/{{ body.id }}' } } }", &numbered_lines(0..500))
            .await;
    process.shows("p/out", "passed", 500).await;
    assert_eq!(std::fs::read_dir(project.path("out")).unwrap().count(), 500);
}

#[tokio::test]
async fn a_pipeline_file_that_is_too_large_or_deep_is_refused() {
    for (text, complaint) in [
        ("#".repeat(5 << 20), "over 4 MiB"),
        (format!("a: {}", "[".repeat(100_000)), "levels deep"),
    ] {
        let refused = Project::of(&text).exec("check pipelines").await;
        assert!(
            refused.code == Some(2) && refused.stderr.contains(complaint),
            "{:.300}",
            refused.stderr
        );
    }
}

#[tokio::test]
async fn slow_clients_are_dropped_and_too_many_are_turned_away() {
    rlimit::increase_nofile_limit(8192).unwrap();
    let project = Project::of(&format!(
        "sources: {{ in: {{ http: {{ listen: '127.0.0.1:0' }} }} }}\n{TO_FILE}"
    ));
    let process = project.start().await;
    let address =
        process.url("p/in").trim_start_matches("http://").trim_end_matches('/').to_owned();
    let begin = async |text: &str| {
        let mut stream = TcpStream::connect(&address).await.unwrap();
        stream.write_all(text.as_bytes()).await.unwrap();
        stream
    };
    let reply = async |mut stream: TcpStream| {
        let mut start = [0; 12];
        let read = tokio::time::timeout(Duration::from_secs(60), stream.read(&mut start))
            .await
            .expect("the server gives up");
        String::from_utf8_lossy(&start[..read.unwrap_or(0)]).into_owned()
    };
    assert_eq!(
        reply(begin("POST / HTTP/1.1\r\nhost: h\r\ncontent-length: 999999999999\r\n\r\n").await)
            .await,
        "HTTP/1.1 413"
    );
    let slow_body = begin("POST / HTTP/1.1\r\nhost: h\r\ncontent-length: 100\r\n\r\n{").await;
    let mut slow_heads = Vec::new();
    for _ in 0..1024 {
        slow_heads.push(begin("POST / HT").await);
    }
    assert_eq!(reply(begin("POST / HTTP/1.1\r\nhost: h\r\n\r\n").await).await, "HTTP/1.1 503");
    assert_eq!(reply(slow_body).await, "HTTP/1.1 408");
    for stream in slow_heads {
        assert!(!reply(stream).await.contains("200"));
    }
    assert_eq!(client().post(process.url("p/in")).body("{}").send().await.unwrap().status(), 200);
    assert!(process.peak_memory() < 150, "{} MiB", process.peak_memory());
}

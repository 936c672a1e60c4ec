//! The example that adds a sink through the library.

use std::path::Path;

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use crate::support::{Project, numbered_lines};

#[tokio::test]
async fn a_custom_sink_gets_the_runtimes_retries_and_dead_letters() {
    let server = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let project = Project::of(&format!(
        "sources: {{ in: {{ file: {{ path: in }} }} }}
sinks: {{ out: {{ line_server: {{ address: '{}' }}, ordered: all, retry: {{ backoff: 1ms }} }} }}",
        server.local_addr().unwrap()
    ));
    project.write("in", numbered_lines(0..2));
    let serve = async {
        let mut lines = Vec::new();
        for answer in ["", "ok\n", "too odd\n"] {
            let mut client = BufReader::new(server.accept().await.unwrap().0);
            lines.push((&mut client).lines().next_line().await.unwrap().unwrap());
            client.write_all(answer.as_bytes()).await.unwrap();
        }
        lines
    };
    // A whole `cargo test` builds the examples; with `--test`, add `--examples`.
    let example = Path::new(env!("CARGO_BIN_EXE_humpyard")).with_file_name("examples/custom_sink");
    let mut run = tokio::process::Command::new(example)
        .args(["run", "--admin", "off"])
        .current_dir(project.path(""))
        .spawn()
        .unwrap();
    let (lines, status) = tokio::join!(serve, run.wait());
    assert_eq!(lines, [r#"{"id":0}"#, r#"{"id":0}"#, r#"{"id":1}"#]);
    assert_eq!(
        (status.unwrap().code(), &project.dead_letters().await[0]["error"]),
        (Some(3), &"too odd".into())
    );
}

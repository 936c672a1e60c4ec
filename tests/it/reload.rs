//! Hot reload, with real files.

use std::io::Write;

use crate::support::{Humpyard, Project, Service, client, numbered_lines};

fn pipeline(version: u32) -> String {
    let stages = format!(
        "stages:\n  - script: body.version = {version}\n  - script: body.plugin = p::version()\n"
    );
    format!(
        "sources: {{ in: {{ file: {{ path: in.jsonl, follow: true }} }} }}\nsinks: {{ out: {{ file: {{ path: out.jsonl }} }} }}\n{stages}"
    )
}

async fn start() -> (Project, Humpyard) {
    let project = Project::of(&pipeline(1));
    project.write("plugins/p.rhai", "fn version() { 1 }");
    let process = project.start().await;
    (project, process)
}

/// The versions of the pipeline and the plugin that a new message meets.
async fn versions(project: &Project) -> [u64; 2] {
    let before = project.read("out.jsonl").lines().count();
    project.append("in.jsonl", "{}\n");
    let line = project.lines("out.jsonl", before + 1).await.pop().unwrap();
    ["version", "plugin"].map(|field| line[field].as_u64().unwrap())
}

#[tokio::test]
async fn each_way_of_saving_is_one_reload_and_never_of_half_a_file() {
    let (project, process) = start().await;
    process.reload(|| project.write("plugins/p.rhai", "fn version() { 2 }")).await;
    assert_eq!(versions(&project).await, [1, 2]);

    project.write("pipelines/.p.yaml.swp", "junk");
    project.write("pipelines/p.yaml~", pipeline(1));
    project.write("pipelines/p.yaml.tmp", pipeline(2));
    process
        .reload(|| {
            std::fs::rename(project.path("pipelines/p.yaml.tmp"), project.path("pipelines/p.yaml"))
                .unwrap();
        })
        .await;
    assert_eq!(versions(&project).await, [2, 2]);

    // The first half is a valid pipeline. It stays that way for as long as ten messages take.
    let text = pipeline(3);
    let (first, second) = text.split_at(text.find("stages").unwrap());
    let mut file = std::fs::File::create(project.path("pipelines/p.yaml")).unwrap();
    file.write_all(first.as_bytes()).unwrap();
    for _ in 0..10 {
        assert_eq!(versions(&project).await, [2, 2]);
    }
    process.reload(move || file.write_all(second.as_bytes()).unwrap()).await;
    assert_eq!(versions(&project).await, [3, 2]);

    project.write("pipelines/p.yaml", project.read("pipelines/p.yaml"));
    for _ in 0..5 {
        versions(&project).await;
    }
    assert_eq!(
        process.logs("reload").len(),
        3,
        "reading a file, or saving it unchanged, is no reload"
    );
    process.signal("HUP").await;
    process.logged("reloaded", 4).await;
}

#[tokio::test]
async fn a_bad_edit_leaves_the_old_version_running_and_shows_in_status() {
    let (project, process) = start().await;
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let listens = format!(
        "sources: {{ web: {{ http: {{ listen: '{}' }} }}, in:",
        taken.local_addr().unwrap()
    );
    let edits = [
        (pipeline(2).replace("= 2", "= (2"), "pipelines/p.yaml:4:30: invalid Rhai"),
        (String::new(), "the file is empty"),
        (pipeline(2).replace("sources: { in:", &listens), "Address already in use"),
    ];
    for (count, (text, error)) in (1..).zip(edits) {
        project.write("pipelines/p.yaml", text);
        process.logged("reload failed", count).await;
        let status = process.ask("status").await;
        assert!(status.contains(error), "{status}");
        assert_eq!(versions(&project).await, [1, 1]);
    }
    process.reload(|| project.write("pipelines/p.yaml", pipeline(2))).await;
    assert_eq!(versions(&project).await, [2, 1]);
    assert!(process.status().await["reloads"]["error"].is_null());
}

#[tokio::test]
async fn pipelines_come_and_go_with_their_files() {
    let (project, process) = start().await;
    let web = "sources: { in: { http: { listen: '127.0.0.1:0' } } }\nsinks: { out: { file: { path: web.jsonl } } }";
    process.reload(|| project.write("pipelines/new/web.yaml", web)).await;
    let send = async || client().post(process.url("web/in")).body("{\n}").send().await;
    assert_eq!(send().await.unwrap().status(), 200);
    project.lines("web.jsonl", 1).await;
    process.reload(|| std::fs::remove_dir_all(project.path("pipelines/new")).unwrap()).await;
    crate::support::until("the port is closed", async || send().await.is_err()).await;
}

#[tokio::test]
async fn messages_waiting_on_a_dead_url_reach_the_corrected_one_in_order() {
    let (mut dead, live) = (Service::ok(), Service::ok());
    dead.go_down().await;
    let sink = format!(
        "sinks: {{ out: {{ http: {{ url: '{}' }}, concurrency: 1, breaker: {{ cooldown: 1h }} }} }}",
        dead.url()
    );
    let project =
        Project::of(&format!("sources: {{ in: {{ file: {{ path: in.jsonl }} }} }}\n{sink}"));
    project.write("in.jsonl", numbered_lines(0..100));
    let mut process = project.start().await;
    process.shows("p/out", "state", "down").await;
    project.edit("pipelines/p.yaml", &dead.url(), &live.url());
    assert_eq!(process.exit_code().await, Some(0));
    assert!(live.accepted().iter().map(|body| body["id"].as_u64().unwrap()).eq(0..100));
}

#[tokio::test]
async fn a_hangup_reads_settings_from_files_again_and_a_script_can_log() {
    let project = Project::of(
        "sources: { in: { file: { path: in.jsonl, follow: true } } }\nstages: [script: log(body.note)]\nsinks: { out: { file: { path: '${file:name}' } } }",
    );
    project.write("name", "first.jsonl");
    let process = project.start().await;
    project.write("name", "second.jsonl");
    process.signal("HUP").await;
    process.logged("reloaded", 1).await;
    project.append("in.jsonl", "{\"note\":\"seen\"}\n");
    project.lines("second.jsonl", 1).await;
    process.logged("seen", 1).await;
}

//! `lookup` and `call`, and the `postgres` sink.

use serde_json::{Value, json};

use crate::support::brokers::{services, share_servers};
use crate::support::{Project, Reply, Service, json_lines, numbered_lines, unique, until};

const FROM_FILE: &str = "sources: { in: { file: { path: in.jsonl } } }\n";

fn looking_up(options: &str, keys: &[Value]) -> Project {
    let stages = format!(
        "stages:\n  - lookup: {{ key: body.k, into: found, {options} }}\n  - script: body = [ctx.found]\n"
    );
    let project = Project::of(&format!("{FROM_FILE}{stages}sinks: {{ out: {{ stdout: {{}} }} }}"));
    project.write(
        "in.jsonl",
        keys.iter().map(|key| format!("{}\n", json!({ "k": key }))).collect::<String>(),
    );
    project
}

async fn found(project: &Project) -> Vec<Value> {
    json_lines(&project.run(0).await.stdout).into_iter().map(|mut line| line[0].take()).collect()
}

#[tokio::test]
async fn a_file_of_any_kind_gives_the_record_or_nothing() {
    let files = [
        ("t.csv", ", column: id", "Members\n\nID;name\n7;Ann\n"),
        ("t.json", ", column: id", "\u{feff}[\n{\"id\": 7, \"name\": \"Ann\"}]"),
        ("t.jsonl", ", column: id", "{\"id\": \"7\", \"name\": \"Ann\"}\n"),
        ("t.yaml", "", "7: { name: Ann }\n"),
    ];
    for (name, column, content) in files {
        let project =
            looking_up(&format!("file: {name}{column}"), &[json!(7), json!("7"), json!(8)]);
        project.write(name, content);
        let names: Vec<_> =
            found(&project).await.iter().map(|record| record["name"].clone()).collect();
        assert_eq!(names, [json!("Ann"), json!("Ann"), Value::Null], "{name}");
    }
    let project = looking_up("file: t.csv, column: id", &[]);
    project.write("t.csv", "id,name\n7,Ann\n7,Bo\n");
    assert!(
        project
            .run(2)
            .await
            .stderr
            .contains("t.csv: line 3: an earlier record also has the id `7`")
    );
}

#[tokio::test]
async fn a_changed_file_is_read_again_and_a_broken_one_is_not() {
    let stages = "stages: [lookup: { key: 1, into: found, file: t.csv, column: id }, script: body.name = ctx.found.name]";
    let project = Project::of(&format!(
        "sources: {{ in: {{ schedule: {{ every: 20ms }} }} }}\n{stages}\nsinks: {{ out: {{ file: {{ path: out }} }} }}"
    ));
    project.write("t.csv", "id,name\n1,old\n");
    let process = project.start().await;
    project.write("t.csv", "name\nbroken\n");
    process.logged("a lookup's file cannot be read", 1).await;
    project.write("t.csv", "id,name\n1,new\n");
    until("the new record is used", async || project.read("out").contains("new")).await;
    assert!(
        project
            .lines("out", 1)
            .await
            .iter()
            .all(|line| line["name"] == "old" || line["name"] == "new")
    );
}

#[tokio::test]
async fn misses_of_one_key_make_one_request_and_an_outage_is_waited_out() {
    let mut refusals = 0..2;
    let service = Service::answering(move |request| match request.uri.as_str() {
        "/b" if refusals.next().is_some() => Reply::from(503),
        "/none" => 404.into(),
        path => json!({ "path": path }).into(),
    });
    let keys: Vec<_> =
        ["a", "none"].iter().cycle().take(3000).chain(&["b"]).map(|key| json!(key)).collect();
    let records = found(&looking_up(
        &format!("http: {{ url: '{}/{{{{ key }}}}' }}, cache: 1h", service.url()),
        &keys,
    ))
    .await;
    assert_eq!(
        (&records[2998..], service.count()),
        (&[json!({ "path": "/a" }), Value::Null, json!({ "path": "/b" })][..], 5)
    );
}

#[tokio::test]
async fn a_call_retries_like_a_sink_and_passes_its_reply_on() {
    let mut failures = 0..1;
    let service = Service::answering(move |request| match request.body["id"].as_u64().unwrap() {
        1 if failures.next().is_some() => Reply::from(500),
        2 => 400.into(),
        id => json!({ "twice": id * 2 }).into(),
    });
    let call = format!(
        "call: {{ http: {{ url: '{}' }}, into: reply, retry: {{ backoff: 10ms }} }}\n    concurrency: 2",
        service.url()
    );
    let project = Project::of(&format!(
        "{FROM_FILE}stages:\n  - script: key = 1\n  - {call}\n  - script: body = ctx.reply.twice\nsinks: {{ out: {{ stdout: {{}} }} }}"
    ));
    project.write("in.jsonl", numbered_lines(0..4));
    assert_eq!(project.run(3).await.stdout, "0\n2\n6\n");
    assert_eq!(project.dead_letters().await[0]["step"], "call");
}

#[tokio::test]
#[ignore = "needs Redis"]
async fn redis_gives_strings_json_and_hashes() {
    let (_servers, prefix) = (share_servers().await, unique("test"));
    for command in [
        &["set", "text", "plain"][..],
        &["set", "json", "{\"n\": 1}"],
        &["hset", "hash", "name", "Ann"],
    ] {
        services(
            &[&["tool", "redis", command[0], &format!("{prefix}{}", command[1])], &command[2..]]
                .concat(),
        )
        .await;
    }
    let project = looking_up(
        &format!("redis: {{ url: '${{REDIS_URL}}', prefix: {prefix} }}"),
        &["text", "json", "hash", "none"].map(Value::from),
    );
    assert_eq!(
        found(&project).await,
        [json!("plain"), json!({ "n": 1 }), json!({ "name": "Ann" }), Value::Null]
    );

    let project = project.env(
        "REDIS_URL",
        format!("redis://:hunter2@127.0.0.1:{}", services(&["get", "redis_port"]).await),
    );
    let process = project.start().await;
    assert!(!process.shows("p/lookup", "state", "down").await.to_string().contains("hunter2"));
}

async fn sql(statement: &str) -> String {
    services(&["tool", "postgres", statement]).await
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn postgres_gives_the_first_row_over_tls() {
    let (_servers, table) = (share_servers().await, unique("t").replace('-', "_"));
    sql(&format!(
        "create table {table} (id int, name text); insert into {table} values (7, 'Ann')"
    ))
    .await;
    let query = format!(
        "select name, ssl from {table}, pg_stat_ssl where id = $1 and pid = pg_backend_pid();"
    );
    let tls = format!("tls: {{ ca: {}/ca.pem }}", services(&["get", "tls"]).await);
    let project = looking_up(
        &format!("postgres: {{ url: '${{POSTGRES_URL}}', query: '{query}', {tls} }}"),
        &[json!(7), json!("8")],
    );
    assert_eq!(found(&project).await, [json!({ "name": "Ann", "ssl": true }), Value::Null]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn the_postgres_sink_binds_values_and_one_bad_row_costs_only_itself() {
    let (_servers, table) = (share_servers().await, unique("t").replace('-', "_"));
    sql(&format!("create table {table} (id int primary key, note text, at timestamptz, amount numeric, tags text[], doc jsonb)")).await;
    let sink = format!(
        "postgres: {{ url: '${{POSTGRES_URL}}', query: 'insert into {table} values ($1, $2, $3, $4, $5, $6)', args: [body.id, body.note, body.at, body.amount, body.tags, body.doc] }}"
    );
    let project = Project::of(&format!("{FROM_FILE}sinks: {{ out: {{ {sink} }} }}"));
    let full = r#"{"id":-1,"note":"'); drop table x; --","at":"2030-01-31T17:00:00+01:00","amount":12345678901234567890.10,"tags":["a\"b",null],"doc":{"n":[1]}}"#;
    project.write(
        "in.jsonl",
        format!(
            "{full}\n{}{{\"id\":5}}\n{{\"id\":\"x\"}}\n{}",
            numbered_lines(0..1500),
            numbered_lines(1500..3000)
        ),
    );
    project.run(3).await;
    assert_eq!(sql(&format!("select count(*), count(note) from {table}")).await, "3001|1");
    let stored = sql(&format!(
        "select note, at at time zone 'UTC', amount, tags[1], doc from {table} where id = -1"
    ))
    .await;
    assert_eq!(
        stored,
        r#"'); drop table x; --|2030-01-31 16:00:00|12345678901234567890.10|a"b|{"n": [1]}"#
    );
    let errors: Vec<_> =
        project.dead_letters().await.iter().map(|letter| letter["error"].to_string()).collect();
    assert!(
        matches!(&errors[..], [first, second] if first.contains("duplicate key") && second.contains("invalid input syntax")),
        "{errors:?}"
    );
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn the_postgres_sink_goes_on_after_losing_its_connection() {
    let (_servers, table) = (share_servers().await, unique("t").replace('-', "_"));
    sql(&format!("create table {table} (id int)")).await;
    let sink = format!(
        "postgres: {{ url: '${{POSTGRES_URL}}?application_name={table}', query: 'insert into {table} values ($1)', args: '[body.id]' }}"
    );
    let project = Project::of(&format!(
        "sources: {{ in: {{ file: {{ path: in.jsonl, follow: true }} }} }}\nsinks: {{ out: {{ {sink}, retry: {{ attempts: 1 }} }} }}"
    ));
    let process = project.start().await;
    for round in 1..=2 {
        project.append("in.jsonl", &numbered_lines(0..10));
        process.shows("p/out", "passed", round * 10).await;
        assert_eq!(sql(&format!("select pg_terminate_backend(pid) from pg_stat_activity where application_name = '{table}'")).await, "t");
    }
    assert_eq!(sql(&format!("select count(*) from {table}")).await, "20");
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_row_that_fails_for_a_reason_of_its_own_does_not_take_its_batch_along() {
    use crate::support::brokers::{new_store, services, share_servers};
    let (_servers, url) = (share_servers().await, new_store().await);
    let schema = url.rsplit("%3D").next().unwrap();
    let guard = "BEGIN IF n = 7 THEN RAISE insufficient_privilege; END IF; RETURN n; END";
    let setup = format!(
        "CREATE TABLE {schema}.t (n int); CREATE FUNCTION {schema}.guard(n int) RETURNS int AS '{guard}' LANGUAGE plpgsql"
    );
    services(&["tool", "postgres", &setup]).await;
    let project = Project::of(&format!(
        "sources: {{ in: {{ file: {{ path: in }} }} }}
sinks: {{ out: {{ postgres: {{ url: '{url}', query: 'INSERT INTO t VALUES (guard($1))', args: [body.id] }}, retry: {{ attempts: 1 }} }} }}"
    ));
    project.write("in", crate::support::numbered_lines(0..20));
    project.run(3).await;
    assert_eq!(
        services(&["tool", "postgres", &format!("SELECT count(*) FROM {schema}.t")]).await,
        "19"
    );
}

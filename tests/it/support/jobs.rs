//! A client of an `http` source's jobs.

use serde_json::Value;

use super::{client, eventually};

pub const TOKEN: &str = "s3cret";

/// Posts a form with these fields after the file, and returns the job's path.
pub async fn upload(url: &str, file: &[u8], fields: &[(&str, &str)]) -> String {
    let mut form = [
        b"--edge\r\nContent-Disposition: form-data; name=\"file\"; filename=\"list\"\r\n\r\n",
        file,
    ]
    .concat();
    for (name, value) in fields {
        form.extend(
            format!("\r\n--edge\r\nContent-Disposition: form-data; name=\"{name}\"\r\n\r\n{value}")
                .bytes(),
        );
    }
    form.extend(b"\r\n--edge--\r\n");
    let request = client()
        .post(url)
        .bearer_auth(TOKEN)
        .header("content-type", "multipart/form-data; boundary=edge");
    let reply = request.body(form).send().await.unwrap();
    assert_eq!(reply.status(), 202);
    let path = reply.headers()["location"].to_str().unwrap().to_owned();
    assert_eq!(
        path,
        format!("/jobs/{}", reply.json::<Value>().await.unwrap()["job"].as_str().unwrap())
    );
    path
}

/// `url` is any of the listener's.
pub fn get(url: &str, path: &str) -> reqwest::RequestBuilder {
    client().get(reqwest::Url::parse(url).unwrap().join(path).unwrap()).bearer_auth(TOKEN)
}

/// Checks, every time, that the counts add up.
pub async fn progress(url: &str, job: &str) -> Value {
    let progress: Value = get(url, job).send().await.unwrap().json().await.unwrap();
    let count = |name: &str| progress[name].as_u64().unwrap_or_else(|| panic!("{progress}"));
    assert_eq!(
        count("delivered") + count("discarded") + count("dead") + count("pending"),
        count("total"),
        "{progress}"
    );
    let explained: u64 = progress["reasons"]
        .as_object()
        .unwrap()
        .values()
        .map(|count| count.as_u64().unwrap())
        .sum();
    assert_eq!(explained, count("discarded") + count("dead"), "{progress}");
    progress
}

pub async fn done(url: &str, job: &str) -> Value {
    eventually("the job is done", async || {
        Some(progress(url, job).await).filter(|progress| progress["state"] == "done")
    })
    .await
}

pub async fn failures(url: &str, job: &str) -> Vec<Value> {
    get(url, &format!("{job}/failures")).send().await.unwrap().json().await.unwrap()
}

/// Each failure's line and reason.
pub async fn failed_lines(url: &str, job: &str) -> Vec<String> {
    failures(url, job)
        .await
        .iter()
        .map(|failure| format!("{} {}", failure["line"], failure["reason"].as_str().unwrap()))
        .collect()
}

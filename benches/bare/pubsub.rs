//! Pub/Sub's REST API, a thousand messages to a request.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::file::{Output, each_line};
use crate::support::brokers::variable;
use crate::support::client;

const BATCH: usize = 1000;

#[derive(Serialize, Deserialize)]
struct Message {
    data: String,
}

#[derive(Serialize)]
struct Publish<'a> {
    messages: &'a [Message],
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Pulled {
    #[serde(default)]
    received_messages: Vec<Received>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Received {
    ack_id: String,
    message: Message,
}

async fn post(http: &reqwest::Client, path: &str, body: &impl Serialize) -> reqwest::Response {
    let url = format!("http://{}/v1/projects/test/{path}", variable("PUBSUB_EMULATOR_HOST"));
    http.post(url).json(body).send().await.unwrap().error_for_status().unwrap()
}

pub async fn publish(topic: &str) {
    let (http, mut messages) = (client(), Vec::new());
    each_line(|line| messages.push(Message { data: STANDARD.encode(line) }));
    for messages in messages.chunks(BATCH) {
        post(&http, &format!("topics/{topic}:publish"), &Publish { messages })
            .await
            .bytes()
            .await
            .unwrap();
    }
}

pub async fn pull(subscription: &str) {
    let (http, mut out) = (client(), Output::new());
    loop {
        let pulled = post(
            &http,
            &format!("subscriptions/{subscription}:pull"),
            &json!({ "maxMessages": BATCH }),
        )
        .await;
        let mut ids = Vec::new();
        for Received { ack_id, message } in pulled.json::<Pulled>().await.unwrap().received_messages
        {
            STANDARD.decode_vec(message.data, &mut out.lines).unwrap();
            out.end_line();
            ids.push(ack_id);
        }
        if !ids.is_empty() {
            out.sync();
            post(
                &http,
                &format!("subscriptions/{subscription}:acknowledge"),
                &json!({ "ackIds": ids }),
            )
            .await;
        }
    }
}

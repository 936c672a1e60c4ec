//! The messages that this process has pulled, and the task that keeps them from going to others.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use reqwest::StatusCode;
use serde_json::json;
use tokio::sync::Notify;

use super::api::Api;

/// How soon after a crash its messages go to another worker.
const LEASE_SECONDS: u32 = 15;
/// Well within the shortest deadline that a subscription can have, which is 10 s.
const EXTEND_EVERY: Duration = Duration::from_secs(3);
const RETRY: Duration = Duration::from_millis(500);
/// A request can have 512 kB.
const IDS_PER_REQUEST: usize = 1000;

pub struct Leases {
    pub api: Arc<Api>,
    pub subscription: String,
    state: Mutex<State>,
    has_answers: Notify,
    /// Some have been answered, so there is room for more.
    pub has_room: Notify,
}

#[derive(Default)]
struct State {
    /// By ticket. Each stays until the server has heard its outcome.
    held: HashMap<u64, Lease>,
    tickets: HashMap<String, u64>,
    issued: u64,
}

struct Lease {
    message_id: String,
    ack_id: String,
    is_safe: Option<bool>,
}

impl Leases {
    pub fn new(api: Arc<Api>, subscription: String) -> Self {
        let (state, has_answers, has_room) = Default::default();
        Self { api, subscription, state, has_answers, has_room }
    }

    pub fn len(&self) -> usize {
        self.state.lock().held.len()
    }

    /// Gives the message a ticket, unless it is one that is held already and has come again.
    pub fn admit(&self, message_id: &str, ack_id: String) -> Option<u64> {
        let State { held, tickets, issued } = &mut *self.state.lock();
        if let Some(lease) = tickets.get(message_id).and_then(|ticket| held.get_mut(ticket))
            && lease.is_safe != Some(false)
        {
            lease.ack_id = ack_id;
            return None;
        }
        *issued += 1;
        tickets.insert(message_id.into(), *issued);
        held.insert(*issued, Lease { message_id: message_id.into(), ack_id, is_safe: None });
        Some(*issued)
    }

    /// What is not safe is handed back.
    pub fn settle(&self, outcomes: impl Iterator<Item = (u64, bool)>) {
        let mut state = self.state.lock();
        for (ticket, is_safe) in outcomes {
            state.held.entry(ticket).and_modify(|lease| lease.is_safe = Some(is_safe));
        }
        self.has_answers.notify_one();
    }

    pub async fn keep(self: Arc<Self>) {
        let extend = async {
            loop {
                tokio::time::sleep(EXTEND_EVERY).await;
                for (_, ack_ids) in self.chunks(|is_safe| is_safe != Some(false)) {
                    // One that fails is made up for by the next.
                    _ = tokio::time::timeout(
                        EXTEND_EVERY,
                        self.set_deadline(&ack_ids, LEASE_SECONDS),
                    )
                    .await;
                }
            }
        };
        let answer = async {
            loop {
                self.has_answers.notified().await;
                self.answer().await;
            }
        };
        tokio::join!(extend, answer);
    }

    /// Returns once the server has heard every outcome so far.
    pub async fn answer(&self) {
        for is_safe in [true, false] {
            for (tickets, ack_ids) in self.chunks(|outcome| outcome == Some(is_safe)) {
                let tell = async || match is_safe {
                    true => {
                        self.api
                            .post(
                                &format!("{}:acknowledge", self.subscription),
                                &json!({ "ackIds": ack_ids }),
                            )
                            .await
                    }
                    false => self.set_deadline(&ack_ids, 0).await,
                };
                // An id that has expired is refused for good. Its message comes again.
                while tell().await.is_err_and(|refusal| {
                    !matches!(refusal.status, Some(StatusCode::BAD_REQUEST | StatusCode::NOT_FOUND))
                }) {
                    tokio::time::sleep(RETRY).await;
                }
                self.forget(&tickets, &ack_ids);
            }
        }
    }

    fn forget(&self, answered: &[u64], ack_ids: &[String]) {
        let State { held, tickets, .. } = &mut *self.state.lock();
        for (ticket, ack_id) in answered.iter().zip(ack_ids) {
            if held.get(ticket).is_some_and(|lease| lease.ack_id != *ack_id) {
                self.has_answers.notify_one();
            } else if let Some(lease) =
                held.remove(ticket).filter(|lease| tickets.get(&lease.message_id) == Some(ticket))
            {
                tickets.remove(&lease.message_id);
            }
        }
        self.has_room.notify_one();
    }

    /// The tickets and acknowledgement ids of those with a wanted outcome, oldest first.
    fn chunks(&self, is_wanted: impl Fn(Option<bool>) -> bool) -> Vec<(Vec<u64>, Vec<String>)> {
        let state = self.state.lock();
        let mut chosen =
            Vec::from_iter(state.held.iter().filter(|(_, lease)| is_wanted(lease.is_safe)));
        chosen.sort_unstable_by_key(|(ticket, _)| **ticket);
        let ids = |chunk: &[(&u64, &Lease)]| {
            chunk.iter().map(|(ticket, lease)| (**ticket, lease.ack_id.clone())).unzip()
        };
        chosen.chunks(IDS_PER_REQUEST).map(ids).collect()
    }

    async fn set_deadline(
        &self,
        ack_ids: &[String],
        seconds: u32,
    ) -> Result<(), super::api::Refusal> {
        let request = json!({ "ackIds": ack_ids, "ackDeadlineSeconds": seconds });
        self.api.post(&format!("{}:modifyAckDeadline", self.subscription), &request).await
    }
}

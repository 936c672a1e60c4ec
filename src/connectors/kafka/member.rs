//! What the client calls when partitions come and go.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer as _, ConsumerContext, Rebalance};
use rdkafka::error::{KafkaError, KafkaResult};
use rdkafka::{ClientContext, Offset, TopicPartitionList};

use super::buffer::Shared;
use super::client::Complaints;
use super::source::Start;

const PIN_TIMEOUT: Duration = Duration::from_secs(10);

pub type Consumer = BaseConsumer<Member>;

pub struct Member {
    shared: Arc<Shared>,
    pub complaints: Complaints,
}

impl Member {
    pub fn new(shared: &Arc<Shared>) -> Self {
        Self { shared: Arc::clone(shared), complaints: Complaints::default() }
    }
}

impl ClientContext for Member {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        self.complaints.log(level, facility, message);
    }

    fn error(&self, error: KafkaError, reason: &str) {
        self.complaints.error(error, reason);
    }
}

impl ConsumerContext for Member {
    fn pre_rebalance(&self, consumer: &Consumer, rebalance: &Rebalance<'_>) {
        let source = &*self.shared.setup.station.path;
        match rebalance {
            Rebalance::Assign(assigned) => {
                tracing::info!(source, partitions = assigned.count(), "rebalance: assigned");
                if self.shared.plan.start == Start::Latest
                    && let Err(error) = pin_start(consumer, assigned)
                {
                    tracing::warn!(source, %error, "cannot commit the offsets to start at");
                }
            }
            Rebalance::Revoke(revoked) => {
                if !self.shared.state.lock().closing {
                    tracing::info!(source, partitions = revoked.count(), "rebalance: revoked");
                }
                self.shared.revoke(consumer, revoked);
                // A pause would otherwise still be in force if they came back.
                _ = consumer.resume(revoked);
            }
            Rebalance::Error(error) => self.shared.report(Some(error.to_string())),
        }
    }
}

/// Commits the end of every partition of a topic that the group has never read. Whatever has no offset
/// after that is a partition that was added, and is read from its start.
fn pin_start(consumer: &Consumer, assigned: &TopicPartitionList) -> KafkaResult<()> {
    let mut ends = TopicPartitionList::new();
    for topic in BTreeSet::from_iter(assigned.elements().iter().map(|each| each.topic().to_owned()))
    {
        let (metadata, mut all) =
            (consumer.fetch_metadata(Some(&topic), PIN_TIMEOUT)?, TopicPartitionList::new());
        for partition in metadata.topics().iter().flat_map(|topic| topic.partitions()) {
            all.add_partition(&topic, partition.id());
        }
        let committed = consumer.committed_offsets(all, PIN_TIMEOUT)?;
        if committed.elements().iter().any(|each| each.offset() != Offset::Invalid) {
            continue;
        }
        for number in committed.elements().iter().map(|each| each.partition()) {
            let end = Offset::Offset(consumer.fetch_watermarks(&topic, number, PIN_TIMEOUT)?.1);
            ends.add_partition_offset(&topic, number, end)?;
            // So that this member starts there even if the commit fails.
            assigned
                .find_partition(&topic, number)
                .map_or(Ok(()), |mut own| own.set_offset(end))?;
        }
    }
    if ends.count() == 0 { Ok(()) } else { consumer.commit(&ends, CommitMode::Sync) }
}

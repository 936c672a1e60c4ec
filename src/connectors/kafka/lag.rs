//! How far the group is behind, on the partitions that this member has. It asks the brokers, since the
//! client's own figure stands still while a partition is paused, which is when lag matters.

use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use rdkafka::Offset;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::KafkaResult;

use crate::flow::{Backlog, Counters};

const EVERY: Duration = Duration::from_secs(3);
const TIMEOUT: Duration = Duration::from_secs(1);

/// Blocks until the sender of `stop` is dropped.
pub fn follow(
    consumer: &BaseConsumer<impl ConsumerContext>,
    counters: &Counters,
    stop: &Receiver<()>,
) {
    while stop.recv_timeout(EVERY) == Err(RecvTimeoutError::Timeout) {
        let lag = measure(consumer).ok();
        *counters.backlog.lock() = lag.map(Backlog::Messages);
    }
    *counters.backlog.lock() = None;
}

fn measure(consumer: &BaseConsumer<impl ConsumerContext>) -> KafkaResult<u64> {
    let assigned = consumer.assignment()?;
    if assigned.count() == 0 {
        return Ok(0);
    }
    let edge = |which| {
        let mut asked = assigned.clone();
        asked.set_all_offsets(which)?;
        consumer.offsets_for_times(asked, TIMEOUT)
    };
    let (starts, ends) = (edge(Offset::Beginning)?, edge(Offset::End)?);
    let committed = consumer.committed_offsets(assigned, TIMEOUT)?;
    let behind = |end: &rdkafka::topic_partition_list::TopicPartitionListElem<'_>| {
        let offsets = [&starts, &committed]
            .map(|list| list.find_partition(end.topic(), end.partition())?.offset().to_raw());
        u64::try_from(end.offset().to_raw()? - offsets.into_iter().max()??.max(0)).ok()
    };
    Ok(ends.elements().iter().filter_map(behind).sum())
}

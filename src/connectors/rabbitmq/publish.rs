//! Publishes a batch, pipelined, and finds out what became of each message.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use arc_swap::ArcSwapOption;
use futures_util::future::join_all;
use lapin::message::BasicReturnMessage;
use lapin::options::{BasicPublishOptions, ConfirmSelectOptions, QueueDeclareOptions};
use lapin::protocol::{AMQPErrorKind, AMQPSoftError};
use lapin::types::{AMQPValue, FieldTable, ShortString};
use lapin::{BasicProperties, Channel, Confirmation, Connection};
use parking_lot::Mutex;

use super::broker::{Broker, Name, describe};
use super::properties;
use crate::flow::{Sent, Verdict};

/// Room in a frame for the properties other than the table of headers.
const PROPERTIES_ALLOWANCE: usize = 2560;

pub struct Publication<'a> {
    pub exchange: ShortString,
    pub routing_key: ShortString,
    pub mandatory: bool,
    pub properties: BasicProperties,
    pub payload: &'a [u8],
}

pub struct Publisher {
    pub broker: Broker,
    link: ArcSwapOption<Link>,
    connecting: tokio::sync::Mutex<()>,
    /// The largest payload that the broker has taken. Its limit cannot be asked for.
    proven_size: AtomicUsize,
    depth_error: Mutex<Option<String>>,
}

struct Link {
    connection: Connection,
    /// Each batch in flight has a channel to itself, so that returns cannot stray between batches.
    idle: Mutex<Vec<Channel>>,
}

impl Publisher {
    pub fn new(broker: Broker) -> Self {
        let (link, connecting, proven_size, depth_error) = Default::default();
        Self { broker, link, connecting, proven_size, depth_error }
    }

    pub async fn warm_up(&self) {
        if let Err(error) = self.link().await {
            tracing::warn!(error, "cannot connect to RabbitMQ, or declare there");
        }
    }

    pub fn is_blocked(&self) -> bool {
        self.link.load().as_ref().is_some_and(|link| link.connection.status().blocked())
    }

    async fn link(&self) -> Result<Arc<Link>, String> {
        let _turn = self.connecting.lock().await;
        if let Some(link) =
            self.link.load_full().filter(|link| link.connection.status().connected())
        {
            return Ok(link);
        }
        let link = Arc::new(Link {
            connection: self.broker.connect("humpyard sink").await?,
            idle: Mutex::default(),
        });
        self.link.store(Some(Arc::clone(&link)));
        self.proven_size.store(0, Relaxed);
        Ok(link)
    }

    /// How many messages are ready in the queue.
    pub async fn depth(&self, queue: &Name) -> Result<u32, String> {
        let ask = async {
            let link = self.link().await?;
            let channel = link.channel().await?;
            let passive = QueueDeclareOptions { passive: true, ..Default::default() };
            let queue =
                channel.queue_declare(queue.0.clone(), passive, FieldTable::default()).await;
            link.idle.lock().push(channel);
            queue.map(|queue| queue.message_count()).map_err(|error| describe(&error))
        };
        let depth = ask.await;
        *self.depth_error.lock() = depth.clone().err();
        depth
    }

    pub fn depth_error(&self) -> Option<String> {
        self.depth_error.lock().clone()
    }

    /// The broker closes the channel on a message that is too large, which leaves the fate of the
    /// others unknown. So one larger than any before it goes alone.
    pub async fn publish(&self, mut rest: &[Result<Publication<'_>, Verdict>]) -> Sent {
        let link = match self.link().await {
            Ok(link) => link,
            Err(error) => return Sent::All(Verdict::unavailable(error)),
        };
        let mut verdicts = Vec::with_capacity(rest.len());
        while !rest.is_empty()
            && !verdicts.iter().any(|verdict| matches!(verdict, Verdict::Unavailable { .. }))
        {
            let size = |each: &Result<Publication<'_>, _>| {
                each.as_ref().map_or(0, |each| each.payload.len())
            };
            let proven =
                rest.iter().take_while(|each| size(each) <= self.proven_size.load(Relaxed)).count();
            let run;
            (run, rest) = rest.split_at(proven.max(1));
            verdicts.extend(link.publish_apart_if_refused(run).await);
            if proven == 0
                && matches!(verdicts.last(), Some(Verdict::Delivered | Verdict::Failed { .. }))
            {
                self.proven_size.fetch_max(size(&run[0]), Relaxed);
            }
        }
        Sent::Each(verdicts)
    }
}

impl Link {
    async fn channel(&self) -> Result<Channel, String> {
        let idle = std::iter::from_fn(|| self.idle.lock().pop())
            .find(|channel| channel.status().connected());
        let open = async {
            let channel = self.connection.create_channel().await?;
            channel.confirm_select(ConfirmSelectOptions::default()).await.map(|()| channel)
        };
        match idle {
            Some(channel) => Ok(channel),
            None => open.await.map_err(|error| describe(&error)),
        }
    }

    /// The broker closes the channel without saying for which message, so those in doubt go again alone.
    async fn publish_apart_if_refused(
        &self,
        run: &[Result<Publication<'_>, Verdict>],
    ) -> Vec<Verdict> {
        let mut verdicts = self.publish(run).await;
        for (alone, verdict) in run.chunks(1).zip(&mut verdicts) {
            if *verdict == Verdict::Unsent {
                *verdict = self.publish(alone).await.pop().unwrap_or(Verdict::Unsent);
            }
            if matches!(verdict, Verdict::Unavailable { .. }) {
                break;
            }
        }
        verdicts
    }

    async fn publish(&self, run: &[Result<Publication<'_>, Verdict>]) -> Vec<Verdict> {
        let channel = match self.channel().await {
            Ok(channel) => channel,
            Err(error) => return vec![Verdict::unavailable(error); run.len()],
        };
        let (mut verdicts, mut returned) = (Vec::with_capacity(run.len()), Vec::new());
        // `join_all` starts its futures in order, and each queues its frames when it starts.
        for outcome in
            join_all(run.iter().map(|each| self.publish_one(&channel, each, run.len()))).await
        {
            verdicts.push(match outcome {
                Ok(confirmation) => {
                    let taken = confirmation.is_ack();
                    returned.extend(confirmation.take_message());
                    if taken {
                        Verdict::Delivered
                    } else {
                        Verdict::failed("the broker refused the message (nack)")
                    }
                }
                Err(verdict) => verdict,
            });
        }
        blame_returns(run, &returned, &mut verdicts);
        self.idle.lock().push(channel);
        verdicts
    }

    async fn publish_one(
        &self,
        channel: &Channel,
        publication: &Result<Publication<'_>, Verdict>,
        run_length: usize,
    ) -> Result<Confirmation, Verdict> {
        let publication = publication.as_ref().map_err(Clone::clone)?;
        self.check_headers(publication)?;
        let Publication { exchange, routing_key, mandatory, properties, payload } = publication;
        let options = BasicPublishOptions { mandatory: *mandatory, immediate: false };
        let published = channel.basic_publish(
            exchange.clone(),
            routing_key.clone(),
            options,
            payload,
            properties.clone(),
        );
        async { published.await?.await }.await.map_err(|error| classify(&error, run_length))
    }

    /// Headers that overflow a frame would close the whole connection.
    fn check_headers(&self, publication: &Publication<'_>) -> Result<(), Verdict> {
        let Some(table) = publication.properties.headers() else { return Ok(()) };
        let size =
            properties::encode(&AMQPValue::FieldTable(table.clone())).len() + PROPERTIES_ALLOWANCE;
        let frame_max = self.connection.configuration().frame_max() as usize;
        if size > frame_max {
            Err(Verdict::rejected(format!("the headers do not fit a frame of {frame_max} bytes")))
        } else {
            Ok(())
        }
    }
}

/// The client attaches a returned message to whichever confirmation comes next, so each is matched to
/// its publication by content.
fn blame_returns(
    run: &[Result<Publication<'_>, Verdict>],
    returned: &[BasicReturnMessage],
    verdicts: &mut [Verdict],
) {
    for BasicReturnMessage { delivery, reply_text, .. } in returned {
        let is_it = |each: &Publication<'_>| {
            each.properties.message_id() == delivery.properties.message_id()
                && each.routing_key == delivery.routing_key
                && each.payload == delivery.data
        };
        let mut candidates =
            run.iter().zip(&mut *verdicts).filter(|(_, verdict)| **verdict == Verdict::Delivered);
        if let Some((_, verdict)) = candidates.find(|(each, _)| each.as_ref().is_ok_and(is_it)) {
            let (exchange, key) = (&delivery.exchange, &delivery.routing_key);
            *verdict = Verdict::failed(format!(
                "unroutable: exchange `{exchange}`, routing key `{key}` ({reply_text})"
            ));
        }
    }
}

fn classify(error: &lapin::Error, published_together: usize) -> Verdict {
    let lapin::ErrorKind::ProtocolError(refusal) = error.kind() else {
        return Verdict::unavailable(error);
    };
    match refusal.kind() {
        AMQPErrorKind::Soft(_) if published_together > 1 => Verdict::Unsent,
        AMQPErrorKind::Soft(AMQPSoftError::PRECONDITIONFAILED) => {
            Verdict::rejected(describe(error))
        }
        AMQPErrorKind::Soft(_) => Verdict::failed(describe(error)),
        AMQPErrorKind::Hard(_) => Verdict::unavailable(describe(error)),
    }
}

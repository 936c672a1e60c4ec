//! One connection to one broker.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use futures_util::StreamExt;
use magnetar_proto::pb::{self, BaseCommand, MessageMetadata, ServerError};
use parking_lot::Mutex;
use prost::Message as _;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufWriter};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use tokio::time::timeout;
use tokio_util::codec::{FramedRead, LengthDelimitedCodec};
use tokio_util::task::AbortOnDropHandle;

use super::command;
use super::entry::take;
use crate::units::MIB;

pub const TIMEOUT: Duration = Duration::from_secs(30);
const PING_EVERY: Duration = Duration::from_secs(10);
const PROTOCOL_VERSION: i32 = 19;
const MAX_FRAME: usize = 256 * MIB;
/// Permits count messages, which may turn out far larger than those before them.
const MAX_UNREAD: usize = 32 * MIB;
const DEFAULT_MAX_ENTRY: usize = 5 * MIB;

/// What brokers send unasked.
pub enum Event {
    Entry(Box<Delivery>),
    /// A producer's id and a sequence number, and whether that entry was stored.
    Receipt((u64, u64), Result<(), Refusal>),
    /// Everything must be opened anew.
    Broken(String),
}

pub struct Delivery {
    pub command: pb::CommandMessage,
    /// `None` if the entry is damaged, or has a key or a property that is not UTF-8.
    pub metadata: Option<MessageMetadata>,
    pub body: Bytes,
    _memory: OwnedSemaphorePermit,
}

#[derive(Clone, Debug)]
pub struct Refusal {
    /// `None` if the broker could not be asked.
    pub code: Option<ServerError>,
    pub text: String,
}

impl Refusal {
    pub fn new(code: ServerError, text: &str) -> Self {
        Self { code: Some(code), text: format!("{text} ({})", code.as_str_name()) }
    }
}

impl<T: std::fmt::Display> From<T> for Refusal {
    fn from(error: T) -> Self {
        Self { code: None, text: error.to_string() }
    }
}

type Replies = Arc<Mutex<Result<HashMap<u64, oneshot::Sender<BaseCommand>>, String>>>;

pub struct Connection {
    outgoing: mpsc::UnboundedSender<Bytes>,
    /// Once the connection has broken, why.
    replies: Replies,
    requests: AtomicU64,
    pub max_entry: usize,
    _task: AbortOnDropHandle<()>,
}

impl Connection {
    pub async fn open(
        stream: impl AsyncRead + AsyncWrite + Send + 'static,
        hello: pb::CommandConnect,
        events: mpsc::UnboundedSender<Event>,
    ) -> Result<Self, Refusal> {
        let (reader, writer) = tokio::io::split(stream);
        let ((outgoing, queued), replies) =
            (mpsc::unbounded_channel(), Replies::new(Mutex::new(Ok(HashMap::new()))));
        let inbox = Inbox { outgoing: outgoing.clone(), replies: Arc::clone(&replies), events };
        let task = tokio::spawn(async move {
            let Err(error) = tokio::select! {
                ended = inbox.read(reader) => ended,
                ended = write(writer, queued) => ended.map_err(|error| error.to_string()),
            };
            *inbox.replies.lock() = Err(error.clone());
            _ = inbox.events.send(Event::Broken(error));
        });
        let _task = AbortOnDropHandle::new(task);
        let connection = Self { outgoing, replies, requests: 0.into(), max_entry: 0, _task };
        let hello = pb::CommandConnect {
            client_version: concat!("humpyard-", env!("CARGO_PKG_VERSION")).into(),
            protocol_version: Some(PROTOCOL_VERSION),
            ..hello
        };
        let connected = connection.ask(|_| command!(Connect, connect: hello)).await?.connected;
        let max_entry = connected.and_then(|connected| connected.max_message_size?.try_into().ok());
        Ok(Self { max_entry: max_entry.unwrap_or(DEFAULT_MAX_ENTRY), ..connection })
    }

    /// `build` is given the request's id.
    pub async fn ask(
        &self,
        build: impl FnOnce(u64) -> BaseCommand,
    ) -> Result<BaseCommand, Refusal> {
        let (id, (reply, answer)) = (self.requests.fetch_add(1, Relaxed), oneshot::channel());
        self.replies.lock().as_mut().map_err(|error| error.clone())?.insert(id, reply);
        self.tell(&build(id));
        let answer = timeout(TIMEOUT, answer).await.map_err(|_| "no reply in time")?;
        let answer =
            answer.map_err(|_| self.replies.lock().as_ref().err().cloned().unwrap_or_default())?;
        match &answer.error {
            Some(refusal) => Err(Refusal::new(refusal.error(), &refusal.message)),
            None => Ok(answer),
        }
    }

    pub fn tell(&self, command: &BaseCommand) {
        tell(&self.outgoing, command);
    }

    pub fn send(
        &self,
        send: pb::CommandSend,
        metadata: &MessageMetadata,
        body: Bytes,
    ) -> Result<(), Refusal> {
        let head = magnetar_proto::frame::encode_payload_head(
            &command!(Send, send: send),
            metadata,
            &body,
        )?;
        // If the connection has broken, an event says so.
        _ = self.outgoing.send(head.freeze()).and_then(|()| self.outgoing.send(body));
        Ok(())
    }
}

fn tell(outgoing: &mpsc::UnboundedSender<Bytes>, command: &BaseCommand) {
    let mut frame = BytesMut::new();
    if magnetar_proto::frame::encode_command(&mut frame, command).is_ok() {
        _ = outgoing.send(frame.freeze());
    }
}

async fn write(
    writer: impl AsyncWrite + Unpin,
    mut queued: mpsc::UnboundedReceiver<Bytes>,
) -> std::io::Result<std::convert::Infallible> {
    let (mut writer, mut frames) = (BufWriter::with_capacity(64 << 10, writer), Vec::new());
    while queued.recv_many(&mut frames, 4096).await > 0 {
        for frame in frames.drain(..) {
            writer.write_all(&frame).await?;
        }
        writer.flush().await?;
    }
    Err(std::io::ErrorKind::BrokenPipe.into())
}

struct Inbox {
    outgoing: mpsc::UnboundedSender<Bytes>,
    replies: Replies,
    events: mpsc::UnboundedSender<Event>,
}

impl Inbox {
    async fn read(
        &self,
        reader: impl AsyncRead + Unpin,
    ) -> Result<std::convert::Infallible, String> {
        let codec = LengthDelimitedCodec::builder().max_frame_length(MAX_FRAME).new_codec();
        let (mut frames, mut silence) =
            (FramedRead::with_capacity(reader, codec, 64 << 10), Duration::ZERO);
        let unread = Arc::new(Semaphore::new(MAX_UNREAD));
        while silence < TIMEOUT {
            let Ok(frame) = timeout(PING_EVERY, frames.next()).await else {
                tell(&self.outgoing, &command!(Ping, ping: pb::CommandPing {}));
                silence += PING_EVERY;
                continue;
            };
            let frame = frame.ok_or("the broker closed the connection")?;
            let frame = frame.map_err(|error| error.to_string())?.freeze();
            let memory = Arc::clone(&unread).acquire_many_owned(frame.len().min(MAX_UNREAD) as u32);
            let memory = memory.await.map_err(|error| error.to_string())?;
            self.receive(frame, memory).ok_or("the broker sent a damaged frame")?;
            silence = Duration::ZERO;
        }
        Err("the broker has stopped answering".into())
    }

    fn receive(&self, mut frame: Bytes, _memory: OwnedSemaphorePermit) -> Option<()> {
        let command = BaseCommand::decode(sized(&mut frame)?).ok()?;
        let event = match command {
            BaseCommand { message: Some(command), .. } => {
                let (metadata, body) = checked_entry(frame.clone()).unzip();
                Event::Entry(
                    Delivery { command, metadata, body: body.unwrap_or(frame), _memory }.into(),
                )
            }
            BaseCommand { send_receipt: Some(receipt), .. } => {
                Event::Receipt((receipt.producer_id, receipt.sequence_id), Ok(()))
            }
            BaseCommand { send_error: Some(error), .. } => {
                let refusal = Refusal::new(error.error(), &error.message);
                Event::Receipt((error.producer_id, error.sequence_id), Err(refusal))
            }
            BaseCommand { close_consumer: Some(_), .. }
            | BaseCommand { close_producer: Some(_), .. } => {
                Event::Broken("the broker has let go of the topic".into())
            }
            BaseCommand { ping: Some(_), .. } => {
                tell(&self.outgoing, &command!(Pong, pong: pb::CommandPong {}));
                return Some(());
            }
            reply => {
                let asker = request_id(&reply)
                    .and_then(|id| self.replies.lock().as_mut().ok()?.remove(&id));
                asker.into_iter().zip([reply]).for_each(|(asker, reply)| _ = asker.send(reply));
                return Some(());
            }
        };
        _ = self.events.send(event);
        Some(())
    }
}

/// The handshake is request 0. The broker refuses it under the id -1.
fn request_id(reply: &BaseCommand) -> Option<u64> {
    None.or(reply.connected.as_ref().map(|_| 0))
        .or(reply.error.as_ref().map(|error| error.request_id.cast_signed().max(0).cast_unsigned()))
        .or(reply.success.as_ref().map(|reply| reply.request_id))
        .or(reply.producer_success.as_ref().map(|reply| reply.request_id))
        .or(reply.lookup_topic_response.as_ref().map(|reply| reply.request_id))
        .or(reply.partition_metadata_response.as_ref().map(|reply| reply.request_id))
}

fn sized(frame: &mut Bytes) -> Option<Bytes> {
    let length = frame.try_get_u32().ok()?;
    take(frame, length as usize)
}

/// The library's own decoder stops at 5 MiB, which is less than a broker may send.
fn checked_entry(mut frame: Bytes) -> Option<(MessageMetadata, Bytes)> {
    if frame.starts_with(&magnetar_proto::MAGIC_CRC32C.to_be_bytes()) {
        frame.advance(2);
        frame.try_get_u32().ok().filter(|&checksum| checksum == crc32c::crc32c(&frame))?;
    }
    Some((MessageMetadata::decode(sized(&mut frame)?).ok()?, frame))
}

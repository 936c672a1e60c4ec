//! Pulsar's protocol on one blocking connection, with batched entries.

use std::io::{BufReader, Read, Write};
use std::net::TcpStream;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use magnetar_proto::frame::{encode_command, encode_payload_head};
use magnetar_proto::pb::base_command::Type;
use magnetar_proto::pb::{self, BaseCommand};
use prost::Message;

use super::file::{Output, each_line};
use crate::support::brokers::variable;

const ENTRY_BYTES: usize = 128 << 10;
const ENTRIES_IN_FLIGHT: usize = 8;
const PERMITS: u32 = 2048;

struct Connection(BufReader<TcpStream>);

fn command(kind: Type) -> BaseCommand {
    BaseCommand { r#type: kind.into(), ..Default::default() }
}

fn sized(frame: &mut Bytes) -> Bytes {
    let length = frame.get_u32();
    frame.split_to(length as usize)
}

impl Connection {
    /// Returns the topic's full name too. Looking it up makes the broker load it.
    fn open(topic: &str) -> (Self, String) {
        let stream =
            TcpStream::connect(variable("PULSAR_URL").trim_start_matches("pulsar://")).unwrap();
        stream.set_nodelay(true).unwrap();
        let (mut connection, topic) =
            (Self(BufReader::with_capacity(64 << 10, stream)), format!("persistent://{topic}"));
        let connect = Some(pb::CommandConnect { protocol_version: Some(19), ..Default::default() });
        connection.ask(&BaseCommand { connect, ..command(Type::Connect) });
        let lookup_topic =
            Some(pb::CommandLookupTopic { topic: topic.clone(), ..Default::default() });
        connection.ask(&BaseCommand { lookup_topic, ..command(Type::Lookup) });
        (connection, topic)
    }

    fn tell(&mut self, command: &BaseCommand) {
        let mut frame = BytesMut::new();
        encode_command(&mut frame, command).unwrap();
        self.0.get_mut().write_all(&frame).unwrap();
    }

    fn ask(&mut self, command: &BaseCommand) -> BaseCommand {
        self.tell(command);
        self.receive().0
    }

    fn has_more(&self) -> bool {
        self.0.get_ref().set_nonblocking(true).unwrap();
        let has_more = !self.0.buffer().is_empty() || self.0.get_ref().peek(&mut [0]).is_ok();
        self.0.get_ref().set_nonblocking(false).unwrap();
        has_more
    }

    fn receive(&mut self) -> (BaseCommand, Bytes) {
        let mut length = [0; 4];
        self.0.read_exact(&mut length).unwrap();
        let mut frame = vec![0; u32::from_be_bytes(length) as usize];
        self.0.read_exact(&mut frame).unwrap();
        let mut frame = Bytes::from(frame);
        let command = BaseCommand::decode(sized(&mut frame)).unwrap();
        assert!(command.error.is_none() && command.send_error.is_none(), "{command:?}");
        (command, frame)
    }
}

pub fn publish(topic: &str) {
    let (mut connection, topic) = Connection::open(topic);
    let producer = Some(pb::CommandProducer { topic, ..Default::default() });
    let producer_name = connection
        .ask(&BaseCommand { producer, ..command(Type::Producer) })
        .producer_success
        .unwrap()
        .producer_name;
    let (mut entry, mut count, mut sequence_id, mut in_flight) = (Vec::new(), 0, 0, 0);
    let mut send = |entry: &mut Vec<u8>, count: i32, allowed_in_flight: usize| {
        let send =
            Some(pb::CommandSend { sequence_id, num_messages: Some(count), ..Default::default() });
        let metadata = pb::MessageMetadata {
            producer_name: producer_name.clone(),
            sequence_id,
            publish_time: 1,
            num_messages_in_batch: Some(count),
            ..Default::default()
        };
        let body = Bytes::from(std::mem::take(entry));
        let head =
            encode_payload_head(&BaseCommand { send, ..command(Type::Send) }, &metadata, &body)
                .unwrap();
        connection
            .0
            .get_mut()
            .write_all(&head)
            .and_then(|()| connection.0.get_mut().write_all(&body))
            .unwrap();
        (sequence_id, in_flight) = (sequence_id + count as u64, in_flight + 1);
        while in_flight > allowed_in_flight {
            in_flight -= usize::from(connection.receive().0.send_receipt.is_some());
        }
    };
    each_line(|line| {
        if entry.len() + line.len() > ENTRY_BYTES {
            send(&mut entry, std::mem::take(&mut count), ENTRIES_IN_FLIGHT);
        }
        let facts =
            pb::SingleMessageMetadata { payload_size: line.len() as i32, ..Default::default() };
        entry.put_u32(facts.encoded_len() as u32);
        facts.encode(&mut entry).unwrap();
        entry.extend_from_slice(line);
        count += 1;
    });
    send(&mut entry, count, 0);
}

pub fn consume(topic: &str) {
    let ((mut connection, topic), mut out) = (Connection::open(topic), Output::new());
    let initial_position = Some(pb::command_subscribe::InitialPosition::Earliest.into());
    let subscribe = Some(pb::CommandSubscribe {
        topic,
        subscription: "bare".into(),
        initial_position,
        ..Default::default()
    });
    connection.ask(&BaseCommand { subscribe, ..command(Type::Subscribe) });
    let (mut message_permits, mut unacknowledged) = (PERMITS, Vec::new());
    loop {
        if message_permits > 0 {
            let flow = Some(pb::CommandFlow {
                message_permits: std::mem::take(&mut message_permits),
                ..Default::default()
            });
            connection.tell(&BaseCommand { flow, ..command(Type::Flow) });
        }
        let (BaseCommand { message: Some(delivery), .. }, mut entry) = connection.receive() else {
            continue;
        };
        entry.advance(2);
        assert_eq!(entry.get_u32(), crc32c::crc32c(&entry));
        sized(&mut entry);
        while !entry.is_empty() {
            let facts = pb::SingleMessageMetadata::decode(sized(&mut entry)).unwrap();
            out.lines.extend_from_slice(&entry.split_to(facts.payload_size as usize));
            out.lines.push(b'\n');
            message_permits += 1;
        }
        unacknowledged.push(delivery.message_id);
        if unacknowledged.len() == ENTRIES_IN_FLIGHT || !connection.has_more() {
            out.sync();
            let ack = Some(pb::CommandAck {
                message_id: std::mem::take(&mut unacknowledged),
                ..Default::default()
            });
            connection.tell(&BaseCommand { ack, ..command(Type::Ack) });
        }
    }
}

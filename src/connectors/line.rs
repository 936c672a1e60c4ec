//! A message as one line, for files and standard output.

use crate::flow::Verdict;
use crate::message::{Format, Message, json};

/// Appends the line, or nothing if the message cannot be one.
pub fn append(message: &Message, out: &mut Vec<u8>) -> Verdict {
    match message.payload() {
        _ if message.meta.death.is_some() => json::write(&message.view(), out),
        None => out.extend_from_slice(b"null"),
        Some(payload) if memchr::memchr2(b'\n', b'\r', payload).is_none() => {
            out.extend_from_slice(payload);
        }
        Some(payload) => {
            match json::compact(payload).ok().filter(|_| message.format == Format::Json) {
                Some(compact) => out.extend_from_slice(&compact),
                None => {
                    return Verdict::rejected(
                        "the payload has a line break and is not JSON, so it cannot be one line",
                    );
                }
            }
        }
    }
    out.push(b'\n');
    Verdict::Delivered
}

pub fn check(message: &Message) -> Result<(), Verdict> {
    Some(append(message, &mut Vec::new()))
        .filter(|verdict| !verdict.is_success())
        .map_or(Ok(()), Err)
}

/// The lines of a batch, and what each message's verdict will be once they are written.
pub fn encode(batch: &[Message]) -> (Vec<u8>, Vec<Verdict>) {
    // The allocator keeps pages for each size of large block, so few sizes means less memory.
    let mut out = Vec::with_capacity(
        batch.iter().map(|message| message.bytes().len() + 1).sum::<usize>().next_power_of_two(),
    );
    let verdicts = batch.iter().map(|message| append(message, &mut out)).collect();
    (out, verdicts)
}

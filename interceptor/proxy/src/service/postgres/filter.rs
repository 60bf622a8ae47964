//! Keeps a client's messages that have a placeholder from the server.
//!
//! In place of such a message, the server gets one that can only fail, and whose error quotes the
//! refusal. The transaction, the pipeline and the driver then recover as after any error. If a
//! part of the message has been forwarded, that is impossible, and the session must end.

use std::sync::Arc;

use bytes::BytesMut;
use postgres_protocol::message::frontend;

use super::frames::FrameReader;
use crate::base::refusal::{Reason, Refusal};
use crate::scan::{PatternSet, Scanner};
use crate::service::refusal_text::format_refusal;

/// Searches a client's messages for placeholders. Their bodies are scanned as one text, because
/// `COPY` data may be split anywhere.
pub struct MessageFilter {
    frames: FrameReader,
    patterns: Arc<PatternSet>,
    scanner: Scanner,
    /// Whether the next bytes are the rest of a refused message.
    is_discarding: bool,
    /// How many messages so far get a `ReadyForQuery`.
    sync_count: u64,
    /// Whether a message that can run a statement follows the last of those.
    has_unsynced_message: bool,
}

/// What the server gets in place of a chunk.
#[derive(Default)]
pub struct FilteredChunk {
    pub bytes: Vec<u8>,
    /// One for each message that was replaced.
    pub refusals: Vec<Refusal>,
    /// If set, nothing may follow `bytes`, so the server never gets the refused message whole.
    pub fatal_refusal: Option<Refusal>,
}

impl MessageFilter {
    /// Returns a filter for `patterns`, at the start of a message.
    pub fn new(patterns: Arc<PatternSet>) -> Self {
        Self {
            frames: FrameReader::default(),
            patterns,
            scanner: Scanner::default(),
            is_discarding: false,
            sync_count: 0,
            has_unsynced_message: false,
        }
    }

    /// Returns how many bytes of the last message the client has yet to send.
    pub fn remaining_bytes(&self) -> usize {
        self.frames.remaining_bytes()
    }

    /// Returns whether a server that has sent `ready_count` `ReadyForQuery` messages is certainly
    /// idle.
    pub fn is_answered_by(&self, ready_count: u64) -> bool {
        ready_count >= self.sync_count && !self.has_unsynced_message
    }

    /// Scans the next `chunk`. Returns `None` if it may be forwarded unchanged.
    pub fn filter_chunk(&mut self, chunk: &[u8]) -> Option<FilteredChunk> {
        let mut filtered: Option<FilteredChunk> = None;
        let (mut input, mut clean_start) = (chunk, 0);
        while !input.is_empty() {
            let (offset, is_new) = (chunk.len() - input.len(), self.frames.is_at_boundary());
            if is_new {
                self.count_message(chunk[offset]);
            }
            let refusal = match self.frames.read_part(&mut input) {
                None => {
                    Some(Reason::MalformedRequest.with_message("a message's length is below 4"))
                }
                Some(_) if self.is_discarding => None,
                Some([]) => continue,
                Some(part) => match self.scanner.push(&self.patterns, part) {
                    None => continue,
                    Some(_) => Some(refuse_placeholder(self.frames.message_type())),
                },
            };
            let output = filtered.get_or_insert_default();
            output.bytes.extend_from_slice(&chunk[clean_start..offset]);
            clean_start = chunk.len() - input.len();
            self.is_discarding = !self.frames.is_at_boundary();
            let Some(refusal) = refusal else { continue };
            let is_replaceable = is_new && refusal.reason == Reason::PlaceholderMisuse;
            let substitute = encode_substitute(self.frames.message_type(), &refusal);
            let Some(substitute) = substitute.filter(|_| is_replaceable) else {
                output.fatal_refusal = Some(refusal);
                return filtered;
            };
            output.bytes.extend_from_slice(&substitute);
            output.refusals.push(refusal);
            self.scanner = Scanner::default();
        }
        (filtered.as_mut()?.bytes).extend_from_slice(&chunk[clean_start..]);
        filtered
    }

    fn count_message(&mut self, message_type: u8) {
        match message_type {
            // `Query`, `FunctionCall` and `Sync`.
            b'Q' | b'F' | b'S' => {
                self.sync_count += 1;
                self.has_unsynced_message = false;
            }
            // `Parse`, `Bind` and `Execute`. Planning can call functions too.
            b'P' | b'B' | b'E' => self.has_unsynced_message = true,
            _ => {}
        }
    }
}

fn refuse_placeholder(message_type: u8) -> Refusal {
    let location = match message_type {
        b'Q' | b'P' => "SQL",
        b'B' | b'F' => "a parameter",
        b'd' => "COPY data",
        _ => "a message",
    };
    Reason::PlaceholderMisuse.with_message(format!(
        "a placeholder was found in {location}. It may be sent only as the password"
    ))
}

/// Returns a message that fails with the text of `refusal`, and gets the replies that a failing
/// one of `message_type` would.
fn encode_substitute(message_type: u8, refusal: &Refusal) -> Option<BytesMut> {
    let (text, mut message) = (format_refusal(refusal), BytesMut::new());
    // No statement starts with a literal, and the syntax error quotes it.
    let sql = format!("'{text}'");
    let result = match message_type {
        b'Q' | b'F' => frontend::query(&sql, &mut message),
        b'P' | b'B' | b'D' | b'E' | b'C' => frontend::parse("", &sql, [], &mut message),
        b'd' | b'f' => frontend::copy_fail(&text, &mut message),
        _ => return None,
    };
    result.ok().map(|()| message)
}

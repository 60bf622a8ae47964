//! Checks the commands that start the body of a git push, and reports a refusal as git's server
//! does. The formats are those of gitprotocol-pack(5).

use std::sync::Arc;

use http::request::Parts;

use super::inspector::refuse_undecodable_body;
use super::permit::PushRule;
use crate::base::refusal::{InBandReport, Reason, Refusal};
use crate::scan::{ContentEncoding, Decoder};

const FLUSH_PACKET: &[u8] = b"0000";
const LENGTH_DIGITS: usize = 4;
/// The largest payload of a packet on the smaller of git's two side bands.
const MAX_BAND_BYTES: usize = 995;
const MAX_REF_NAME_BYTES: usize = 1024;
const DATA_BAND: u8 = 1;
const PROGRESS_BAND: u8 = 2;

/// Reads a push's body up to the end of its commands.
pub struct PushInspector {
    /// A ref must match every rule.
    rules: Vec<PushRule>,
    max_bytes: usize,
    decoder: Decoder,
    encoded_bytes: usize,
    /// The decoded body so far.
    decoded: Vec<u8>,
    /// The offset in `decoded` of the first packet that hasn't been parsed.
    offset: usize,
    commands: Commands,
}

#[derive(Default)]
struct Commands {
    /// Each ref's name, and whether the command deletes it.
    updates: Vec<(String, bool)>,
    capabilities: String,
    is_signed: bool,
    /// Whether the flush packet after the commands has been read.
    is_complete: bool,
}

fn refuse_malformed(cause: &str) -> Refusal {
    Reason::MalformedRequest.with_message(format!(
        "the push can't be checked against git_push: {cause}"
    ))
}

impl PushInspector {
    /// Returns the inspector for the body after `head`. Its commands may take `max_bytes`.
    pub(crate) fn new(
        rules: Vec<PushRule>,
        head: &Parts,
        max_bytes: usize,
    ) -> Result<Self, Refusal> {
        // A server that ignores another encoding could read other commands in the raw bytes.
        let encoding = match ContentEncoding::from_headers(&head.headers) {
            Ok(encoding @ (ContentEncoding::Identity | ContentEncoding::GZIP)) => encoding,
            _ => return Err(refuse_malformed("its Content-Encoding isn't gzip")),
        };
        Ok(Self {
            rules,
            max_bytes,
            decoder: Decoder::new(encoding),
            encoded_bytes: 0,
            decoded: Vec::new(),
            offset: 0,
            commands: Commands::default(),
        })
    }

    /// Returns the memory that the body uses, both encoded and decoded.
    pub fn buffered_bytes(&self) -> usize {
        self.encoded_bytes + self.decoded.len()
    }

    /// Returns whether all commands have been read, so that only the pack remains. git also sends
    /// a request with no command, as a probe. That one is read to its end.
    pub fn has_all_commands(&self) -> bool {
        let commands = &self.commands;
        commands.is_signed || commands.is_complete && !commands.updates.is_empty()
    }

    /// Reads the next `chunk` of the body.
    pub fn push(&mut self, mut chunk: &[u8]) -> Result<(), Refusal> {
        self.encoded_bytes += chunk.len();
        while !self.has_all_commands() {
            let decoded = (self.decoder.feed(&mut chunk)).map_err(refuse_undecodable_body)?;
            let is_drained = decoded.is_empty();
            self.decoded.extend_from_slice(decoded);
            self.parse_packets()?;
            let consumed_bytes = self.encoded_bytes - chunk.len();
            let size = match self.has_all_commands() {
                true => self.offset,
                false => consumed_bytes.max(self.decoded.len()),
            };
            if size > self.max_bytes {
                let subject = "the commands of the push are";
                return Err(Refusal::size_limit_exceeded(
                    subject,
                    "parsed_body_bytes",
                    self.max_bytes,
                ));
            }
            if is_drained {
                break;
            }
        }
        Ok(())
    }

    fn parse_packets(&mut self) -> Result<(), Refusal> {
        while !self.has_all_commands() {
            let unread = &self.decoded[self.offset..];
            if self.commands.is_complete && !unread.is_empty() {
                return Err(refuse_malformed("it has data but no command"));
            }
            let Some(digits) = unread.get(..LENGTH_DIGITS) else {
                break;
            };
            if digits == FLUSH_PACKET {
                self.commands.is_complete = true;
                self.offset += LENGTH_DIGITS;
                continue;
            }
            let length = digits.iter().try_fold(0, |length, digit| {
                Some(16 * length + char::from(*digit).to_digit(16)? as usize)
            });
            let length = (length.filter(|length| *length > LENGTH_DIGITS))
                .ok_or_else(|| refuse_malformed("a packet has an invalid length"))?;
            let Some(line) = unread.get(LENGTH_DIGITS..length) else {
                break;
            };
            self.commands.parse_line(line)?;
            self.offset += length;
        }
        Ok(())
    }

    /// Refuses the push unless the rules allow all of its commands. Call it once
    /// [`Self::has_all_commands`] is true, or the body has ended.
    pub fn finish(self) -> Result<(), Refusal> {
        let commands = &self.commands;
        if !commands.is_complete && !commands.is_signed {
            return Err(refuse_malformed("the body ends before its commands do"));
        }
        let Some(mut refusal) = self.find_refusal() else {
            return Ok(());
        };
        if commands.capabilities.contains("report-status") {
            refusal.report = Some(Arc::new(InBandReport {
                media_type: "application/x-git-receive-pack-result",
                body: self.format_report(&refusal).into(),
            }));
        }
        Err(refusal)
    }

    fn find_refusal(&self) -> Option<Refusal> {
        let refuse = |message: &'static str| Some(Reason::RouteNotAllowed.with_message(message));
        if self.commands.is_signed {
            return refuse("git_push doesn't allow a signed push; add --no-signed");
        }
        // A server can act on an option, as by merging the pushed branch.
        if self.commands.capabilities.contains("push-options") {
            return refuse("git_push doesn't allow push options; remove --push-option");
        }
        self.commands
            .updates
            .iter()
            .find_map(|(name, is_deletion)| {
                if *is_deletion {
                    let message = format!("git_push doesn't allow deleting {name}");
                    return Some(Reason::RouteNotAllowed.with_message(message));
                }
                let rule = self.find_violated_rule(name)?;
                let patterns = Vec::from_iter(rule.patterns.iter().map(ToString::to_string));
                Some(Reason::RouteNotAllowed.with_message(format!(
                    "{name} isn't in [service.{}] git_push = {patterns:?}",
                    rule.service_name
                )))
            })
    }

    fn find_violated_rule(&self, name: &str) -> Option<&PushRule> {
        (self.rules.iter()).find(|rule| !rule.patterns.iter().any(|it| it.matches(name)))
    }

    /// Returns the response that rejects every ref, because none of the push is sent.
    fn format_report(&self, refusal: &Refusal) -> Vec<u8> {
        let mut status = Vec::new();
        append_packet(&mut status, &[b"unpack ok\n"]);
        for (name, is_deletion) in &self.commands.updates {
            let cause = match *is_deletion || self.find_violated_rule(name).is_some() {
                true => "not allowed by the sandbox's git_push",
                false => "the sandbox's git_push refused the whole push",
            };
            append_packet(&mut status, &[format!("ng {name} {cause}\n").as_bytes()]);
        }
        status.extend_from_slice(FLUSH_PACKET);
        if !self.commands.capabilities.contains("side-band") {
            return status;
        }
        let message = format!("interceptor refused the push: {}\n", refusal.message);
        let mut report = Vec::new();
        for (band, data) in [(PROGRESS_BAND, message.as_bytes()), (DATA_BAND, &status)] {
            for chunk in data.chunks(MAX_BAND_BYTES) {
                append_packet(&mut report, &[&[band], chunk]);
            }
        }
        report.extend_from_slice(FLUSH_PACKET);
        report
    }
}

impl Commands {
    /// Parses the payload of one packet. git accepts capabilities after any command.
    fn parse_line(&mut self, line: &[u8]) -> Result<(), Refusal> {
        let line = str::from_utf8(line).map_err(|_| refuse_malformed("a command isn't UTF-8"))?;
        let line = line.strip_suffix('\n').unwrap_or(line);
        let (command, capabilities) = line.split_once('\0').unwrap_or((line, ""));
        self.capabilities.push_str(capabilities);
        match *Vec::from_iter(command.splitn(3, ' ')) {
            ["shallow", id] if is_object_id(id) => {}
            ["push-cert"] => self.is_signed = true,
            [old_id, new_id, name]
                if is_object_id(old_id)
                    && is_object_id(new_id)
                    && old_id.len() == new_id.len()
                    && name.len() <= MAX_REF_NAME_BYTES
                    && !name.contains(char::is_control) =>
            {
                let is_deletion = new_id.bytes().all(|digit| digit == b'0');
                self.updates.push((name.to_owned(), is_deletion));
            }
            _ => return Err(refuse_malformed("a packet isn't a valid command")),
        }
        Ok(())
    }
}

/// Returns whether `text` is a SHA-1 or SHA-256 object id.
fn is_object_id(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|digit| digit.is_ascii_hexdigit())
}

fn append_packet(output: &mut Vec<u8>, parts: &[&[u8]]) {
    let payload = parts.concat();
    output.extend_from_slice(format!("{:04x}", LENGTH_DIGITS + payload.len()).as_bytes());
    output.extend_from_slice(&payload);
}

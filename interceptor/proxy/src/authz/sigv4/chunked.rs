//! Decodes an `aws-chunked` body as it streams, and replaces the signatures of its chunks.
//!
//! A signature has a fixed length, so the output is as long as the input.

use std::mem::take;
use std::time::SystemTime;

use aws_lc_rs::digest::{Context, SHA256};
use aws_sigv4::sign::v4::{calculate_signature, generate_signing_key};
use zeroize::Zeroizing;

use super::canonical::{encode_hex, hash_payload};
use super::client_signature::{ClientSignature, refuse_mismatch};
use crate::base::refusal::{Reason, Refusal};

/// A signature precedes its chunk, so a signed chunk is buffered. SDKs use 64 KiB to 1 MiB.
const MAX_SIGNED_CHUNK_BYTES: u64 = 16 * 1024 * 1024;
const MAX_SIZE_LINE_BYTES: usize = 128;
const MAX_TRAILER_BYTES: usize = 16 * 1024;
const SIGNATURE_BYTES: usize = 64;
const TRAILER_SIGNATURE_NAME: &str = "x-amz-trailer-signature";
const EMPTY_HASH: &str = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855";

/// Computes signatures, each of which covers the one before it.
pub(super) struct SignatureChain {
    signing_key: Zeroizing<Vec<u8>>,
    timestamp_and_scope: String,
    previous: String,
}

impl SignatureChain {
    /// Returns the chain that follows `seed`, which `secret_key` has made in the scope of `client`.
    pub fn new(
        client: &ClientSignature,
        secret_key: &str,
        (time, timestamp): (SystemTime, &str),
        seed: String,
    ) -> Self {
        let key = generate_signing_key(secret_key, time, &client.region, &client.service);
        Self {
            signing_key: key.as_ref().to_vec().into(),
            timestamp_and_scope: format!("{timestamp}\n{}", client.format_scope(timestamp)),
            previous: seed,
        }
    }

    fn sign_next(&mut self, kind: &str, hashes: &str) -> &[u8] {
        let (context, previous) = (&self.timestamp_and_scope, &self.previous);
        let text = format!("AWS4-HMAC-SHA256-{kind}\n{context}\n{previous}\n{hashes}");
        self.previous = calculate_signature(&self.signing_key, text.as_bytes());
        self.previous.as_bytes()
    }
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    SizeLine,
    Data { remaining_bytes: u64 },
    DataEnd,
    Trailer,
}

/// The state of one body. It must not be used after an error.
pub struct ChunkedPayload {
    state: State,
    /// The client's chain and the upstream's. `None` if the chunks have no signatures.
    chains: Option<[SignatureChain; 2]>,
    is_trailer_signature_due: bool,
    line: Vec<u8>,
    /// The size line of the current signed chunk, and its data so far.
    chunk: Vec<u8>,
    chunk_digest: Context,
    /// The offset in `chunk` of the end of the signature.
    signature_end: usize,
    /// Each as `name:value\n`.
    trailer_fields: Vec<String>,
    trailer_bytes: usize,
    output: Vec<u8>,
}

fn refuse_framing(cause: impl std::fmt::Display) -> Refusal {
    Reason::MalformedRequest.with_message(format!("the aws-chunked body can't be read: {cause}"))
}

/// Verifies the client's `signature` of `hashes`, and overwrites it with the upstream's.
fn replace_signature(
    [client, upstream]: &mut [SignatureChain; 2],
    kind: &str,
    hashes: &str,
    signature: &mut [u8],
) -> Result<(), Refusal> {
    if client.sign_next(kind, hashes) != signature {
        return Err(refuse_mismatch("a chunk or the trailer of the body"));
    }
    signature.copy_from_slice(upstream.sign_next(kind, hashes));
    Ok(())
}

impl ChunkedPayload {
    pub(super) fn new(chains: Option<[SignatureChain; 2]>, has_signed_trailer: bool) -> Self {
        Self {
            state: State::SizeLine,
            chains,
            is_trailer_signature_due: has_signed_trailer,
            line: Vec::new(),
            chunk: Vec::new(),
            chunk_digest: Context::new(&SHA256),
            signature_end: 0,
            trailer_fields: Vec::new(),
            trailer_bytes: 0,
            output: Vec::new(),
        }
    }

    /// Returns whether [`Self::take_output`] replaces the input. If not, it is always empty.
    pub fn is_rewritten(&self) -> bool {
        self.chains.is_some()
    }

    /// Returns how many bytes of a rewritten body have been pushed and not taken.
    pub fn buffered_bytes(&self) -> usize {
        let line_bytes = if self.is_rewritten() {
            self.line.len()
        } else {
            0
        };
        line_bytes + self.chunk.len() + self.output.len()
    }

    /// Returns the bytes that have been signed again since the last call.
    pub fn take_output(&mut self) -> Vec<u8> {
        take(&mut self.output)
    }

    /// Reads the next `input`, and calls `on_data` with the parts that belong to the object.
    pub fn push(
        &mut self,
        mut input: &[u8],
        mut on_data: impl FnMut(&[u8]) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        while !input.is_empty() {
            let length = match self.state {
                State::Data { remaining_bytes } => {
                    let data = &input[..remaining_bytes.min(input.len() as u64) as usize];
                    on_data(data)?;
                    self.read_data(data, remaining_bytes - data.len() as u64);
                    data.len()
                }
                _ => {
                    let length = memchr::memchr(b'\n', input).map_or(input.len(), |it| it + 1);
                    self.read_line_part(&input[..length])?;
                    length
                }
            };
            input = &input[length..];
        }
        Ok(())
    }

    /// Fails unless the body is complete.
    pub fn finish(&mut self) -> Result<(), Refusal> {
        if self.state == State::Trailer {
            self.end_line()?;
        }
        match self.state == State::Trailer && !self.is_trailer_signature_due {
            true => Ok(()),
            false => Err(refuse_framing("it ends before its last chunk or signature")),
        }
    }

    fn read_data(&mut self, data: &[u8], remaining_bytes: u64) {
        if self.is_rewritten() {
            self.chunk_digest.update(data);
            self.chunk.extend_from_slice(data);
        }
        self.state = match remaining_bytes {
            0 => State::DataEnd,
            _ => State::Data { remaining_bytes },
        };
    }

    fn read_line_part(&mut self, part: &[u8]) -> Result<(), Refusal> {
        if self.state == State::Trailer {
            self.trailer_bytes += part.len();
            if self.trailer_bytes > MAX_TRAILER_BYTES {
                let cause = format_args!("its trailer exceeds {MAX_TRAILER_BYTES} bytes");
                return Err(refuse_framing(cause));
            }
        } else if self.line.len() + part.len() > MAX_SIZE_LINE_BYTES {
            return Err(refuse_framing(
                "a chunk has no valid size line, or exceeds its size",
            ));
        }
        self.line.extend_from_slice(part);
        match part.ends_with(b"\n") {
            true => self.end_line(),
            false => Ok(()),
        }
    }

    fn end_line(&mut self) -> Result<(), Refusal> {
        let mut line = take(&mut self.line);
        match self.state {
            State::SizeLine => return self.start_chunk(line),
            State::DataEnd if line == b"\r\n" => {
                self.end_chunk()?;
                self.state = State::SizeLine;
            }
            State::Trailer => self.read_trailer_line(&mut line)?,
            _ => return Err(refuse_framing("a chunk exceeds its size")),
        }
        if self.is_rewritten() {
            self.output.append(&mut line);
        }
        Ok(())
    }

    fn start_chunk(&mut self, line: Vec<u8>) -> Result<(), Refusal> {
        let text = str::from_utf8(&line)
            .ok()
            .and_then(|it| it.strip_suffix("\r\n"));
        let digits = text.and_then(|text| match text.split_once(";chunk-signature=") {
            None if !self.is_rewritten() => Some(text),
            Some((digits, signature)) if self.is_rewritten() => {
                (signature.len() == SIGNATURE_BYTES).then_some(digits)
            }
            _ => None,
        });
        let digits = digits.filter(|it| it.bytes().all(|digit| digit.is_ascii_hexdigit()));
        let size = digits.and_then(|digits| u64::from_str_radix(digits, 16).ok());
        let size = size.ok_or_else(|| refuse_framing("a chunk has no valid size line"))?;
        if self.is_rewritten() {
            if size > MAX_SIGNED_CHUNK_BYTES {
                return Err(Reason::RequestTooLarge.with_message(format!(
                    "a signed chunk has {size} bytes, over the limit of {MAX_SIGNED_CHUNK_BYTES}"
                )));
            }
            self.signature_end = line.len() - "\r\n".len();
            self.chunk = line;
        }
        self.state = State::Data {
            remaining_bytes: size,
        };
        if size == 0 {
            self.end_chunk()?;
            self.state = State::Trailer;
        }
        Ok(())
    }

    fn end_chunk(&mut self) -> Result<(), Refusal> {
        let Some(chains) = &mut self.chains else {
            return Ok(());
        };
        let digest = std::mem::replace(&mut self.chunk_digest, Context::new(&SHA256)).finish();
        let hashes = format!("{EMPTY_HASH}\n{}", encode_hex(digest.as_ref()));
        let signature = &mut self.chunk[self.signature_end - SIGNATURE_BYTES..self.signature_end];
        replace_signature(chains, "PAYLOAD", &hashes, signature)?;
        self.output.append(&mut take(&mut self.chunk));
        Ok(())
    }

    /// Clients differ in their line ends and empty lines, which no signature covers.
    fn read_trailer_line(&mut self, line: &mut [u8]) -> Result<(), Refusal> {
        let end = line.trim_ascii_end().len();
        let (Some(chains), 1..) = (&mut self.chains, end) else {
            return Ok(());
        };
        let field = str::from_utf8(&line[..end])
            .ok()
            .and_then(|it| it.split_once(':'));
        let Some((name, value)) = field.filter(|_| self.is_trailer_signature_due) else {
            return Err(refuse_framing(
                "its trailer has a line that no signature covers",
            ));
        };
        let (name, value) = (name.trim().to_ascii_lowercase(), value.trim());
        if name != TRAILER_SIGNATURE_NAME {
            self.trailer_fields.push(format!("{name}:{value}\n"));
            return Ok(());
        }
        self.is_trailer_signature_due = false;
        self.trailer_fields.sort();
        let (hash, start) = (
            hash_payload(self.trailer_fields.concat().as_bytes()),
            end - value.len(),
        );
        replace_signature(chains, "TRAILER", &hash, &mut line[start..end])
    }
}

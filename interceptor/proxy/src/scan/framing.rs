//! Decodes a stream into the bytes that its receiver will read, and reports message boundaries.

use std::io::Cursor;

use http::header::{CONTENT_RANGE, CONTENT_TYPE};
use http::{HeaderMap, HeaderName};
use tungstenite::protocol::frame::FrameHeader;
use tungstenite::protocol::frame::coding::OpCode;

use super::event_stream::EventStream;
use super::{ContentEncoding, DecodeError, Decoder, UnsupportedEncoding};

/// The media types whose bodies are length-prefixed messages, each with the header that specifies
/// the messages' encoding.
static ENVELOPE_MEDIA_TYPES: [(&str, HeaderName); 3] = [
    ("application/grpc", HeaderName::from_static("grpc-encoding")),
    (
        "application/grpc-web",
        HeaderName::from_static("grpc-encoding"),
    ),
    (
        "application/connect",
        HeaderName::from_static("connect-content-encoding"),
    ),
];
const ENVELOPE_PREFIX_BYTES: usize = 5;
const MAX_CONTROL_PAYLOAD_BYTES: u64 = 125;
const MAX_UNMASK_BYTES: usize = 16 * 1024;

/// The result of one decoding step.
pub(super) enum DecodeEvent<'a> {
    /// Decoded bytes that correspond one to one to the input just consumed.
    Verbatim(&'a [u8]),
    /// Output of the decompressor, which may be empty.
    Decompressed(&'a [u8]),
    /// The payload of a WebSocket control frame, which may interrupt a message. Also sent, empty,
    /// at the end of a non-final fragment.
    ControlFrame(&'a [u8]),
    /// A gRPC or WebSocket message has ended.
    MessageEnd,
    /// The input is consumed, and all of its output has been returned.
    NeedInput,
    /// The input is consumed, and part of it is buffered until its control frame is complete.
    Incomplete,
}

/// The decoder for a stream's framing: an HTTP body, gRPC-style envelopes, or WebSocket frames.
pub struct Framing(FramingKind);

enum FramingKind {
    Body(Decoder),
    /// A range of a compressed body that starts at byte 0, and may end inside the stream.
    Prefix(Decoder),
    Envelopes(Box<Envelopes>),
    EventStream(EventStream),
    WebSocket(Box<WebSocket>),
}

fn find_envelope_media_type(headers: &HeaderMap) -> Option<&'static (&'static str, HeaderName)> {
    let media_type = headers
        .get(CONTENT_TYPE)
        .map_or(&[][..], |value| value.as_bytes());
    let mut parts = media_type.split(|byte| matches!(byte, b'+' | b';'));
    let essence = parts.next().unwrap_or_default().trim_ascii();
    ENVELOPE_MEDIA_TYPES
        .iter()
        .find(|(name, _)| essence.eq_ignore_ascii_case(name.as_bytes()))
}

fn select_body_framing(
    headers: &HeaderMap,
    encoding: ContentEncoding,
) -> Result<FramingKind, UnsupportedEncoding> {
    let decoder = Decoder::new(encoding);
    if decoder.is_identity() {
        return Ok(FramingKind::Body(decoder));
    }
    match headers.get(CONTENT_RANGE).map(|range| range.as_bytes()) {
        Some(range) if range.starts_with(b"bytes 0-") => Ok(FramingKind::Prefix(decoder)),
        // A 416 response has `*` for the range, and a whole body.
        Some(range) if !range.starts_with(b"bytes *") => Err(UnsupportedEncoding::Range),
        _ => Ok(FramingKind::Body(decoder)),
    }
}

impl Framing {
    /// Returns whether `headers` specify a body of length-prefixed messages, each of which may be
    /// compressed.
    pub fn is_enveloped(headers: &HeaderMap) -> bool {
        find_envelope_media_type(headers).is_some()
    }

    /// Returns the framing of the body that `headers` describe.
    pub fn from_headers(headers: &HeaderMap) -> Result<Self, UnsupportedEncoding> {
        Ok(Self(
            match (
                find_envelope_media_type(headers),
                ContentEncoding::from_headers(headers)?,
            ) {
                (None, ContentEncoding::Identity) if EventStream::is_described_by(headers) => {
                    FramingKind::EventStream(EventStream::default())
                }
                (None, encoding) => select_body_framing(headers, encoding)?,
                (Some((_, field)), ContentEncoding::Identity) => {
                    FramingKind::Envelopes(Box::new(Envelopes {
                        // An unsupported encoding is an error only if a message has the compressed
                        // flag.
                        encoding: ContentEncoding::from_header(headers, field)
                            .unwrap_or(ContentEncoding::Identity),
                        prefix: Vec::new(),
                        message: Decoder::new(ContentEncoding::Identity),
                        remaining_bytes: 0,
                    }))
                }
                (Some(_), _) => return Err(UnsupportedEncoding::Envelopes),
            },
        ))
    }

    /// Returns the framing of a body that has `encoding` and no envelopes.
    pub fn body(encoding: ContentEncoding) -> Self {
        Self(FramingKind::Body(Decoder::new(encoding)))
    }

    /// Returns the framing for WebSocket frames without extensions.
    pub fn websocket() -> Self {
        Self(FramingKind::WebSocket(Box::default()))
    }

    pub(super) fn is_compressed(&self) -> bool {
        matches!(&self.0, FramingKind::Body(decoder) | FramingKind::Prefix(decoder) if !decoder.is_identity())
    }

    /// Returns the decoder of the body, or of its current message.
    pub(super) fn get_decoder(&self) -> Option<&Decoder> {
        match &self.0 {
            FramingKind::Body(decoder) | FramingKind::Prefix(decoder) => Some(decoder),
            FramingKind::Envelopes(envelopes) => Some(&envelopes.message),
            FramingKind::EventStream(_) | FramingKind::WebSocket(_) => None,
        }
    }

    /// Advances `input` and returns the next event.
    pub(super) fn next_event<'a, 'input: 'a>(
        &'a mut self,
        input: &mut &'input [u8],
    ) -> Result<DecodeEvent<'a>, DecodeError> {
        match &mut self.0 {
            FramingKind::Body(decoder) | FramingKind::Prefix(decoder) => {
                decode_body(decoder, input)
            }
            FramingKind::Envelopes(envelopes) => envelopes.next_event(input),
            FramingKind::EventStream(stream) => Ok(match stream.read(input) {
                None => DecodeEvent::MessageEnd,
                Some([]) => DecodeEvent::NeedInput,
                Some(text) => DecodeEvent::Verbatim(text),
            }),
            FramingKind::WebSocket(socket) => socket.next_event(input),
        }
    }

    /// Fails if the input so far ends inside a message, frame or compressed stream.
    pub(super) fn ensure_complete(&self) -> Result<(), DecodeError> {
        match &self.0 {
            // Every byte has been scanned as it is.
            FramingKind::EventStream(_) => Ok(()),
            FramingKind::Prefix(decoder) if decoder.undecoded_bytes() == 0 => Ok(()),
            FramingKind::Body(decoder) | FramingKind::Prefix(decoder) => decoder.ensure_complete(),
            FramingKind::Envelopes(envelopes) if envelopes.prefix.is_empty() => Ok(()),
            FramingKind::WebSocket(socket)
                if socket.frame.is_none() && socket.header.is_empty() =>
            {
                Ok(())
            }
            _ => Err(DecodeError("the stream ends in the middle of a message")),
        }
    }
}

fn decode_body<'a, 'input: 'a>(
    decoder: &'a mut Decoder,
    input: &mut &'input [u8],
) -> Result<DecodeEvent<'a>, DecodeError> {
    if decoder.is_identity() {
        return Ok(match std::mem::take(input) {
            [] => DecodeEvent::NeedInput,
            text => DecodeEvent::Verbatim(text),
        });
    }
    if input.is_empty() && decoder.is_drained() {
        return Ok(DecodeEvent::NeedInput);
    }
    decoder.feed(input).map(DecodeEvent::Decompressed)
}

/// Splits off the start of `input`, up to `limit` bytes.
fn split_prefix<'input>(input: &mut &'input [u8], limit: u64) -> &'input [u8] {
    let length = (input.len() as u64).min(limit) as usize;
    input.split_off(..length).unwrap_or_default()
}

/// gRPC's framing: a flag byte and a length before each message.
struct Envelopes {
    encoding: ContentEncoding,
    prefix: Vec<u8>,
    message: Decoder,
    remaining_bytes: u64,
}

impl Envelopes {
    fn next_event<'a, 'input: 'a>(
        &'a mut self,
        input: &mut &'input [u8],
    ) -> Result<DecodeEvent<'a>, DecodeError> {
        if self.prefix.len() < ENVELOPE_PREFIX_BYTES {
            return self.read_prefix(input);
        }
        if self.remaining_bytes == 0 && self.message.is_drained() {
            self.message.ensure_complete()?;
            self.prefix.clear();
            return Ok(DecodeEvent::MessageEnd);
        }
        let mut payload = split_prefix(&mut &**input, self.remaining_bytes);
        let available = payload.len();
        let event = decode_body(&mut self.message, &mut payload)?;
        let consumed = available - payload.len();
        *input = &input[consumed..];
        self.remaining_bytes -= consumed as u64;
        Ok(match event {
            // Return an empty event, so that the caller continues and receives `MessageEnd`.
            DecodeEvent::NeedInput if self.remaining_bytes == 0 => DecodeEvent::Decompressed(&[]),
            event => event,
        })
    }

    /// Returns the prefix for scanning too, because the receiver may not parse the body as
    /// envelopes.
    fn read_prefix<'input>(
        &mut self,
        input: &mut &'input [u8],
    ) -> Result<DecodeEvent<'input>, DecodeError> {
        let read = split_prefix(input, (ENVELOPE_PREFIX_BYTES - self.prefix.len()) as u64);
        self.prefix.extend_from_slice(read);
        if let [flags, a, b, c, d] = self.prefix[..] {
            let is_compressed = flags & 1 != 0;
            if is_compressed && self.encoding == ContentEncoding::Identity {
                return Err(DecodeError(
                    "a message is compressed, but not with gzip, deflate, br or zstd",
                ));
            }
            let encoding = if is_compressed {
                self.encoding
            } else {
                ContentEncoding::Identity
            };
            self.message = Decoder::new(encoding);
            self.remaining_bytes = u32::from_be_bytes([a, b, c, d]).into();
        }
        Ok(if read.is_empty() {
            DecodeEvent::NeedInput
        } else {
            DecodeEvent::Verbatim(read)
        })
    }
}

#[derive(Default)]
struct WebSocket {
    header: Vec<u8>,
    frame: Option<Frame>,
    unmasked: Vec<u8>,
}

struct Frame {
    is_control: bool,
    is_final: bool,
    /// Rotated so that it starts at the next byte of the payload.
    mask: Option<[u8; 4]>,
    remaining_bytes: u64,
}

impl WebSocket {
    fn next_event<'a, 'input: 'a>(
        &'a mut self,
        input: &mut &'input [u8],
    ) -> Result<DecodeEvent<'a>, DecodeError> {
        if self.frame.is_none() {
            self.frame = self.read_header(input)?;
            self.unmasked.clear();
        }
        let Some(frame) = &mut self.frame else {
            return Ok(DecodeEvent::NeedInput);
        };
        let payload = split_prefix(input, frame.remaining_bytes.min(MAX_UNMASK_BYTES as u64));
        frame.remaining_bytes -= payload.len() as u64;
        if frame.is_control {
            frame.append_unmasked(&mut self.unmasked, payload);
            if frame.remaining_bytes > 0 {
                return Ok(DecodeEvent::Incomplete);
            }
            self.frame = None;
            return Ok(DecodeEvent::ControlFrame(&self.unmasked));
        }
        Ok(match (payload, frame.remaining_bytes) {
            ([], 0) => {
                let is_final = frame.is_final;
                self.frame = None;
                if is_final {
                    DecodeEvent::MessageEnd
                } else {
                    DecodeEvent::ControlFrame(&[])
                }
            }
            ([], _) => DecodeEvent::NeedInput,
            _ if frame.mask.is_none() => DecodeEvent::Verbatim(payload),
            _ => {
                self.unmasked.clear();
                frame.append_unmasked(&mut self.unmasked, payload);
                DecodeEvent::Verbatim(&self.unmasked)
            }
        })
    }

    fn read_header(&mut self, input: &mut &[u8]) -> Result<Option<Frame>, DecodeError> {
        const MAX_HEADER_BYTES: u64 = 14;
        const MALFORMED: DecodeError = DecodeError("a WebSocket frame is malformed");
        let buffered_len = self.header.len();
        self.header
            .extend_from_slice(split_prefix(&mut &**input, MAX_HEADER_BYTES));
        let mut cursor = Cursor::new(&self.header);
        let Some((header, remaining_bytes)) =
            FrameHeader::parse(&mut cursor).map_err(|_| MALFORMED)?
        else {
            *input = &[];
            return Ok(None);
        };
        *input = &input[cursor.position() as usize - buffered_len..];
        self.header.clear();

        let is_control = matches!(header.opcode, OpCode::Control(_));
        if header.rsv1 || header.rsv2 || header.rsv3 {
            return Err(DecodeError(
                "a WebSocket frame uses an extension that was not negotiated",
            ));
        }
        if is_control && (remaining_bytes > MAX_CONTROL_PAYLOAD_BYTES || !header.is_final) {
            return Err(MALFORMED);
        }
        Ok(Some(Frame {
            is_control,
            is_final: header.is_final,
            mask: header.mask,
            remaining_bytes,
        }))
    }
}

impl Frame {
    fn append_unmasked(&mut self, decoded: &mut Vec<u8>, payload: &[u8]) {
        let start = decoded.len();
        decoded.extend_from_slice(payload);
        let Some(mask) = &mut self.mask else { return };
        let (words, rest) = decoded[start..].as_chunks_mut();
        for word in words {
            *word = (u32::from_ne_bytes(*word) ^ u32::from_ne_bytes(*mask)).to_ne_bytes();
        }
        rest.iter_mut()
            .zip(*mask)
            .for_each(|(byte, key)| *byte ^= key);
        mask.rotate_left(rest.len());
    }
}

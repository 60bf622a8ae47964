//! Reads and writes the messages of a login. A read never passes the end of its message, so no
//! plain text is buffered across the start of TLS, and none is lost when the relay begins.

use std::io;

use bytes::BufMut;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

pub(super) const AUTHENTICATION: u8 = b'R';
pub(super) const BACKEND_KEY_DATA: u8 = b'K';
pub(super) const ERROR_RESPONSE: u8 = b'E';
pub(super) const NEGOTIATE_PROTOCOL_VERSION: u8 = b'v';
pub(super) const NOTICE_RESPONSE: u8 = b'N';
pub(super) const PARAMETER_STATUS: u8 = b'S';
pub(super) const PASSWORD: u8 = b'p';
pub(super) const READY_FOR_QUERY: u8 = b'Z';

/// The codes that start the body of an [`AUTHENTICATION`] message.
pub(super) mod authentication {
    pub const OK: u32 = 0;
    pub const CLEAR_TEXT: u32 = 3;
    pub const MD5: u32 = 5;
    pub const SASL: u32 = 10;
    pub const SASL_CONTINUE: u32 = 11;
    pub const SASL_FINAL: u32 = 12;
}

/// Version 3.0, whose cancel keys have 4 bytes.
pub(super) const PROTOCOL_VERSION: u32 = 3 << 16;
const LENGTH_BYTES: usize = 4;

/// A connection to a client or a server.
pub(crate) trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}

impl<S: AsyncRead + AsyncWrite + Unpin + Send> Stream for S {}

/// Reads a length and the bytes that it counts. Returns `None` if it is invalid or over `max_bytes`.
pub(super) async fn read_body(
    stream: &mut impl Stream,
    max_bytes: usize,
) -> io::Result<Option<Vec<u8>>> {
    let length = stream.read_u32().await? as usize;
    if !(LENGTH_BYTES..=max_bytes).contains(&length) {
        return Ok(None);
    }
    let mut body = vec![0; length - LENGTH_BYTES];
    stream.read_exact(&mut body).await?;
    Ok(Some(body))
}

/// Appends a length and `parts` to `output`.
pub(super) fn append_body(output: &mut Vec<u8>, parts: &[&[u8]]) {
    let length = LENGTH_BYTES + parts.iter().map(|part| part.len()).sum::<usize>();
    output.put_u32(length as u32);
    parts.iter().for_each(|part| output.put_slice(part));
}

/// Appends the message of type `tag` whose body is `parts`.
pub(super) fn append_message(output: &mut Vec<u8>, tag: u8, parts: &[&[u8]]) {
    output.push(tag);
    append_body(output, parts);
}

/// Appends the [`AUTHENTICATION`] message with `code` and `data`.
pub(super) fn append_authentication(output: &mut Vec<u8>, code: u32, data: &str) {
    let parts = [&code.to_be_bytes(), data.as_bytes()];
    append_message(output, AUTHENTICATION, &parts);
}

/// Writes and flushes `bytes`.
pub(super) async fn send(stream: &mut impl Stream, bytes: &[u8]) -> io::Result<()> {
    stream.write_all(bytes).await?;
    stream.flush().await
}

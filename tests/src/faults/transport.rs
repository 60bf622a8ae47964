//! Copies bytes between a TLS connection and the HTTP server, which can't misbehave by itself.

use std::future::pending;
use std::io;

use bytes::{Bytes, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream, copy, split};
use tokio::net::TcpStream;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::watch;
use tokio_rustls::server::TlsStream;

// RFC 9113, sections 4.1, 6.4, 6.8 and 7.
const FRAME_HEADER_LENGTH: usize = 9;
const RST_STREAM: u8 = 3;
const GOAWAY: u8 = 7;
const NO_ERROR: u32 = 0;
pub(super) const INTERNAL_ERROR: u32 = 2;
pub(super) const REFUSED_STREAM: u32 = 7;

#[derive(Clone, Copy)]
pub(super) enum Termination {
    Reset,
    Close,
    /// Closes, in HTTP/2 after a GOAWAY.
    Shutdown {
        last_stream_id: u32,
    },
    Stall,
}

pub(super) enum Command {
    Terminate(Termination),
    /// Terminates after the write that contains these bytes.
    TerminateAfter(Bytes, Termination),
    SendGoaway {
        last_stream_id: u32,
    },
    ResetStream {
        stream_id: u32,
        error_code: u32,
    },
}

/// Relays between `peer` and `server` until either one closes, a command in `commands` terminates
/// the connection, or `close_signal` changes.
pub(super) async fn relay_connection(
    mut peer: TlsStream<TcpStream>,
    server: DuplexStream,
    commands: UnboundedReceiver<Command>,
    mut close_signal: watch::Receiver<()>,
) -> io::Result<()> {
    let is_http2 = peer.get_ref().1.alpn_protocol() == Some(b"h2");
    let (mut server_reader, mut server_writer) = split(server);
    let termination = {
        let (mut peer_reader, peer_writer) = split(&mut peer);
        tokio::select! {
            biased;
            result = relay_output(&mut server_reader, peer_writer, commands, is_http2) => result?,
            _ = copy(&mut peer_reader, &mut server_writer) => Termination::Close,
            _ = close_signal.changed() => Termination::Close,
        }
    };
    match termination {
        Termination::Reset => reset_connection(peer.into_inner().0),
        Termination::Shutdown { last_stream_id } if is_http2 => {
            peer.write_all(&encode_goaway(last_stream_id)).await?;
            close_connection(peer).await
        }
        Termination::Close | Termination::Shutdown { .. } => close_connection(peer).await,
        Termination::Stall => pending().await,
    }
}

async fn close_connection(mut peer: TlsStream<TcpStream>) -> io::Result<()> {
    peer.shutdown().await?;
    // Closing a socket that has unread data would send a RST.
    copy(&mut peer, &mut tokio::io::sink()).await.map(drop)
}

/// Closes `tcp` with a RST.
pub(super) fn reset_connection(tcp: TcpStream) -> io::Result<()> {
    let linger = Some(std::time::Duration::ZERO);
    Ok(rustix::net::sockopt::set_socket_linger(&tcp, linger)?)
}

async fn relay_output(
    mut server: impl AsyncRead + Unpin,
    mut peer: impl AsyncWrite + Unpin,
    mut commands: UnboundedReceiver<Command>,
    is_http2: bool,
) -> io::Result<Termination> {
    let mut buffer = BytesMut::new();
    let mut trigger = None;
    if is_http2 {
        // The server's SETTINGS must precede any injected frame.
        let mut header = [0; FRAME_HEADER_LENGTH];
        server.read_exact(&mut header).await?;
        let mut payload = vec![0; parse_payload_length(&header)];
        server.read_exact(&mut payload).await?;
        peer.write_all(&[&header[..], &payload].concat()).await?;
        peer.flush().await?;
    }
    loop {
        buffer.reserve(64 * 1024);
        tokio::select! {
            biased;
            Some(command) = commands.recv() => match command {
                Command::Terminate(termination) => return Ok(termination),
                Command::TerminateAfter(bytes, termination) => trigger = Some((bytes, termination)),
                _ if !is_http2 => return Ok(Termination::Close),
                Command::SendGoaway { last_stream_id } => {
                    peer.write_all(&encode_goaway(last_stream_id)).await?;
                }
                Command::ResetStream { stream_id, error_code } => {
                    peer.write_all(&encode_frame(RST_STREAM, stream_id, &[error_code])).await?;
                }
            },
            byte_count = server.read_buf(&mut buffer) => if byte_count? == 0 {
                return Ok(Termination::Close);
            },
        }
        // A command applies to the output that the server produced after sending it.
        if !commands.is_empty() {
            continue;
        }
        // Only complete frames are written, so that an injected frame splits none.
        let output = match is_http2 {
            true => buffer.split_to(measure_complete_frames(&buffer)),
            false => buffer.split(),
        };
        peer.write_all(&output).await?;
        peer.flush().await?;
        if let Some((bytes, termination)) = &trigger
            && memchr::memmem::find(&output, bytes).is_some()
        {
            return Ok(*termination);
        }
    }
}

/// Returns the total length of the complete frames at the start of `buffer`.
fn measure_complete_frames(buffer: &[u8]) -> usize {
    let mut offset = 0;
    while let Some(header) = buffer[offset..].first_chunk() {
        let end = offset + FRAME_HEADER_LENGTH + parse_payload_length(header);
        if end > buffer.len() {
            break;
        }
        offset = end;
    }
    offset
}

fn parse_payload_length(header: &[u8; FRAME_HEADER_LENGTH]) -> usize {
    u32::from_be_bytes([0, header[0], header[1], header[2]]) as usize
}

fn encode_goaway(last_stream_id: u32) -> BytesMut {
    encode_frame(GOAWAY, 0, &[last_stream_id, NO_ERROR])
}

fn encode_frame(frame_type: u8, stream_id: u32, payload: &[u32]) -> BytesMut {
    let payload_length = u8::try_from(size_of_val(payload)).unwrap();
    let mut frame = BytesMut::from(&[0, 0, payload_length, frame_type, 0][..]);
    frame.extend(stream_id.to_be_bytes());
    frame.extend(payload.iter().flat_map(|word| word.to_be_bytes()));
    frame
}

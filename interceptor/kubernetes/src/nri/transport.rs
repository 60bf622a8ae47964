//! NRI's framing: two ttrpc connections, multiplexed on one socket.
//!
//! A chunk is a channel id, a length and that many bytes of the channel's stream. In a stream, a
//! frame is a length, a stream id, a type byte, a flags byte and the payload. Integers are
//! big-endian and have 32 bits.

use anyhow::{Result, bail, ensure};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

const FRAME_HEADER_BYTES: usize = 10;
/// ttrpc's own limit.
const MAX_FRAME_BYTES: usize = FRAME_HEADER_BYTES + (4 << 20);
const REQUEST_TYPE: u8 = 1;
const RESPONSE_TYPE: u8 = 2;

/// A ttrpc connection, named after its server.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Channel {
    Plugin = 1,
    Runtime = 2,
}

/// A request to the server of `channel`, or its response.
#[derive(Debug, PartialEq)]
pub struct Frame {
    pub channel: Channel,
    pub stream_id: u32,
    pub payload: Vec<u8>,
}

/// The plug-in's end of the socket.
pub struct Transport<S> {
    socket: S,
    plugin_buffer: Vec<u8>,
    runtime_buffer: Vec<u8>,
}

impl<S: AsyncRead + AsyncWrite + Unpin> Transport<S> {
    pub fn new(socket: S) -> Self {
        Self {
            socket,
            plugin_buffer: Vec::new(),
            runtime_buffer: Vec::new(),
        }
    }

    /// Sends `frame` as one chunk.
    pub async fn send(&mut self, frame: &Frame) -> Result<()> {
        let frame_type = match frame.channel {
            Channel::Plugin => RESPONSE_TYPE,
            Channel::Runtime => REQUEST_TYPE,
        };
        let length = u32::try_from(frame.payload.len())?;
        let chunk_length = length + FRAME_HEADER_BYTES as u32;
        let integers = [frame.channel as u32, chunk_length, length, frame.stream_id];
        let header = integers.map(u32::to_be_bytes);
        let chunk = [header.as_flattened(), &[frame_type, 0], &frame.payload].concat();
        Ok(self.socket.write_all(&chunk).await?)
    }

    /// Returns the next complete frame of either channel.
    pub async fn receive(&mut self) -> Result<Frame> {
        loop {
            for channel in [Channel::Runtime, Channel::Plugin] {
                if let Some(frame) = self.take_frame(channel)? {
                    return Ok(frame);
                }
            }
            let channel = match self.socket.read_u32().await? {
                1 => Channel::Plugin,
                2 => Channel::Runtime,
                id => bail!("the runtime sent the unknown channel id {id}"),
            };
            let length = self.socket.read_u32().await? as usize;
            check_length(length)?;
            let mut chunk = vec![0; length];
            self.socket.read_exact(&mut chunk).await?;
            self.get_buffer(channel).append(&mut chunk);
        }
    }

    fn get_buffer(&mut self, channel: Channel) -> &mut Vec<u8> {
        match channel {
            Channel::Plugin => &mut self.plugin_buffer,
            Channel::Runtime => &mut self.runtime_buffer,
        }
    }

    fn take_frame(&mut self, channel: Channel) -> Result<Option<Frame>> {
        let buffer = self.get_buffer(channel);
        let [length, stream_id, ..] = *buffer.as_chunks::<4>().0 else {
            return Ok(None);
        };
        let frame_length = FRAME_HEADER_BYTES + u32::from_be_bytes(length) as usize;
        check_length(frame_length)?;
        Ok((buffer.len() >= frame_length).then(|| Frame {
            channel,
            stream_id: u32::from_be_bytes(stream_id),
            payload: (buffer.drain(..frame_length).skip(FRAME_HEADER_BYTES)).collect(),
        }))
    }
}

fn check_length(length: usize) -> Result<()> {
    ensure!(
        length <= MAX_FRAME_BYTES,
        "the runtime sent a message of {length} bytes, and the limit is {MAX_FRAME_BYTES}"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::io::Cursor;

    use futures_util::FutureExt;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn receive_frames(bytes: Vec<u8>) -> Vec<Frame> {
        let mut transport = Transport::new(Cursor::new(bytes));
        std::iter::from_fn(|| transport.receive().now_or_never()?.ok()).collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn frames_do_not_depend_on_chunk_boundaries(payloads: [Vec<u8>; 3], chunk_length in 1..300_usize) {
            let create_frame = |payload| Frame { channel: Channel::Plugin, stream_id: 7, payload };
            let expected = payloads.map(create_frame);
            let mut stream = Vec::new();
            for frame in &expected {
                let mut sender = Transport::new(Cursor::new(Vec::new()));
                sender.send(frame).now_or_never().unwrap().unwrap();
                stream.extend(&sender.socket.get_ref()[8..]);
            }
            let chunks = stream.chunks(chunk_length).flat_map(|chunk| {
                [&1_u32.to_be_bytes(), &(chunk.len() as u32).to_be_bytes(), chunk].concat()
            });
            prop_assert_eq!(receive_frames(chunks.collect()), expected);
        }
    }

    #[test]
    fn oversized_chunk_is_an_error() {
        let mut transport = Transport::new(Cursor::new(vec![0, 0, 0, 1, 255, 0, 0, 0]));
        let error = transport.receive().now_or_never().unwrap().unwrap_err();
        assert!(error.to_string().contains("the limit is"), "{error}");
    }
}

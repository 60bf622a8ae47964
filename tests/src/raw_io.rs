//! Raw reads and writes, for tests of behavior that an HTTP library would hide.

use std::io::{ErrorKind, Read, Write};

use tokio::io::AsyncReadExt;

use crate::Stream;

#[track_caller]
pub fn send(stream: &mut impl Write, text: &str) {
    stream.write_all(text.as_bytes()).unwrap();
    stream.flush().unwrap();
}

/// Reads through the end of `marker`, and no further.
#[track_caller]
pub fn read_until(stream: &mut impl Read, marker: &str) -> String {
    let (mut received, mut byte) = (Vec::new(), [0]);
    while !received.ends_with(marker.as_bytes()) {
        if let Err(error) = stream.read_exact(&mut byte) {
            panic!(
                "{error} before {marker:?}: {}",
                String::from_utf8_lossy(&received)
            );
        }
        received.extend(byte);
    }
    String::from_utf8_lossy(&received).into_owned()
}

/// Like [`read_until`], for an async server. Returns `None` if the peer disconnects first.
pub async fn receive_until(stream: &mut impl Stream, marker: &str) -> Option<String> {
    let mut received = Vec::new();
    while !received.ends_with(marker.as_bytes()) {
        received.push(stream.read_u8().await.ok()?);
    }
    Some(String::from_utf8_lossy(&received).into_owned())
}

/// Reads until the peer closes or resets the connection. Panics if the read times out.
#[track_caller]
pub fn read_to_close(stream: &mut impl Read) -> String {
    let mut received = Vec::new();
    if let Err(error) = stream.read_to_end(&mut received) {
        assert_ne!(
            error.kind(),
            ErrorKind::WouldBlock,
            "the peer did not close the connection"
        );
    }
    String::from_utf8_lossy(&received).into_owned()
}

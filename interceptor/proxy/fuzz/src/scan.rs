//! The scan misses nothing that the reference finds, and a `StreamScanner` never alters a stream.
//!
//! The first byte picks the size of the chunks.

use std::sync::LazyLock;

use bytes::Bytes;
use http::HeaderMap;
use interceptor_proxy::scan::{Framing, ScanError, ScanProgress, SecretMatcher, StreamScanner};

use crate::reference::reveals;

/// Short, so that the fuzzer can spell it. It starts like the end of an escape.
const SECRET: &[u8] = b"41tok/u00Zq8+3hf_Kw7=";

static MATCHER: LazyLock<SecretMatcher> = LazyLock::new(|| SecretMatcher::new([SECRET]));

pub fn check(input: &[u8]) -> bool {
    let Some((&size, text)) = input.split_first() else {
        return false;
    };
    let size = usize::from(size) + 1;
    let body = |fields: &[(&'static str, &str)]| {
        let parse = |&(name, value): &(&str, &str)| (name.parse().unwrap(), value.parse().unwrap());
        Framing::from_headers(&fields.iter().map(parse).collect::<HeaderMap>()).unwrap()
    };
    for framing in [
        body(&[("content-encoding", "deflate")]),
        body(&[
            ("content-type", "application/grpc"),
            ("grpc-encoding", "deflate"),
        ]),
        Framing::websocket(),
    ] {
        let _ = sift(framing, text, size);
    }

    let streamed = sift(body(&[]), text, size);
    let is_revealed = reveals(text, SECRET);
    if is_revealed {
        assert!(MATCHER.matches_bytes(text));
        assert_eq!(streamed, Err(ScanError::Match));
    }
    is_revealed
}

fn sift(framing: Framing, wire: &[u8], size: usize) -> Result<(), ScanError> {
    let mut scanner = StreamScanner::new(framing, MATCHER.hold_back());
    let mut due = wire;
    for chunk in wire.chunks(size).chain([&[][..]]) {
        scanner.push(Bytes::copy_from_slice(chunk), chunk.is_empty());
        while scanner.scan(MATCHER.patterns())? == ScanProgress::Paused {}
        while let Some(released) = scanner.pop() {
            due = due
                .strip_prefix(&released[..])
                .expect("the stream is unaltered");
        }
    }
    assert!(due.is_empty());
    Ok(())
}

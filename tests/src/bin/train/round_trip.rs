//! Prepared messages for connections that don't carry HTTP.

use std::io;

use interceptor_tests::Stream;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

/// The bytes that a client sends, and those with which its server responds.
pub struct RoundTrip {
    pub request: Vec<u8>,
    pub response: Vec<u8>,
}

/// Sends `count` requests on `stream`, repeating `round_trips`, and checks each response.
pub async fn send_requests(mut stream: impl Stream, round_trips: &[RoundTrip], count: usize) {
    for RoundTrip { request, response } in round_trips.iter().cycle().take(count) {
        write_message(&mut stream, request).await.unwrap();
        let mut received = vec![0; response.len()];
        stream.read_exact(&mut received).await.unwrap();
        assert_eq!(&received, response);
    }
}

/// Responds to [`send_requests`] until `stream` ends, which is an error.
pub async fn serve_requests(mut stream: impl Stream, round_trips: &[RoundTrip]) -> io::Result<()> {
    for RoundTrip { request, response } in round_trips.iter().cycle() {
        stream.read_exact(&mut vec![0; request.len()]).await?;
        write_message(&mut stream, response).await?;
    }
    Ok(())
}

/// Writes and flushes `bytes`.
pub async fn write_message(stream: &mut impl Stream, bytes: &[u8]) -> io::Result<()> {
    stream.write_all(bytes).await?;
    stream.flush().await
}

//! Opens a TCP connection by racing a host's addresses (Happy Eyeballs, RFC 8305).

use std::io;
use std::net::IpAddr;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use rustix::net::sockopt;
use tokio::net::TcpStream;

/// The delay before the next address is tried in parallel.
const CONNECTION_ATTEMPT_DELAY: Duration = Duration::from_millis(250);
/// Keeps NAT entries alive during a long query, and detects a dead peer.
const KEEPALIVE_IDLE: Duration = Duration::from_secs(30);
/// Several probes fit in the default `body_timeout`, so that one lost probe ends no connection.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(10);

/// Returns the first connection to `port` that succeeds among `addresses`, or the last error.
pub async fn connect_happy_eyeballs(addresses: &[IpAddr], port: u16) -> io::Result<TcpStream> {
    let mut remaining_addresses = addresses.iter();
    let mut attempts = FuturesUnordered::new();
    let mut last_error = io::Error::other("the host has no IP address");
    loop {
        attempts.extend(
            remaining_addresses
                .next()
                .map(|ip| TcpStream::connect((*ip, port))),
        );
        tokio::select! {
            result = attempts.next() => match result {
                Some(Ok(stream)) => return set_socket_options(stream),
                Some(Err(error)) => last_error = error,
                None => return Err(last_error),
            },
            () = tokio::time::sleep(CONNECTION_ATTEMPT_DELAY), if remaining_addresses.len() > 0 => {}
        }
    }
}

pub(super) fn set_socket_options(stream: TcpStream) -> io::Result<TcpStream> {
    stream.set_nodelay(true)?;
    sockopt::set_socket_keepalive(&stream, true)?;
    sockopt::set_tcp_keepidle(&stream, KEEPALIVE_IDLE)?;
    sockopt::set_tcp_keepintvl(&stream, KEEPALIVE_INTERVAL)?;
    Ok(stream)
}

#[cfg(test)]
mod tests {
    use tokio::net::{TcpListener, TcpSocket};

    use super::*;

    #[tokio::test]
    async fn connect_tries_next_address_after_refusal() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let listening_address = listener.local_addr().unwrap();
        let bound_socket = TcpSocket::new_v4().unwrap();
        let closed_ip = IpAddr::from([127, 0, 0, 2]);
        bound_socket
            .bind((closed_ip, listening_address.port()).into())
            .unwrap();

        let stream = connect_happy_eyeballs(
            &[closed_ip, listening_address.ip()],
            listening_address.port(),
        )
        .await;
        assert_eq!(stream.unwrap().peer_addr().unwrap(), listening_address);
        let error = connect_happy_eyeballs(&[closed_ip], listening_address.port())
            .await
            .unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::ConnectionRefused);
    }
}

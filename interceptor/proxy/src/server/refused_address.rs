//! Finds the name behind a connection to the address that all refused names share.

use std::time::Duration;

use rustls::server::Acceptor;
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use crate::audit::EventKind;
use crate::base::host::{Endpoint, HTTP_PORT, HTTPS_PORT, Host};
use crate::base::refusal::Reason;
use crate::base::stream::reset_on_close;
use crate::sandbox::{REFUSED_ADDRESS, Sandbox};
use crate::service;

/// In some protocols the server speaks first, so the client's first bytes may never come.
const FIRST_BYTES_TIMEOUT: Duration = Duration::from_secs(1);
/// `peek` returns at once while any byte is unread, so an incomplete message is polled.
const POLL_INTERVAL: Duration = Duration::from_millis(20);
const MAX_PEEKED_BYTES: usize = 8192;

/// The destination that a client names in its first bytes.
#[derive(Debug, PartialEq)]
pub(super) struct NamedDestination {
    pub host: Host,
    /// Whether the client speaks HTTP, and so can read a refusal.
    pub is_http: bool,
}

/// Returns the destination in the SNI or the `Host` header on `socket`, and consumes no byte.
/// If there is none, logs the refusal of the connection to `port`, and returns `None`.
pub(super) async fn identify_destination(
    sandbox: &Sandbox,
    socket: &TcpStream,
    port: u16,
) -> Option<NamedDestination> {
    let latest_host = sandbox.get_latest_refused_host();
    // An HTTP client may open a connection long before its request, or close it unused.
    if matches!(port, HTTP_PORT | HTTPS_PORT) && !matches!(socket.peek(&mut [0]).await, Ok(1)) {
        return None;
    }
    if let Ok(Some(destination)) = timeout(FIRST_BYTES_TIMEOUT, peek_destination(socket)).await {
        return Some(destination);
    }
    let message = format!("the policy doesn't allow the host of this connection to port {port}");
    let mut refusal = Reason::HostNotAllowed.with_message(message);
    // Another lookup may have come in between, so this name never selects an upstream.
    if let Some(host) = latest_host {
        refusal.message = format!("{}, which is probably {host}", refusal.message).into();
        refusal.remedy = service::refuse_tunnel(&Endpoint { host, port }).remedy;
    }
    let address = format!("{REFUSED_ADDRESS}:{port}");
    sandbox.record_refusal(EventKind::Connection, &address, &refusal);
    reset_on_close(socket);
    None
}

async fn peek_destination(socket: &TcpStream) -> Option<NamedDestination> {
    let mut buffer = vec![0; MAX_PEEKED_BYTES];
    loop {
        let length = socket.peek(&mut buffer).await.ok().filter(|it| *it > 0)?;
        match parse_destination(&buffer[..length]) {
            Ok(destination) => return Some(destination),
            Err(ParseError::Incomplete) => sleep(POLL_INTERVAL).await,
            Err(ParseError::NoName) => return None,
        }
    }
}

#[derive(Debug, PartialEq)]
enum ParseError {
    Incomplete,
    NoName,
}

fn parse_destination(bytes: &[u8]) -> Result<NamedDestination, ParseError> {
    match bytes.first() {
        Some(byte) if byte.is_ascii_uppercase() => parse_request_head(bytes),
        _ => parse_client_hello(bytes),
    }
}

fn parse_client_hello(mut bytes: &[u8]) -> Result<NamedDestination, ParseError> {
    let mut acceptor = Acceptor::default();
    while !bytes.is_empty() {
        (acceptor.read_tls(&mut bytes)).map_err(|_| ParseError::NoName)?;
        let Some(accepted) = acceptor.accept().map_err(|_| ParseError::NoName)? else {
            continue;
        };
        let hello = accepted.client_hello();
        let host = hello.server_name().and_then(|name| name.parse().ok());
        let mut protocols = hello.alpn().into_iter().flatten();
        return Ok(NamedDestination {
            host: host.ok_or(ParseError::NoName)?,
            is_http: protocols.any(|it| it == b"h2" || it.starts_with(b"http/")),
        });
    }
    Err(ParseError::Incomplete)
}

/// The result only selects the origin. The HTTP server parses the head again, and checks its host.
fn parse_request_head(bytes: &[u8]) -> Result<NamedDestination, ParseError> {
    let lines = bytes.split_inclusive(|byte| *byte == b'\n');
    let mut lines = lines.filter_map(|line| str::from_utf8(line.strip_suffix(b"\n")?).ok());
    let request_line = lines.next().ok_or(ParseError::Incomplete)?;
    if !request_line.contains(" HTTP/1.") {
        return Err(ParseError::NoName);
    }
    let mut headers = lines.filter_map(|line| line.split_once(':'));
    let header = headers.find(|(name, _)| name.eq_ignore_ascii_case("host"));
    let (_, authority) = header.ok_or(ParseError::Incomplete)?;
    let Endpoint { host, .. } = authority.parse().map_err(|_| ParseError::NoName)?;
    let is_http = true;
    Ok(NamedDestination { host, is_http })
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use rustls::crypto::aws_lc_rs::default_provider;
    use rustls::{ClientConfig, ClientConnection, RootCertStore};

    use super::*;

    const REQUEST: &[u8] = b"GET / HTTP/1.1\r\nAccept: */*\r\nhOST: Example.com:8080\r\n";

    fn create_client_hello(protocol: &str) -> Vec<u8> {
        let mut config = ClientConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(RootCertStore::empty())
            .with_no_client_auth();
        config.alpn_protocols = vec![protocol.into()];
        let (name, mut bytes) = ("example.com".try_into().unwrap(), Vec::new());
        let mut client = ClientConnection::new(Arc::new(config), name).unwrap();
        client.write_tls(&mut bytes).unwrap();
        bytes
    }

    #[test]
    fn destination_is_parsed_only_from_complete_message() {
        for (bytes, is_http) in [
            (REQUEST.to_vec(), true),
            (create_client_hello("http/1.1"), true),
            (create_client_hello("postgresql"), false),
        ] {
            let host = "example.com".parse().unwrap();
            let expected = NamedDestination { host, is_http };
            assert_eq!(parse_destination(&bytes), Ok(expected));
            for length in 1..bytes.len() {
                let result = parse_destination(&bytes[..length]);
                assert_eq!(result, Err(ParseError::Incomplete));
            }
        }
    }

    #[test]
    fn other_protocols_have_no_name() {
        for bytes in [&b"SSH-2.0-OpenSSH\r\n"[..], b"\0\0\0\x08\x04\xd2\x16\x2f"] {
            assert_eq!(parse_destination(bytes), Err(ParseError::NoName));
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(80), ..ProptestConfig::default() })]

        #[test]
        fn parsed_host_occurs_in_mutated_request(
            mutations in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4),
        ) {
            let mut bytes = REQUEST.to_vec();
            for (index, byte) in mutations {
                *index.get_mut(&mut bytes) = byte;
            }
            if let Ok(destination) = parse_destination(&bytes) {
                let text = String::from_utf8_lossy(&bytes).to_lowercase();
                prop_assert!(text.contains(destination.host.as_str()));
            }
        }
    }
}

//! The client's login to the engine. No operation is open yet, so `header_timeout` bounds it.

use std::io;

use aws_lc_rs::digest::Digest;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;

use super::error::LoginError;
use super::wire::{self, Stream, authentication};
use crate::base::host::Endpoint;
use crate::base::refusal::Reason;
use crate::service::postgres::{
    MAX_STARTUP_BYTES, Postgres, ScramVerifier, Startup, StartupPacket,
};

/// The first byte of a TLS handshake record. As a length, it would exceed the limit.
const TLS_HANDSHAKE: u8 = 0x16;

/// A connection from the sandbox, after encryption was negotiated.
pub(crate) struct Client<S> {
    pub stream: S,
    /// The server that it asked for.
    pub endpoint: Endpoint,
    /// The channel binding of the leaf that it was shown. `None` without TLS.
    pub certificate_hash: Option<Digest>,
}

/// What follows the client's requests for encryption.
pub(crate) enum Negotiation {
    /// The next bytes are a TLS handshake.
    Tls,
    /// The client sent this without encryption.
    Plain(Result<StartupPacket, LoginError>),
}

/// Accepts a request for TLS, and declines one for GSSAPI encryption.
pub(crate) async fn negotiate_encryption(socket: &mut TcpStream) -> Negotiation {
    let mut first_byte = [0];
    if socket.peek(&mut first_byte).await.is_ok() && first_byte == [TLS_HANDSHAKE] {
        return Negotiation::Tls;
    }
    // If a reply can't be sent, the next read fails too.
    let mut packet = read_startup_packet(socket).await;
    if matches!(packet, Ok(StartupPacket::GssRequest)) {
        wire::send(socket, b"N").await.ok();
        packet = read_startup_packet(socket).await;
    }
    if matches!(packet, Ok(StartupPacket::TlsRequest)) {
        wire::send(socket, b"S").await.ok();
        return Negotiation::Tls;
    }
    Negotiation::Plain(packet)
}

/// Reads and parses one start-up packet.
pub(crate) async fn read_startup_packet(
    stream: &mut impl Stream,
) -> Result<StartupPacket, LoginError> {
    Ok(StartupPacket::parse(read_body(stream).await?.into())?)
}

impl<S: Stream> Client<S> {
    /// Checks that the client's password is the placeholder of `service`. Returns the messages that
    /// complete its login, which must not be sent until the server has accepted the engine's.
    pub(super) async fn authenticate(
        &mut self,
        startup: &Startup,
        service: &Postgres,
    ) -> Result<Vec<u8>, LoginError> {
        let mut output = Vec::new();
        if let Some(extensions) = startup.list_declined_extensions() {
            let count = (extensions.len() as u32).to_be_bytes();
            let version = wire::PROTOCOL_VERSION.to_be_bytes();
            let mut parts: Vec<&[u8]> = vec![&version, &count];
            parts.extend(extensions.into_iter().flat_map(|name| [name, b"\0"]));
            wire::append_message(&mut output, wire::NEGOTIATE_PROTOCOL_VERSION, &parts);
        }
        let mechanisms = ScramVerifier::list_mechanisms(self.certificate_hash.is_some());
        wire::append_authentication(&mut output, authentication::SASL, &mechanisms);
        let response = self.request_response(&mut output).await?;

        let certificate_hash = self.certificate_hash.as_ref().map(Digest::as_ref);
        let exchange = (service.get_verifier()).start_exchange(&response, certificate_hash)?;
        let challenge = exchange.challenge();
        wire::append_authentication(&mut output, authentication::SASL_CONTINUE, challenge);
        let response = self.request_response(&mut output).await?;

        let signature = exchange.finish(&response, &service.context.name)?;
        wire::append_authentication(&mut output, authentication::SASL_FINAL, &signature);
        wire::append_authentication(&mut output, authentication::OK, "");
        Ok(output)
    }

    /// Sends and clears `request`, and returns the body of the client's SASL response.
    async fn request_response(&mut self, request: &mut Vec<u8>) -> Result<Vec<u8>, LoginError> {
        let request = std::mem::take(request);
        (wire::send(&mut self.stream, &request).await).map_err(report_disconnection)?;
        match self.stream.read_u8().await.map_err(report_disconnection)? {
            wire::PASSWORD => read_body(&mut self.stream).await,
            // A driver that has no password may send `Terminate`.
            b'X' => Err(LoginError::Disconnected),
            _ => Err((Reason::MalformedRequest)
                .with_message("the client sent another message before its password")
                .into()),
        }
    }
}

async fn read_body(stream: &mut impl Stream) -> Result<Vec<u8>, LoginError> {
    let body = wire::read_body(stream, MAX_STARTUP_BYTES).await;
    body.map_err(report_disconnection)?.ok_or_else(|| {
        let message = format!(
            "expected a PostgreSQL login message with a length from 4 to {MAX_STARTUP_BYTES} bytes"
        );
        Reason::MalformedRequest.with_message(message).into()
    })
}

fn report_disconnection(_: io::Error) -> LoginError {
    LoginError::Disconnected
}

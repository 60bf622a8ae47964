//! The engine's login to the server, always over verified TLS.

use bytes::BytesMut;
use postgres_protocol::authentication::sasl::{ChannelBinding, SCRAM_SHA_256, SCRAM_SHA_256_PLUS};
use postgres_protocol::message::frontend;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio_rustls::client::TlsStream;

use super::channel_binding::hash_certificate;
use super::error::LoginError;
use super::wire::{self, authentication};
use crate::authz::PostgresLogin;
use crate::base::host::Endpoint;
use crate::base::refusal::{Reason, Refusal};
use crate::base::stream::Readahead;
use crate::dial::{Alpn, Dialer};
use crate::sandbox::Sandbox;
use crate::service::postgres::{CancelKey, Startup};

/// The limit on all that a server sends before it is ready for a query.
const MAX_LOGIN_BYTES: usize = 64 * 1024;

/// A connection to a server whose certificate is verified.
pub(super) struct Upstream {
    pub stream: TlsStream<Readahead<TcpStream>>,
    endpoint: Endpoint,
    /// The notices and parameters that the server has sent, and at last its `ReadyForQuery`.
    pub greeting: Vec<u8>,
    /// Some proxies send none.
    pub cancel_key: Option<CancelKey>,
}

impl Upstream {
    /// Connects to `endpoint`, which is also the SNI. Unless `uses_direct_tls`, it asks for TLS first.
    pub async fn connect(
        dialer: &Dialer,
        endpoint: &Endpoint,
        uses_direct_tls: bool,
    ) -> Result<Self, Refusal> {
        let mut socket = (dialer.connect_tcp(endpoint).await).map_err(|it| it.to_refusal())?;
        if !uses_direct_tls {
            let mut request = BytesMut::new();
            frontend::ssl_request(&mut request);
            let sent = wire::send(&mut socket, &request).await;
            match sent.and(socket.read_u8().await) {
                Ok(b'S') => {}
                Ok(b'N') => {
                    let cause = "has no TLS, and the password is sent only to a verified server";
                    return Err(refuse_server(endpoint, cause).permanent());
                }
                // Nothing is authenticated yet, so even an error's text is not relayed.
                _ => return Err(refuse_server(endpoint, "didn't answer the request for TLS")),
            }
        }
        let stream = dialer.start_tls(endpoint, Alpn::Postgres, socket).await;
        Ok(Self {
            stream: stream.map_err(|error| error.to_refusal())?,
            endpoint: endpoint.clone(),
            greeting: Vec::new(),
            cancel_key: None,
        })
    }

    /// Connects to the server of `login`, and opens a session with the settings of `startup`.
    pub async fn log_in(
        sandbox: &Sandbox,
        dialer: &Dialer,
        login: &PostgresLogin,
        startup: &Startup,
    ) -> Result<Self, LoginError> {
        let uses_direct_tls = login.connection().uses_direct_tls;
        let mut upstream = Self::connect(dialer, login.endpoint(), uses_direct_tls).await?;
        upstream.send(&encode_startup(login, startup)).await?;
        upstream.authenticate(sandbox, login).await?;
        loop {
            match upstream.read_message().await? {
                (wire::BACKEND_KEY_DATA, body) => upstream.cancel_key = CancelKey::parse(&body),
                (tag @ wire::READY_FOR_QUERY, body) => {
                    wire::append_message(&mut upstream.greeting, tag, &[&body]);
                    return Ok(upstream);
                }
                _ => return Err(upstream.refuse_protocol()),
            }
        }
    }

    async fn authenticate(
        &mut self,
        sandbox: &Sandbox,
        login: &PostgresLogin,
    ) -> Result<(), LoginError> {
        let (code, data) = self.read_authentication().await?;
        match code {
            authentication::SASL => self.run_scram(sandbox, login, &data).await?,
            _ if login.connection().requires_channel_binding => return Err(self.refuse_unbound()),
            authentication::OK => return Ok(()),
            authentication::CLEAR_TEXT => self.send(&login.encode_password(None)).await?,
            authentication::MD5 => {
                let salt = data.try_into().map_err(|_| self.refuse_protocol())?;
                self.send(&login.encode_password(Some(salt))).await?;
            }
            _ => return Err(self.refuse_method()),
        }
        self.expect_authentication(authentication::OK).await?;
        Ok(())
    }

    /// Proves the password, and checks the server's proof. `mechanisms` is the server's list.
    async fn run_scram(
        &mut self,
        sandbox: &Sandbox,
        login: &PostgresLogin,
        mechanisms: &[u8],
    ) -> Result<(), LoginError> {
        let is_offered = |name: &str| {
            mechanisms
                .split(|it| *it == 0)
                .any(|it| it == name.as_bytes())
        };
        let certificates = self.stream.get_ref().1.peer_certificates();
        let hash = certificates.and_then(|chain| hash_certificate(chain.first()?));
        let (mechanism, binding) = match hash {
            Some(hash) if is_offered(SCRAM_SHA_256_PLUS) => (
                SCRAM_SHA_256_PLUS,
                ChannelBinding::tls_server_end_point(hash.as_ref().to_vec()),
            ),
            _ if login.connection().requires_channel_binding => return Err(self.refuse_unbound()),
            _ if !is_offered(SCRAM_SHA_256) => return Err(self.refuse_method()),
            Some(_) => (SCRAM_SHA_256, ChannelBinding::unrequested()),
            None => (SCRAM_SHA_256, ChannelBinding::unsupported()),
        };
        let (mut scram, mut output) = (login.start_scram(binding), BytesMut::new());
        frontend::sasl_initial_response(mechanism, scram.message(), &mut output)
            .map_err(|_| self.refuse_protocol())?;
        self.send(&output.split()).await?;

        let challenge = (self.expect_authentication(authentication::SASL_CONTINUE)).await?;
        let cause = "sent a SCRAM challenge that is invalid or has over 100000 iterations";
        let refusal = refuse_server(&self.endpoint, cause).permanent();
        // The key derivation takes milliseconds and can't be divided.
        let derive = move || scram.update(&challenge).map(|()| scram).or(Err(refusal));
        let mut scram = sandbox.run_parser(derive).await?;
        frontend::sasl_response(scram.message(), &mut output)
            .map_err(|_| self.refuse_protocol())?;
        self.send(&output).await?;

        let signature = (self.expect_authentication(authentication::SASL_FINAL)).await?;
        (scram.finish(&signature)).map_err(|_| self.refuse("sent a wrong SCRAM signature"))
    }

    /// Returns the data of the next message, which must be the authentication `expected_code`.
    async fn expect_authentication(&mut self, expected_code: u32) -> Result<Vec<u8>, LoginError> {
        match self.read_authentication().await? {
            (code, data) if code == expected_code => Ok(data),
            _ => Err(self.refuse_protocol()),
        }
    }

    async fn read_authentication(&mut self) -> Result<(u32, Vec<u8>), LoginError> {
        let (tag, body) = self.read_message().await?;
        match (tag, body.split_first_chunk()) {
            (wire::AUTHENTICATION, Some((code, data))) => {
                Ok((u32::from_be_bytes(*code), data.to_vec()))
            }
            _ => Err(self.refuse_protocol()),
        }
    }

    /// Returns the type and the body of the next message that is not for `greeting`.
    async fn read_message(&mut self) -> Result<(u8, Vec<u8>), LoginError> {
        loop {
            let max_bytes = MAX_LOGIN_BYTES.saturating_sub(self.greeting.len());
            let tag = (self.stream.read_u8().await).map_err(|_| self.refuse_closed())?;
            let body = wire::read_body(&mut self.stream, max_bytes).await;
            let body = body.map_err(|_| self.refuse_closed())?;
            let body = body.ok_or_else(|| self.refuse_protocol())?;
            match tag {
                wire::ERROR_RESPONSE => return Err(LoginError::Rejected(body)),
                wire::NOTICE_RESPONSE | wire::PARAMETER_STATUS => {
                    wire::append_message(&mut self.greeting, tag, &[&body]);
                }
                _ => return Ok((tag, body)),
            }
        }
    }

    /// Writes and flushes `bytes`.
    pub async fn send(&mut self, bytes: &[u8]) -> Result<(), Refusal> {
        (wire::send(&mut self.stream, bytes).await).map_err(|_| self.refuse_closed())
    }

    fn refuse_closed(&self) -> Refusal {
        refuse_server(&self.endpoint, "closed the connection")
    }

    fn refuse_protocol(&self) -> LoginError {
        self.refuse("sent an unexpected message during the login")
    }

    fn refuse_method(&self) -> LoginError {
        self.refuse("asks for another authentication method than scram-sha-256, md5 or password")
    }

    fn refuse_unbound(&self) -> LoginError {
        self.refuse("offers no channel binding, and the token's URL has channel_binding=require")
    }

    fn refuse(&self, cause: &str) -> LoginError {
        refuse_server(&self.endpoint, cause).permanent().into()
    }
}

/// Returns the transient refusal "the server at `endpoint` `cause`".
pub(super) fn refuse_server(endpoint: &Endpoint, cause: &str) -> Refusal {
    Reason::UpstreamUnreachable.with_message(format!("the server at {endpoint} {cause}"))
}

/// Returns the `StartupMessage`. The token's `options` follow the client's, so they take precedence.
fn encode_startup(login: &PostgresLogin, startup: &Startup) -> Vec<u8> {
    let (client_options, mut parameters): (Vec<_>, Vec<_>) =
        (startup.list_settings()).partition(|(name, _)| *name == b"options");
    let token_options = login.connection().options.as_deref().map(str::as_bytes);
    let options = client_options.into_iter().map(|(_, value)| value);
    let options = Vec::from_iter(options.chain(token_options)).join(&b' ');
    if !options.is_empty() {
        parameters.push((b"options", &options));
    }
    let version = wire::PROTOCOL_VERSION.to_be_bytes();
    let mut parts: Vec<&[u8]> = vec![&version];
    let identity: [(&[u8], &[u8]); 2] = [
        (b"user", login.user().as_bytes()),
        (b"database", login.database().as_bytes()),
    ];
    for (name, value) in identity.into_iter().chain(parameters) {
        parts.extend([name, b"\0", value, b"\0"]);
    }
    parts.push(b"\0");
    let mut packet = Vec::new();
    wire::append_body(&mut packet, &parts);
    packet
}

//! The `broker` source: requests a subject's token from the operator's HTTP endpoint.

use std::time::Duration;

use anyhow::{Context, anyhow};
use bytes::Bytes;
use http::{Method, Response};
use serde_json::json;
use zeroize::Zeroizing;

use super::http::ApiRequest;
use super::lease::Lease;
use super::response::{self, ResponseParser};
use super::{CredentialError, Principal, Token};
use interceptor_proxy::dial::Dialer;
use interceptor_proxy::policy::{Broker, BrokerAddress, Service};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// Requests the token of one subject and service.
pub struct BrokerClient {
    broker: Broker,
    request_body: Bytes,
    parser: ResponseParser,
    dialer: Dialer,
}

impl BrokerClient {
    /// Creates the client. Fails if `principal` has no subject.
    pub fn new(
        broker: &Broker,
        service: &Service,
        principal: Principal<'_>,
        dialer: &Dialer,
    ) -> anyhow::Result<Self> {
        let subject =
            (principal.subject).context("a `broker` source requires a subject: pass --subject")?;
        let request_body =
            json!({ "subject": subject, "sandbox": principal.sandbox, "service": service.name });
        Ok(Self {
            broker: broker.clone(),
            request_body: request_body.to_string().into(),
            parser: ResponseParser::new(service, broker.interval),
            dialer: dialer.with_new_resolver(),
        })
    }

    /// Returns the configured `interval` between requests.
    pub fn interval(&self) -> Duration {
        self.broker.interval
    }

    /// Sends one request to the broker and parses the response.
    pub async fn fetch(&self) -> Result<Lease, CredentialError> {
        let result = match tokio::time::timeout(REQUEST_TIMEOUT, self.send_request()).await {
            Ok(Ok(response)) => self.parse_response(&response),
            Ok(Err(error)) => Err(error.into()),
            Err(_) => Err(anyhow!("no response within {REQUEST_TIMEOUT:?}").into()),
        };
        result.map_err(|failure| failure.with_source("the broker"))
    }

    async fn send_request(&self) -> anyhow::Result<Response<Bytes>> {
        let bearer = Token::read_optional(self.broker.auth_file.as_deref()).await?;
        let request = ApiRequest {
            method: Method::POST,
            content_type: "application/json",
            authorization: bearer.map(|token| Zeroizing::new(["Bearer ", token.expose()].concat())),
            body: self.request_body.clone(),
        };
        match &self.broker.address {
            BrokerAddress::Https(url) => request.send_to_url(url, &self.dialer).await,
            BrokerAddress::Socket(path) => request.send_to_socket(path).await,
        }
    }

    fn parse_response(&self, response: &Response<Bytes>) -> Result<Lease, CredentialError> {
        match response.status().as_u16() {
            200..300 => self.parser.parse(response.body()),
            403 | 404 | 410 => Err(CredentialError::revoked_by_source()),
            _ if response::is_revocation(response.body()) => {
                Err(CredentialError::revoked_by_source())
            }
            401 => Err(anyhow!("the server returned status 401: check `auth_file`").into()),
            status => Err(anyhow!("the server returned status {status}").into()),
        }
    }
}

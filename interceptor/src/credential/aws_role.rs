//! `role_arn`: one role session for each sandbox. The keys that assume it stay in the supervisor.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, anyhow, bail};
use bytes::Bytes;
use http::{Method, Request, Response};
use tokio::sync::Mutex;

use super::lease::{Lease, Validity};
use super::{CredentialError, CredentialValue, Principal, Token};
use interceptor_proxy::authz::sigv4::{SigningInput, compute_headers, hash_payload};
use interceptor_proxy::base::aws_keys::AwsKeys;
use interceptor_proxy::base::aws_response::{find_fields, find_keys};
use interceptor_proxy::base::http_call;
use interceptor_proxy::dial::{Alpn, Dialer};
use interceptor_proxy::policy::{AwsApi, AwsSettings};

/// Every role allows this much, and a role that another role assumes allows no more.
const SESSION_DURATION: Duration = Duration::from_secs(60 * 60);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);
/// How long a session that can't be renewed is used before the next attempt.
const RETRY_INTERVAL: Duration = Duration::from_secs(30);
const MAX_RESPONSE_BYTES: usize = 64 * 1024;
const MAX_SESSION_NAME_LENGTH: usize = 64;
const CONTENT_TYPE: &str = "application/x-www-form-urlencoded; charset=utf-8";

/// Assumes one role for one sandbox.
pub struct RoleSession {
    role_arn: String,
    session_name: String,
    region: String,
    dialer: Dialer,
    /// The latest session, and the keys that assumed it.
    latest: Mutex<Option<(Lease, Token)>>,
}

impl RoleSession {
    /// Returns the session of `principal`, or `None` if `settings` have no `role_arn`.
    pub fn new(settings: &AwsSettings, principal: Principal<'_>, dialer: &Dialer) -> Option<Self> {
        Some(Self {
            role_arn: settings.role_arn.clone()?,
            session_name: format_session_name(principal.subject.unwrap_or(principal.sandbox)),
            region: settings.regions.first()?.clone(),
            dialer: dialer.with_new_resolver(),
            latest: Mutex::default(),
        })
    }

    /// Returns the session of `keys`, and starts one if that is due. The lease lasts no longer than
    /// `key_validity`, so that the source of `keys` is checked as often as with no role.
    pub async fn fetch(
        &self,
        keys: &CredentialValue,
        key_validity: Option<Validity>,
    ) -> Result<Lease, CredentialError> {
        let (mut latest, now) = (self.latest.lock().await, SystemTime::now());
        let current = latest.take().filter(|(lease, earlier_keys)| {
            earlier_keys.expose() == keys.token.expose() && now < lease.validity.expires_at
        });
        let mut lease = match current {
            Some((lease, _)) if now < lease.validity.refresh_at => lease,
            current => match (self.assume_role(&keys.token).await, current) {
                (Ok(lease), _) => lease,
                (Err(error), None) => {
                    return Err(CredentialError::from(error).with_source("sts:AssumeRole"));
                }
                (Err(error), Some((mut lease, _))) => {
                    tracing::warn!(
                        "failed to renew the session of {}: {error:#}",
                        self.role_arn
                    );
                    lease.validity.refresh_at = lease.validity.expires_at.min(now + RETRY_INTERVAL);
                    lease
                }
            },
        };
        *latest = Some((lease.clone(), keys.token.duplicate()));
        if let Some(Validity {
            refresh_at,
            expires_at,
        }) = key_validity
        {
            // The request to STS has used a part of the keys' lease.
            let elapsed = now.elapsed().unwrap_or_default();
            let validity = &mut lease.validity;
            validity.refresh_at = validity.refresh_at.min(refresh_at + elapsed);
            validity.expires_at = validity.expires_at.min(expires_at + elapsed);
        }
        Ok(lease)
    }

    async fn assume_role(&self, keys: &Token) -> anyhow::Result<Lease> {
        let started_at = SystemTime::now();
        let response = tokio::time::timeout(REQUEST_TIMEOUT, self.send_request(keys)).await;
        let response =
            response.map_err(|_| anyhow!("no response within {REQUEST_TIMEOUT:?}"))??;
        let body = str::from_utf8(response.body()).context("the response is not UTF-8")?;
        if !response.status().is_success() {
            bail!("{}", self.describe_error(response.status().as_u16(), body));
        }
        let keys = find_keys(body).map_err(|cause| anyhow!("the response is invalid: {cause}"))?;
        let token = Token::parse(keys.context("the response has no keys")?.token.as_bytes())?;
        Ok(Lease {
            value: Arc::new(token.into()),
            validity: Validity::new(started_at, SESSION_DURATION, SESSION_DURATION),
        })
    }

    async fn send_request(&self, keys: &Token) -> anyhow::Result<Response<Bytes>> {
        let host = AwsApi::find_by_name("sts").and_then(|sts| sts.list_hosts(&self.region).next());
        let host = host.context("STS has no endpoint")?;
        let body = form_urlencoded::Serializer::new(String::new())
            .append_pair("Action", "AssumeRole")
            .append_pair("Version", "2011-06-15")
            .append_pair("RoleArn", &self.role_arn)
            .append_pair("RoleSessionName", &self.session_name)
            .append_pair("DurationSeconds", &SESSION_DURATION.as_secs().to_string())
            .finish();
        let headers = [("content-type", CONTENT_TYPE), ("host", &host)];
        let input = SigningInput {
            method: &Method::POST,
            path: "/",
            query: "",
            headers: &headers,
            payload_hash: &hash_payload(body.as_bytes()),
            region: &self.region,
            service: "sts",
            time: SystemTime::now(),
        };
        let signed = AwsKeys::from_token(keys.expose()).and_then(|it| compute_headers(&input, it));
        let (signature_headers, _) = signed.context("the keys can't sign a request")?;
        let request = (headers.iter()).fold(Request::post("/"), |request, (name, value)| {
            request.header(*name, *value)
        });
        let mut request = request.body(body.into())?;
        request.headers_mut().extend(signature_headers);
        let stream = self.dialer.connect_tls(&host.parse()?, Alpn::Http1).await?;
        http_call::send_request(stream, request, MAX_RESPONSE_BYTES).await
    }

    /// STS's own message can quote the session token, so only its code is reported.
    fn describe_error(&self, status: u16, body: &str) -> String {
        let code = find_fields(body, "Code").pop().map(|field| field.value);
        let code = code.filter(|it| it.len() < 40 && it.bytes().all(|it| it.is_ascii_alphabetic()));
        let code = code.as_ref().map_or("no error code", |code| code.as_str());
        let advice = match code {
            _ if body.contains("Signature expired") || body.contains("not yet current") => {
                "this host's clock differs from AWS's: synchronize it".to_owned()
            }
            "AccessDenied" => format!(
                "the keys may not assume {} as {}: check the role's trust policy",
                self.role_arn, self.session_name
            ),
            "InvalidClientTokenId" => "AWS doesn't know the access key ID".to_owned(),
            "SignatureDoesNotMatch" => "the secret access key is wrong".to_owned(),
            "ExpiredToken" => "the keys have expired".to_owned(),
            _ => return format!("the server returned status {status} ({code})"),
        };
        format!("{advice} (status {status}, {code})")
    }
}

/// Returns `subject` as a `RoleSessionName`. If that needs a change, a digest keeps it distinct.
fn format_session_name(subject: &str) -> String {
    const DIGEST_LENGTH: usize = 12;
    let is_valid =
        |character: char| character.is_ascii_alphanumeric() || "_+=,.@-".contains(character);
    if (2..=MAX_SESSION_NAME_LENGTH).contains(&subject.len()) && subject.chars().all(is_valid) {
        return subject.to_owned();
    }
    let characters = subject
        .chars()
        .map(|it| if is_valid(it) { it } else { '_' });
    let prefix = String::from_iter(characters.take(MAX_SESSION_NAME_LENGTH - DIGEST_LENGTH - 1));
    format!(
        "{prefix}-{}",
        &hash_payload(subject.as_bytes())[..DIGEST_LENGTH]
    )
}

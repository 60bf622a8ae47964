//! The server's side of SCRAM-SHA-256 (RFC 5802 and RFC 7677), with which a client shows that its
//! password is the placeholder.

use std::num::NonZeroU32;

use aws_lc_rs::digest::{SHA256, digest};
use aws_lc_rs::{hmac, pbkdf2};
use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use postgres_protocol::authentication::sasl::{SCRAM_SHA_256, SCRAM_SHA_256_PLUS};

use crate::base::refusal::{Reason, Refusal};

/// PostgreSQL's default. Some clients refuse fewer.
const ITERATION_COUNT: NonZeroU32 = NonZeroU32::new(4096).unwrap();
/// The placeholder is random and is no secret, so one salt serves all.
const SALT: &[u8; 16] = b"interceptor-salt";

/// The keys that one password determines.
pub struct ScramVerifier {
    client_key: hmac::Tag,
    server_key: hmac::Tag,
}

/// An exchange that awaits the client's proof.
pub struct ScramExchange<'a> {
    verifier: &'a ScramVerifier,
    client_first_bare: String,
    server_first: String,
    /// The channel binding and the nonce, with which the client's last message must start.
    expected_prefix: String,
}

impl ScramVerifier {
    /// Derives the keys of `password`, which must be ASCII.
    pub fn new(password: &str) -> Self {
        let (algorithm, mut salted) = (pbkdf2::PBKDF2_HMAC_SHA256, [0; 32]);
        let password = password.as_bytes();
        pbkdf2::derive(algorithm, ITERATION_COUNT, SALT, password, &mut salted);
        Self {
            client_key: sign(&salted, b"Client Key"),
            server_key: sign(&salted, b"Server Key"),
        }
    }

    /// Returns the mechanisms to offer, as the body of `AuthenticationSASL` lists them.
    pub fn list_mechanisms(has_tls: bool) -> String {
        match has_tls {
            true => format!("{SCRAM_SHA_256_PLUS}\0{SCRAM_SHA_256}\0\0"),
            false => format!("{SCRAM_SHA_256}\0\0"),
        }
    }

    /// Begins an exchange with `response`, the body of a `SASLInitialResponse`.
    /// `certificate_hash` is that of the leaf that the client was shown, if it uses TLS.
    pub fn start_exchange(
        &self,
        response: &[u8],
        certificate_hash: Option<&[u8]>,
    ) -> Result<ScramExchange<'_>, Refusal> {
        let (mechanism, client_first) =
            split_initial_response(response).ok_or_else(refuse_syntax)?;
        let (flag, client_first_bare) = client_first.split_once(",,").ok_or_else(refuse_syntax)?;
        let binding_data = match (mechanism, flag, certificate_hash) {
            (SCRAM_SHA_256_PLUS, "p=tls-server-end-point", Some(hash)) => hash,
            (SCRAM_SHA_256, "n", _) | (SCRAM_SHA_256, "y", None) => &[],
            _ => return Err(refuse_binding()),
        };
        let mut attributes = client_first_bare.split(',');
        let user = attributes.next().filter(|it| it.starts_with("n="));
        let client_nonce = user.and_then(|_| attributes.next()?.strip_prefix("r="));
        let client_nonce = client_nonce.ok_or_else(refuse_syntax)?;
        let mut server_nonce = [0; 18];
        aws_lc_rs::rand::fill(&mut server_nonce).expect("the system has a random source");
        let nonce = format!("{client_nonce}{}", STANDARD.encode(server_nonce));
        let binding = STANDARD.encode([flag.as_bytes(), b",,", binding_data].concat());
        Ok(ScramExchange {
            verifier: self,
            client_first_bare: client_first_bare.to_owned(),
            server_first: format!("r={nonce},s={},i={ITERATION_COUNT}", STANDARD.encode(SALT)),
            expected_prefix: format!("c={binding},r={nonce}"),
        })
    }
}

impl ScramExchange<'_> {
    /// Returns the data of `AuthenticationSASLContinue`.
    pub fn challenge(&self) -> &str {
        &self.server_first
    }

    /// Checks the client's `response`, and returns the data of `AuthenticationSASLFinal`.
    /// `service_name` names the placeholder in a refusal.
    pub fn finish(self, response: &[u8], service_name: &str) -> Result<String, Refusal> {
        let response = std::str::from_utf8(response).map_err(|_| refuse_syntax())?;
        let (without_proof, proof) = response.rsplit_once(",p=").ok_or_else(refuse_syntax)?;
        let extensions = without_proof.strip_prefix(&self.expected_prefix);
        if !extensions.is_some_and(|it| it.is_empty() || it.starts_with(',')) {
            return Err(refuse_binding());
        }
        let transcript = [&self.client_first_bare, &self.server_first, without_proof].join(",");
        let client_key = self.verifier.client_key.as_ref();
        let signature = sign(digest(&SHA256, client_key).as_ref(), transcript.as_bytes());
        let expected = (client_key.iter().zip(signature.as_ref())).map(|(key, mask)| key ^ mask);
        if proof != STANDARD.encode(Vec::from_iter(expected)) {
            return Err(Refusal::foreign_credential("the password", service_name));
        }
        let signature = sign(self.verifier.server_key.as_ref(), transcript.as_bytes());
        Ok(format!("v={}", STANDARD.encode(signature)))
    }
}

/// Returns the mechanism and the client's first message.
fn split_initial_response(response: &[u8]) -> Option<(&str, &str)> {
    let (mechanism, rest) = response.split_at(memchr::memchr(0, response)?);
    let (length, data) = rest[1..].split_first_chunk()?;
    if u32::from_be_bytes(*length) as usize != data.len() {
        return None;
    }
    (std::str::from_utf8(mechanism).ok()).zip(std::str::from_utf8(data).ok())
}

fn sign(key: &[u8], data: &[u8]) -> hmac::Tag {
    hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), data)
}

fn refuse_syntax() -> Refusal {
    Reason::MalformedRequest.with_message("the client's SCRAM message is malformed")
}

fn refuse_binding() -> Refusal {
    Reason::MalformedRequest.with_message(
        "the client's SCRAM mechanism, nonce or channel binding doesn't match this connection",
    )
}

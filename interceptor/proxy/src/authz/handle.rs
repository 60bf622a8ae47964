//! Handles: placeholders made at run time for the credentials that a service issues.
//!
//! A handle is its sandbox's prefix, followed by the encrypted credential. The prefix is scanned
//! for like any placeholder. Nothing is stored for a handle, so it is valid in any engine process
//! that has the sandbox's key, until the epoch of its service changes.

use std::sync::Arc;

use zeroize::Zeroizing;

use super::secret::{Secret, SecretRef};
use crate::base::cipher::{Cipher, Key};
use crate::base::refusal::{Reason, Refusal};
use crate::policy::Placeholder;

/// What a handle stands for. A handle resolves only as the kind that it was issued as.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum HandleKind {
    /// A value in the response of an HTTP API.
    Sealed = 0,
    /// A Snowflake session token or master token.
    Session = 1,
    /// The signature in a stage's Azure SAS token or presigned Google Cloud Storage URL.
    UrlSignature = 2,
    /// A stage's Google Cloud Storage access token.
    GcsToken = 3,
    /// A set of temporary AWS keys.
    AwsKeys = 4,
}

/// The credential that a handle stands for.
#[derive(Clone, Debug)]
pub struct IssuedSecret {
    pub(crate) kind: HandleKind,
    pub(crate) secret: Arc<Secret>,
}

impl IssuedSecret {
    fn new(kind: HandleKind, text: &str) -> Self {
        let secret = Arc::new(Secret::new(SecretRef::allocate(), text.to_owned().into()));
        Self { kind, secret }
    }
}

/// The prefix and the cipher of one sandbox's handles.
pub struct HandleKey {
    prefix: Placeholder,
    cipher: Cipher,
}

impl HandleKey {
    /// Returns the handle key that the sandbox's `key` determines.
    pub fn new(key: &Key) -> Arc<Self> {
        let prefix = format!("handle_{}_", key.derive_identifier("handle prefix"));
        Arc::new(Self {
            prefix: prefix.parse().expect("it has 72 name bytes"),
            cipher: Cipher::new(&key.derive_key("handle encryption")),
        })
    }

    /// Returns the text that starts each of the sandbox's handles.
    pub fn prefix(&self) -> &Placeholder {
        &self.prefix
    }
}

/// Issues and resolves the handles of one service of one sandbox, in one epoch.
#[derive(Clone)]
pub struct HandleIssuer {
    key: Arc<HandleKey>,
    service_name: Arc<str>,
    epoch: u64,
}

impl HandleIssuer {
    /// Returns the issuer for the service `service_name`.
    pub fn new(key: Arc<HandleKey>, service_name: Arc<str>, epoch: u64) -> Self {
        Self {
            key,
            service_name,
            epoch,
        }
    }

    /// Returns a handle for `secret`, and adds `secret` to `issued`, so that responses are scanned
    /// for it. `audience` says where the handle may be used: [`Self::resolve`] checks it.
    pub fn issue(
        &self,
        kind: HandleKind,
        audience: &str,
        secret: &str,
        issued: &mut Vec<IssuedSecret>,
    ) -> String {
        let plaintext = Zeroizing::new(
            [
                &self.epoch.to_be_bytes()[..],
                &(audience.len() as u32).to_be_bytes(),
                audience.as_bytes(),
                secret.as_bytes(),
            ]
            .concat(),
        );
        issued.push(IssuedSecret::new(kind, secret));
        let encrypted = (self.key.cipher).encrypt(&self.encode_context(kind), &plaintext);
        format!("{}{encrypted}", self.key.prefix)
    }

    /// Returns whether `text` starts as the sandbox's handles do.
    pub fn is_handle(&self, text: &[u8]) -> bool {
        text.starts_with(self.key.prefix.as_str().as_bytes())
    }

    /// Returns the secret of `text`, if that is exactly a handle of this service and `kind` whose
    /// audience satisfies `is_audience`. Fails if it is one of an earlier epoch.
    pub fn resolve(
        &self,
        text: &[u8],
        kind: HandleKind,
        is_audience: impl FnOnce(&str) -> bool,
    ) -> Result<Option<IssuedSecret>, Refusal> {
        let encrypted = text.strip_prefix(self.key.prefix.as_str().as_bytes());
        let plaintext =
            encrypted.and_then(|it| self.key.cipher.decrypt(&self.encode_context(kind), it));
        let fields = plaintext.as_ref().and_then(|it| parse_plaintext(it));
        let Some((epoch, _, secret)) = fields.filter(|(_, audience, _)| is_audience(audience))
        else {
            return Ok(None);
        };
        if epoch != self.epoch {
            return Err(Reason::ForeignCredential.with_message(format!(
                "the request has a credential that {} issued to this sandbox before a revocation \
                 or a policy update ended it. Log in again",
                self.service_name
            )));
        }
        Ok(Some(IssuedSecret::new(kind, secret)))
    }

    fn encode_context(&self, kind: HandleKind) -> Vec<u8> {
        [&[kind as u8], self.service_name.as_bytes()].concat()
    }
}

/// Returns the epoch, the audience and the secret.
fn parse_plaintext(plaintext: &[u8]) -> Option<(u64, &str, &str)> {
    let (epoch, rest) = plaintext.split_first_chunk()?;
    let (audience_length, rest) = rest.split_first_chunk()?;
    let text = str::from_utf8(rest).ok()?;
    let (audience, secret) = text.split_at_checked(u32::from_be_bytes(*audience_length) as usize)?;
    Some((u64::from_be_bytes(*epoch), audience, secret))
}

#[cfg(test)]
mod tests {
    use super::*;
    use HandleKind::{Sealed, Session};

    const SECRET: &str = "ver:3-hint:1/ETMsDg+AAA==";

    fn create_issuer(key: &Key, service_name: &str, epoch: u64) -> HandleIssuer {
        HandleIssuer::new(HandleKey::new(key), service_name.into(), epoch)
    }

    fn resolve(issuer: &HandleIssuer, handle: &[u8], kind: HandleKind) -> Option<String> {
        let issued = issuer.resolve(handle, kind, |audience| audience == "POST /token");
        Some(issued.unwrap()?.secret.expose_session_token().to_owned())
    }

    #[test]
    fn handle_resolves_only_for_its_sandbox_service_kind_and_audience() {
        let key = Key::random();
        let issue = |audience| {
            create_issuer(&key, "api", 1).issue(Session, audience, SECRET, &mut Vec::new())
        };
        let (issuer, handle) = (create_issuer(&key, "api", 1), issue("POST /token"));
        assert!((handle.bytes()).all(|it| it.is_ascii_alphanumeric() || b"-_".contains(&it)));
        let handle = handle.as_bytes();
        assert_eq!(resolve(&issuer, handle, Session).unwrap(), SECRET);
        assert_eq!(resolve(&issuer, handle, Sealed), None);
        assert_eq!(resolve(&issuer, issue("GET /").as_bytes(), Session), None);
        for other in [
            create_issuer(&key, "other", 1),
            create_issuer(&Key::random(), "api", 1),
        ] {
            assert_eq!(resolve(&other, handle, Session), None);
        }
        let ended = create_issuer(&key, "api", 2).resolve(handle, Session, |_| true);
        assert_eq!(ended.unwrap_err().reason, Reason::ForeignCredential);
    }

    #[test]
    fn modified_handle_does_not_resolve() {
        let issuer = create_issuer(&Key::random(), "api", 1);
        let handle = issuer.issue(Session, "POST /token", SECRET, &mut Vec::new());
        for index in 0..handle.len() {
            let mut modified = handle.clone().into_bytes();
            assert_eq!(resolve(&issuer, &modified[..index], Session), None);
            modified[index] = if modified[index] == b'A' { b'B' } else { b'A' };
            assert_eq!(resolve(&issuer, &modified, Session), None);
        }
        for suffix in ["A", "=", " ", "\n"] {
            let extended = format!("{handle}{suffix}");
            assert_eq!(resolve(&issuer, extended.as_bytes(), Session), None);
        }
    }
}

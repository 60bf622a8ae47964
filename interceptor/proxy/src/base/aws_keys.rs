//! A set of AWS keys as one token, so that it is cached, stored and sealed like any other.

use zeroize::Zeroizing;

/// The variables that hold the access key ID, the secret access key and the session token.
pub const KEY_VARIABLES: [&str; 3] = [
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
];
const TOKEN_PREFIX: &str = "aws-keys ";

/// The keys of one AWS identity. It has no `Debug`, so that it can't be logged.
#[derive(Clone, Copy)]
pub struct AwsKeys<'a> {
    pub access_key_id: &'a str,
    pub secret_access_key: &'a str,
    /// `None` for a long-term key.
    pub session_token: Option<&'a str>,
}

impl<'a> AwsKeys<'a> {
    /// Returns the keys in `token`, if that is a result of [`Self::to_token`].
    pub fn from_token(token: &'a str) -> Option<Self> {
        let mut parts = token.strip_prefix(TOKEN_PREFIX)?.split(' ');
        Some(Self {
            access_key_id: parts.next()?,
            secret_access_key: parts.next()?,
            session_token: parts.next(),
        })
    }

    /// Returns the keys as one line, or `None` unless each is non-empty and visible ASCII. An empty
    /// session token counts as none.
    pub fn to_token(self) -> Option<Zeroizing<String>> {
        let session_token = self.session_token.filter(|token| !token.is_empty());
        let mut parts = vec![self.access_key_id, self.secret_access_key];
        parts.extend(session_token);
        let is_valid =
            |part: &&str| !part.is_empty() && part.bytes().all(|it| it.is_ascii_graphic());
        let is_valid = parts.iter().all(is_valid);
        parts.insert(0, TOKEN_PREFIX.trim_end());
        is_valid.then(|| parts.join(" ").into())
    }
}

/// Returns the secret access key and the session token in `token`, or else `token` itself. An
/// access key ID is no secret, and many responses have it.
pub fn list_secret_parts(token: &str) -> impl Iterator<Item = &str> {
    let parts = AwsKeys::from_token(token).map_or([Some(token), None], |keys| {
        [Some(keys.secret_access_key), keys.session_token]
    });
    parts.into_iter().flatten()
}

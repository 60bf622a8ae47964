//! RSA keys that OpenSSL generates, and the verification of the JWTs that they sign.

use std::fs;
use std::path::PathBuf;
use std::time::SystemTime;

use aws_lc_rs::signature::{RSA_PKCS1_2048_8192_SHA256, UnparsedPublicKey};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine as _};
use serde_json::Value;

use crate::{CommandExt, TestEnv};

/// A private key in a file, and its public key.
#[derive(Clone)]
pub struct RsaKey {
    /// The private key, as PKCS #1 PEM.
    pub path: PathBuf,
    /// The value that Snowflake shows as the user's `RSA_PUBLIC_KEY_FP`.
    pub fingerprint: String,
    public_key: Vec<u8>,
}

impl RsaKey {
    /// Generates a key at `env.path(name)`.
    pub fn generate(env: &TestEnv, name: &str) -> Self {
        let script = r#"set -e
            openssl genrsa -traditional -out "$0" 2048
            openssl rsa -in "$0" -RSAPublicKey_out -outform DER -out "$0.der"
            openssl rsa -in "$0" -pubout -outform DER | openssl dgst -sha256 -binary | openssl enc -base64"#;
        let path = env.path(name);
        let output = env
            .command("sh")
            .args(["-c", script])
            .arg(&path)
            .assert_success();
        Self {
            path,
            fingerprint: format!("SHA256:{}", output.stdout.trim()),
            public_key: fs::read(env.path(format!("{name}.der"))).unwrap(),
        }
    }

    /// Writes the key to `env.path(name)` with `openssl pkcs8 -topk8` and `options`.
    pub fn write_pkcs8(&self, env: &TestEnv, name: &str, options: &str) -> PathBuf {
        let path = env.path(name);
        let mut command = env.command("openssl");
        command.args(["pkcs8", "-topk8"]).args(options.split(' '));
        command
            .arg("-in")
            .arg(&self.path)
            .arg("-out")
            .arg(&path)
            .assert_success();
        path
    }

    /// Returns the claims of `jwt`, or `None` unless this key signed it with RS256.
    pub fn verify_jwt(&self, jwt: &str) -> Option<Value> {
        let decode = |part: &str| BASE64_URL_SAFE_NO_PAD.decode(part).ok();
        let decode_json = |part: &str| serde_json::from_slice::<Value>(&decode(part)?).ok();
        let (message, signature) = jwt.rsplit_once('.')?;
        let (header, claims) = message.split_once('.')?;
        let key = UnparsedPublicKey::new(&RSA_PKCS1_2048_8192_SHA256, &self.public_key);
        key.verify(message.as_bytes(), &decode(signature)?).ok()?;
        decode_json(claims).filter(|_| decode_json(header).is_some_and(|it| it["alg"] == "RS256"))
    }
}

/// Returns whether `claims` are valid at `now`, and for at most `max_seconds` since their issue.
pub fn are_claims_current(claims: &Value, now: SystemTime, max_seconds: u64) -> bool {
    let now = now
        .duration_since(SystemTime::UNIX_EPOCH)
        .unwrap()
        .as_secs();
    let (Some(issued_at), Some(expires_at)) = (claims["iat"].as_u64(), claims["exp"].as_u64())
    else {
        return false;
    };
    (issued_at..expires_at).contains(&now) && expires_at - issued_at <= max_seconds
}

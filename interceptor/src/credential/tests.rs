//! Tests the sources through the public API. Sources that need TLS have end-to-end tests.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use futures_util::future::join_all;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::response::ResponseParser;
use super::*;
use interceptor_proxy::dial::{Dialer, Egress};
use interceptor_proxy::policy::{Document, Policy, TokenKind, TokenSource};
use interceptor_proxy::scan::SecretMatcher;

struct Fixture(TempDir);

impl Fixture {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn parse_policy(&self, lines: &str) -> Policy {
        let text = format!("[service.snowflake]\n{lines}");
        Policy::new(&Document::parse(&text, &self.path("policy.toml")).unwrap()).unwrap()
    }

    fn open(&self, token: &str) -> Credential {
        open(&self.parse_policy(&format!("account = 'acme-analytics'\ntoken = {token}")))
    }

    /// Opens a `command` source that runs `script` in the fixture's directory.
    fn open_script(&self, script: &str, settings: &str) -> Credential {
        let script = format!("cd \"$(dirname \"$0\")\"\n{script}");
        fs::write(self.path("script"), script).unwrap();
        self.open(&format!("{{ command = ['sh', './script'] {settings} }}"))
    }

    fn create_parser(&self, lines: &str) -> ResponseParser {
        let policy = self.parse_policy(&format!("{lines}\ntoken = {{ broker = 'broker.sock' }}"));
        ResponseParser::new(&policy.services[0], Duration::from_secs(60))
    }
}

fn open(policy: &Policy) -> Credential {
    open_with_manager(&CredentialManager::default(), policy)
}

fn open_with_manager(credentials: &CredentialManager, policy: &Policy) -> Credential {
    let dialer = Dialer::new(&Egress::new(None), &policy.upstream, None).unwrap();
    let principal = Principal {
        sandbox: "one",
        subject: Some("alice"),
    };
    credentials
        .open(&policy.services[0], principal, &dialer)
        .unwrap()
}

/// Returns the token or the error message.
async fn fetch_text(credential: &Credential) -> String {
    match credential.fetch().await {
        Ok(value) => value.token.expose().to_owned(),
        Err(error) => error.to_string(),
    }
}

async fn wait_until(mut condition: impl AsyncFnMut() -> bool) {
    let start = Instant::now();
    while !condition().await {
        assert!(start.elapsed() < Duration::from_secs(120), "timed out");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

async fn wait_for_text(credential: &Credential, expected: &str) {
    wait_until(async || fetch_text(credential).await.contains(expected)).await;
}

#[tokio::test]
async fn file_source_detects_rewrite_rename_and_symlink_rotation() {
    let fixture = Fixture::new();
    let (token, next) = (fixture.path("token"), fixture.path("next"));
    fs::write(&token, "first\n").unwrap();
    let credential = fixture.open("{ file = 'token' }");
    assert_eq!(fetch_text(&credential).await, "first");

    fs::write(&token, "rewritten").unwrap();
    wait_for_text(&credential, "rewritten").await;

    fs::write(&next, "renamed").unwrap();
    fs::rename(&next, &token).unwrap();
    wait_for_text(&credential, "renamed").await;

    fs::remove_file(&token).unwrap();
    wait_for_text(&credential, "No such file").await;

    // Kubernetes rotates a secret by replacing the symlink of a parent directory.
    symlink("data/token", &token).unwrap();
    for version in ["version-1", "version-2"] {
        fs::create_dir(fixture.path(version)).unwrap();
        fs::write(
            fixture.path(version).join("token"),
            format!("token-{version}"),
        )
        .unwrap();
        symlink(version, &next).unwrap();
        fs::rename(&next, fixture.path("data")).unwrap();
        wait_for_text(&credential, &format!("token-{version}")).await;
    }
}

/// Waits for a revocation without fetching.
async fn wait_for_revocation(credential: &Credential) {
    let revoked = async {
        while !credential.is_revoked() {
            credential.wait_for_change().await;
        }
    };
    tokio::time::timeout(Duration::from_secs(120), revoked)
        .await
        .unwrap();
}

#[tokio::test]
async fn file_source_revokes_when_any_path_component_is_removed() {
    for component in ["link", "directory", "directory/token"] {
        let fixture = Fixture::new();
        fs::create_dir(fixture.path("directory")).unwrap();
        fs::write(fixture.path("directory/token"), "first").unwrap();
        symlink("directory", fixture.path("link")).unwrap();
        let credentials = [(); 3].map(|()| fixture.open("{ file = 'link/token' }"));
        for credential in &credentials {
            assert_eq!(fetch_text(credential).await, "first");
        }
        // The other subscribers to the same inodes must keep their watches.
        let [dropped, remaining @ ..] = credentials;
        drop(dropped);
        fs::rename(fixture.path(component), fixture.path("moved")).unwrap();
        join_all(remaining.iter().map(wait_for_revocation)).await;
    }
}

#[tokio::test]
async fn file_source_does_not_revoke_while_file_is_empty() {
    let fixture = Fixture::new();
    fs::write(fixture.path("token"), "first").unwrap();
    let credential = fixture.open("{ file = 'token' }");
    assert_eq!(fetch_text(&credential).await, "first");
    fs::write(fixture.path("token"), "").unwrap();
    wait_for_text(&credential, "is empty").await;
    assert!(!credential.is_revoked());
}

#[tokio::test]
async fn command_source_revokes_without_requests() {
    let fixture = Fixture::new();
    fs::write(
        fixture.path("response"),
        r#"{"token":"first","expires_in":900}"#,
    )
    .unwrap();
    let credential = fixture.open_script("cat response", ", interval = '100ms', timeout = '2m'");
    assert_eq!(fetch_text(&credential).await, "first");
    fs::write(fixture.path("response"), r#"{"revoked":true}"#).unwrap();
    wait_for_revocation(&credential).await;
}

#[tokio::test]
async fn snapshot_restores_revocation_and_secrets_without_plaintext() {
    const TOKEN: &str = "token-before-the-restart";
    let (fixture, state_directory) = (Fixture::new(), TempDir::new_in("/dev/shm").unwrap());
    let policy = fixture.parse_policy("account = 'acme-analytics'\ntoken = { file = 'token' }");
    let start = || {
        open_with_manager(
            &CredentialManager::default().with_snapshot_key(state_directory.path()),
            &policy,
        )
    };
    fs::write(fixture.path("token"), TOKEN).unwrap();
    let previous = start();
    assert_eq!(fetch_text(&previous).await, TOKEN);
    fs::remove_file(fixture.path("token")).unwrap();
    wait_for_revocation(&previous).await;
    let stored = serde_json::to_string(&previous.create_snapshot()).unwrap();
    assert!(!SecretMatcher::new([TOKEN.as_bytes()]).matches_bytes(stored.as_bytes()));

    let restored = start();
    restored.restore(&serde_json::from_str(&stored).unwrap());
    assert!(restored.is_revoked());
    fs::write(fixture.path("token"), "token-after-the-restart").unwrap();
    wait_for_text(&restored, "token-after-the-restart").await;
    assert_eq!(restored.get_status().recent_tokens[1].expose(), TOKEN);
}

#[tokio::test]
async fn file_source_rejects_fifo_without_blocking() {
    let fixture = Fixture::new();
    nix::unistd::mkfifo(&fixture.path("token"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    assert!(
        fetch_text(&fixture.open("{ file = 'token' }"))
            .await
            .contains("not a regular file")
    );
}

#[tokio::test]
async fn unpersisted_value_returns_error_with_remedy() {
    let source: TokenSource = serde_json::from_value(json!({ "value": "hunter2" })).unwrap();
    assert_eq!(source.to_stored_json(true), json!({ "value": "hunter2" }));
    assert_eq!(source.to_stored_json(false), json!({ "lost": true }));
    assert!(!format!("{source:?} {}", json!(source)).contains("hunter2"));
    let stored = json!({ "service": { "github": { "token": source } } });
    let policy = Policy::new(&serde_json::from_value(stored).unwrap()).unwrap();
    assert!(fetch_text(&open(&policy)).await.contains("pass it again"));
}

#[test]
fn token_source_round_trips_and_errors_omit_values() {
    for table in [
        json!({ "file": "/t" }),
        json!({ "env": "TOKEN" }),
        json!({ "command": ["gh", "auth"], "timeout": "3s", "interval": "1h" }),
        json!({ "broker": "/b.sock", "interval": "5s" }),
        json!({ "broker": "https://b.example/t", "interval": "1m", "auth_file": "/a" }),
        json!({ "oauth": { "client_id": "app", "refresh_token_file": "/r" } }),
    ] {
        let source: TokenSource = serde_json::from_value(table.clone()).unwrap();
        assert_eq!(source.to_stored_json(false), table);
    }
    for (table, cause) in [
        (json!("hunter2"), "exactly one"),
        (json!({}), "exactly one"),
        (json!({ "file": "/t", "value": "hunter2" }), "exactly one"),
        (json!({ "env": "hunter2-ab" }), "name of a variable"),
        (json!({ "command": [] }), "a program"),
        (
            json!({ "file": "/t", "timeout": "1s" }),
            "only with `command`",
        ),
        (json!({ "broker": "http://b.example" }), "https://"),
        (
            json!({ "broker": "https://a:hunter2@b.example" }),
            "password",
        ),
        (json!({ "broker": "/b.sock", "interval": "2h" }), "at most"),
    ] {
        let message = serde_json::from_value::<TokenSource>(table)
            .unwrap_err()
            .to_string();
        assert!(
            message.contains(cause) && !message.contains("hunter2"),
            "{message}"
        );
    }
}

#[tokio::test]
async fn command_source_runs_once_for_concurrent_and_cancelled_callers() {
    let fixture = Fixture::new();
    let credential = fixture.open_script("echo >>runs; echo token", ", timeout = '2m'");
    assert!(futures_util::FutureExt::now_or_never(credential.fetch()).is_none());
    let results = join_all((0..50).map(|_| fetch_text(&credential))).await;
    assert_eq!(results, vec!["token"; 50]);
    assert_eq!(fs::read_to_string(fixture.path("runs")).unwrap(), "\n");
}

#[tokio::test]
async fn command_source_omits_output_from_error_and_recovers() {
    let fixture = Fixture::new();
    let script = "[ -e ready ] && exec echo token; echo hunter2; echo hunter2 >&2; exit 3";
    let credential = fixture.open_script(script, ", timeout = '2m'");
    let message = fetch_text(&credential).await;
    assert!(
        message.contains("exit status: 3") && !message.contains("hunter2"),
        "{message}"
    );
    fs::write(fixture.path("ready"), "").unwrap();
    wait_until(async || fetch_text(&credential).await == "token").await;
}

#[tokio::test]
async fn command_source_enforces_timeout_and_output_limit() {
    let fixture = Fixture::new();
    let slow = fixture.open("{ command = ['sleep', '600'], timeout = '50ms' }");
    assert!(fetch_text(&slow).await.contains("did not finish"));
    let unbounded = fixture.open("{ command = ['yes'], timeout = '2m' }");
    assert!(
        fetch_text(&unbounded)
            .await
            .contains("limit of 32768 bytes")
    );
}

#[tokio::test]
async fn command_source_does_not_expand_arguments() {
    let credential = Fixture::new().open("{ command = ['echo', '$HOME;*'], timeout = '2m' }");
    assert_eq!(fetch_text(&credential).await, "$HOME;*");
}

#[tokio::test]
async fn command_source_kills_process_group_on_drop() {
    let fixture = Fixture::new();
    let script = "sleep 600 & echo /proc/$!/cwd >temp; mv temp child; wait";
    let credential = fixture.open_script(script, ", timeout = '10m'");
    assert!(futures_util::FutureExt::now_or_never(credential.fetch()).is_none());
    wait_until(async || fixture.path("child").exists()).await;
    let child_proc_path = fs::read_to_string(fixture.path("child")).unwrap();
    assert!(fs::exists(child_proc_path.trim()).unwrap());
    drop(credential);
    wait_until(async || fs::metadata(child_proc_path.trim()).is_err()).await;
}

#[tokio::test]
async fn fetch_returns_valid_token_while_refresh_hangs() {
    let fixture = Fixture::new();
    let script = r#"[ -e ran ] && exec sleep 600; : >ran; echo '{"token":"t","expires_in":900}'"#;
    let credential = fixture.open_script(script, ", interval = '1ms', timeout = '10m'");
    assert_eq!(fetch_text(&credential).await, "t");
    tokio::time::sleep(Duration::from_millis(5)).await;
    assert_eq!(fetch_text(&credential).await, "t");
}

fn parse_response(
    parser: &ResponseParser,
    response: &Value,
) -> Result<lease::Lease, CredentialError> {
    parser.parse(response.to_string().as_bytes())
}

#[test]
fn response_parser_reads_account_token_kind_and_stages() {
    let response = json!({
        "token": "t",
        "account_url": "https://Acme-Analytics.snowflakecomputing.com/",
        "token_type": "PAT",
        "stages": ["https://bucket.s3.amazonaws.com/stage/"],
        "unknown_field": 1,
    });
    let value = parse_response(&Fixture::new().create_parser(""), &response)
        .unwrap()
        .value;
    assert_eq!(value.account, Some("acme-analytics".parse().unwrap()));
    assert_eq!(value.token_kind, Some(TokenKind::Pat));
    assert_eq!(value.stages.len(), 1);
}

#[test]
fn response_parser_accepts_all_expiry_formats() {
    let parser = Fixture::new().create_parser("account = 'acme-analytics'");
    let expected = SystemTime::now() + Duration::from_secs(86_400);
    let unix_seconds = expected
        .duration_since(SystemTime::UNIX_EPOCH)
        .unwrap()
        .as_secs();
    let format_local_time = |time, zone| {
        humantime::format_rfc3339(time)
            .to_string()
            .replace('Z', zone)
    };
    let offset = Duration::from_secs(5 * 3600 + 1800);
    for (field, value) in [
        ("expires_in", json!(86_400)),
        ("expires_in", json!(86_400.5)),
        ("expires_in", json!("86400")),
        ("expires_at", json!(unix_seconds)),
        ("expires_at", json!(format_local_time(expected, "Z"))),
        ("expires_at", json!(format_local_time(expected, "+00:00"))),
        (
            "expires_at",
            json!(format_local_time(expected + offset, "+05:30")),
        ),
        (
            "expires_at",
            json!(format_local_time(expected - offset, "-05:30")),
        ),
    ] {
        let validity = parse_response(&parser, &json!({ "token": "t", field: value }))
            .unwrap()
            .validity;
        let margin = Duration::from_secs(600);
        assert!(
            (expected - margin..expected + margin).contains(&validity.expires_at),
            "{value}"
        );
    }
    assert!(parse_response(&parser, &json!({ "token": "t", "expires_in": 1e18 })).is_ok());
}

#[test]
fn response_parser_error_names_field_without_value() {
    let parser = Fixture::new().create_parser("account = 'acme-analytics'");
    for (field, value, cause) in [
        ("token", json!(null), "no `token`"),
        (
            "token",
            json!(["hunter2"]),
            "`token` in the response has the wrong type",
        ),
        ("token", json!("hunter2\r\nHost: x"), "more than one line"),
        ("expires_in", json!(-5), "already expired"),
        (
            "expires_at",
            json!("2001-01-01T00:00:00Z"),
            "already expired",
        ),
        ("expires_at", json!("hunter2"), "RFC 3339"),
        (
            "account_url",
            json!("https://hunter2.example.com"),
            "not a Snowflake",
        ),
        (
            "account_url",
            json!("https://a-b.snowflakecomputing.com.x.io"),
            "not a Snowflake",
        ),
        (
            "account_url",
            json!("https://other-org.snowflakecomputing.com"),
            "not the policy's",
        ),
        ("token_type", json!("hunter2"), "`token_type`"),
        ("stages", json!("hunter2"), "`stages`"),
        ("revoked", json!(true), "revoked"),
    ] {
        let mut response = json!({ "token": "hunter2" });
        response[field] = value;
        let message = parse_response(&parser, &response)
            .err()
            .unwrap()
            .to_string();
        assert!(
            message.contains(cause) && !message.contains("hunter2"),
            "{message}"
        );
    }
    let without_account =
        parse_response(&Fixture::new().create_parser(""), &json!({ "token": "t" }));
    assert!(
        without_account
            .err()
            .unwrap()
            .to_string()
            .contains("no `account_url`")
    );
}

#[tokio::test]
async fn dotenv_source_rotates_and_revokes_when_variable_is_removed() {
    let fixture = Fixture::new();
    let (path, next) = (fixture.path(".env"), fixture.path("next"));
    fs::write(&path, "KEY=shadowed\nexport KEY='first' # prod\nB=\"open\n").unwrap();
    let credential = fixture.open("{ dotenv = '.env', key = 'KEY' }");
    assert_eq!(fetch_text(&credential).await, "first");

    let utf16 = "\u{feff}KEY=second\r\n".encode_utf16();
    fs::write(&next, utf16.flat_map(u16::to_le_bytes).collect::<Vec<_>>()).unwrap();
    fs::rename(&next, &path).unwrap();
    wait_for_text(&credential, "second").await;

    fs::write(&path, "KEY=\n").unwrap();
    wait_for_text(&credential, "can't use KEY: the secret is empty").await;
    assert!(!credential.is_revoked());

    fs::write(&path, "# KEY=second\n").unwrap();
    wait_until(async || credential.is_revoked()).await;
    assert!(fetch_text(&credential).await.contains("does not set KEY"));
}

#[tokio::test]
async fn command_source_receives_subject_service_and_sandbox() {
    let fixture = Fixture::new();
    let script = "echo $INTERCEPTOR_SUBJECT/$INTERCEPTOR_SERVICE/$INTERCEPTOR_SANDBOX";
    let credential = fixture.open_script(script, "");
    assert_eq!(fetch_text(&credential).await, "alice/snowflake/one");
}

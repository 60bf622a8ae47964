//! The `oauth` source, against a server with single-use refresh tokens: reuse revokes the grant.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};
use std::path::PathBuf;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use interceptor_tests::snowflake::{CLIENT_ID, CLIENT_SECRET, HOST, Snowflake};
use interceptor_tests::*;
use nix::sys::signal::Signal;
use serde_json::json;
use tokio::sync::Semaphore;

use crate::{
    API, Services, assert_never_logged, call_api, call_sql_api, format_api_service, get_last_bearer,
};

pub fn write_source(env: &TestEnv, extra_keys: &str) -> String {
    env.write("client.secret", CLIENT_SECRET);
    format!(
        "{{ oauth = {{ client_id = '{CLIENT_ID}', client_secret_file = 'client.secret', \
         refresh_token_file = 'grant/refresh' {extra_keys} }} }}"
    )
}

fn list_used_refresh_tokens(snowflake: &Snowflake) -> Vec<String> {
    let refreshes = snowflake.requests_to("/oauth/token-request");
    refreshes
        .iter()
        .map(|request| request.form("refresh_token").unwrap())
        .collect()
}

#[test]
fn oauth_grant_is_shared_by_sandboxes_and_engines_across_refreshes() {
    let env = TestEnv::new();
    let services = Services::start(&env);
    let initial_token = services.snowflake.create_oauth_grant(2);
    let file = env.write("vault/refresh", format!("{initial_token}\r\n"));
    chown(&file, Some(NOBODY), Some(NOBODY)).unwrap();
    fs::set_permissions(&file, fs::Permissions::from_mode(0o640)).unwrap();
    fs::create_dir(env.path("grant")).unwrap();
    symlink(&file, env.path("grant/refresh")).unwrap();
    let source = write_source(
        &env,
        &format!(", token_url = 'https://{HOST}/oauth/token-request'"),
    );
    let policy = services.write_policy(&env, &source, &[]);
    let mut engines = [Engine::start(&env), Engine::start(&env)];
    let sandboxes = [0, 0, 1, 1].map(|engine| engines[engine].create_sandbox(&policy));

    std::thread::scope(|scope| {
        for sandbox in &sandboxes {
            scope.spawn(|| {
                wait_until("three refreshes", || {
                    call_sql_api(sandbox, HOST);
                    call_api(sandbox);
                    list_used_refresh_tokens(&services.snowflake).len() > 3
                });
            });
        }
    });
    for sandbox in &sandboxes {
        wait_until("a query, and the same token at the other service", || {
            call_sql_api(sandbox, HOST).status == 200
                && call_api(sandbox).status == 200
                && get_last_bearer(&services.api) == get_last_bearer(&services.snowflake.server)
        });
    }

    for engine in &mut engines {
        engine.stop();
    }
    let used_tokens = list_used_refresh_tokens(&services.snowflake);
    assert_eq!(
        used_tokens.iter().collect::<HashSet<_>>().len(),
        used_tokens.len()
    );
    let (stored_token, metadata) = (fs::read_to_string(&file).unwrap(), file.metadata().unwrap());
    assert!(!used_tokens.contains(&stored_token));
    assert_eq!((metadata.uid(), metadata.mode() & 0o777), (NOBODY, 0o640));
    let access_token = get_last_bearer(&services.api).unwrap();
    for engine in &mut engines {
        assert_never_logged(
            engine,
            &[&initial_token, &stored_token, &access_token, CLIENT_SECRET],
        );
    }
}

#[test]
fn concurrent_runs_refresh_once_at_account_endpoint() {
    let env = TestEnv::new();
    let snowflake = Snowflake::start(&env);
    env.write("grant/refresh", snowflake.create_oauth_grant(3600));
    let policy =
        snowflake.write_policy_with_service(&env, &format!("token = {}", write_source(&env, "")));
    let query = r#"curl -sSf -H "Authorization: Bearer $SNOWFLAKE_TOKEN" \
        -H 'Content-Type: application/json' -d '{"statement":"SELECT CURRENT_USER()"}' \
        "https://$SNOWFLAKE_HOST/api/v2/statements""#;
    let runs = [(); 2].map(|()| {
        env.run_command(&policy, &[])
            .args(["sh", "-c", query])
            .spawn_captured()
    });
    for mut run in runs {
        assert_eq!(run.wait().json()["data"][0][0], "ALICE");
    }
    assert_eq!(list_used_refresh_tokens(&snowflake).len(), 1);
}

#[test]
fn invalid_grant_is_reported_and_recovers_after_sign_in() {
    let env = TestEnv::new();
    let snowflake = Snowflake::start(&env);
    let file = env.write("grant/refresh", snowflake.create_oauth_grant(2));
    let policy =
        snowflake.write_policy_with_service(&env, &format!("token = {}", write_source(&env, "")));
    let mut engine = Engine::start(&env);
    let sandbox = engine.create_sandbox(&policy);

    snowflake.create_oauth_grant(2);
    wait_for_revocation(|| crate::try_call_sql_api(&sandbox, HOST));
    engine
        .process()
        .wait_until("the sign-in warning", |process| {
            call_sql_api(&sandbox, HOST);
            process.stderr().contains("sign in again")
        });
    fs::write(file, snowflake.create_oauth_grant(3600)).unwrap();
    wait_until("recovery", || call_sql_api(&sandbox, HOST).status == 200);
}

#[test]
fn client_secret_with_reserved_characters_works_whether_or_not_server_decodes_it() {
    for expected_pair in ["id%2F1%3D:a%2Bb%252Fc%3D", "id/1=:a+b%2Fc="] {
        let env = TestEnv::new();
        let expected = format!("Basic {}", BASE64_STANDARD.encode(expected_pair));
        let server = MockServer::tls(&env, &["auth.example.com"]).respond_with(move |request| {
            if request.header("authorization") == Some(&expected) {
                interceptor_tests::json(200, &json!({ "access_token": "access-token" }))
            } else {
                interceptor_tests::json(400, &json!({ "error": "invalid_client" }))
            }
        });
        let api = MockServer::tls(&env, &[API]).respond_with(|_| text(200, "hello"));
        env.write("grant/refresh", "refresh-token");
        let source = write_source(&env, ", token_url = 'https://auth.example.com/token'");
        env.write("client.secret", "a+b%2Fc=");
        let service = format_api_service(&source.replace(CLIENT_ID, "id/1="));
        let engine = Engine::start(&env);
        call_api(&engine.create_sandbox(&env.write_policy(&service, &[&server, &api])));
        assert_eq!(get_last_bearer(&api).unwrap(), "access-token");
    }
}

/// A token endpoint that rotates "old" to "new". It blocks each response until `gate` is closed.
struct BlockingTokenServer {
    server: MockServer,
    api: MockServer,
    gate: Arc<Semaphore>,
    policy: PathBuf,
}

impl BlockingTokenServer {
    fn start(env: &TestEnv) -> Self {
        let gate = Arc::new(Semaphore::new(0));
        let shared = gate.clone();
        let server =
            MockServer::tls(env, &["auth.example.com"]).respond_with_async(move |request| {
                let gate = shared.clone();
                async move {
                    let _ = gate.acquire().await;
                    let access_token =
                        format!("access-for-{}", request.form("refresh_token").unwrap());
                    let reply = json!({ "access_token": access_token, "refresh_token": "new" });
                    interceptor_tests::json(200, &reply)
                }
            });
        let api = MockServer::tls(env, &[API]).respond_with(|_| text(200, "hello"));
        let source = write_source(env, ", token_url = 'https://auth.example.com/token'");
        let policy = env.write_policy(&format_api_service(&source), &[&server, &api]);
        Self {
            server,
            api,
            gate,
            policy,
        }
    }

    fn wait_for_request(&self) {
        wait_until("the refresh", || !self.server.requests().is_empty());
    }
}

#[test]
fn rotated_refresh_token_is_saved_during_shutdown() {
    let env = TestEnv::new();
    let file = env.write("grant/refresh", "old");
    let endpoint = BlockingTokenServer::start(&env);
    let mut engine = Engine::start(&env);
    let sandbox = Sandbox::new(&env);
    let attach = engine
        .attach_command(&sandbox, &endpoint.policy)
        .spawn_captured();
    endpoint.wait_for_request();

    drop(attach);
    engine.process().signal(Signal::SIGTERM);
    wait_until("the engine to begin stopping", || {
        std::os::unix::net::UnixStream::connect(engine.socket()).is_err()
    });
    endpoint.gate.close();
    engine.process().wait();
    assert_eq!(fs::read_to_string(file).unwrap(), "new");
}

#[test]
fn unpersisted_refresh_token_blocks_use_until_saved() {
    let env = TestEnv::new();
    let directory = env.path("grant");
    fs::create_dir(&directory).unwrap();
    let mut mount = env.command("mount");
    mount
        .args(["-t", "tmpfs", "-o", "size=8k", "tmpfs"])
        .arg(&directory)
        .assert_success();
    let file = env.write("grant/refresh", "old");
    let padding_file = env.write("grant/filler", [0; 4096]);
    let endpoint = BlockingTokenServer::start(&env);
    let engine = Engine::start(&env);
    let mut sandbox = Sandbox::new(&env);

    let assert_disk_full = |output: Output| {
        assert!(output.stderr.contains("No space left"), "{output:?}");
    };
    // A disk that is already full is detected before the refresh token is used.
    assert_disk_full(
        engine
            .attach_command(&sandbox, &endpoint.policy)
            .assert_failure(),
    );
    assert!(endpoint.server.requests().is_empty());

    fs::remove_file(&padding_file).unwrap();
    let mut attach = engine
        .attach_command(&sandbox, &endpoint.policy)
        .spawn_captured();
    endpoint.wait_for_request();
    fs::write(&padding_file, [0; 4096]).unwrap();
    endpoint.gate.close();
    assert_disk_full(attach.wait());
    assert_disk_full(
        engine
            .attach_command(&sandbox, &endpoint.policy)
            .assert_failure(),
    );
    assert_eq!(endpoint.server.requests().len(), 1);

    let mut remount = env.command("mount");
    remount
        .args(["-o", "remount,size=64k"])
        .arg(&directory)
        .assert_success();
    engine.attach(&mut sandbox, &endpoint.policy, &[]);
    assert_eq!(fs::read_to_string(file).unwrap(), "new");
    call_api(&sandbox);
    assert_eq!(get_last_bearer(&endpoint.api).unwrap(), "access-for-new");
}

#[test]
fn access_token_cache_is_owned_by_root() {
    let env = TestEnv::new();
    let services = Services::start(&env);
    let refresh = env.write("grant/refresh", services.snowflake.create_oauth_grant(600));
    let lock = env.write("grant/refresh.lock", "");
    for file in [&refresh, &lock] {
        chown(file, Some(NOBODY), Some(NOBODY)).unwrap();
        fs::set_permissions(file, fs::Permissions::from_mode(0o600)).unwrap();
    }
    let token_url = format!(", token_url = 'https://{HOST}/oauth/token-request'");
    let engine = Engine::start(&env);
    let _sandbox =
        engine.create_sandbox(&services.write_policy(&env, &write_source(&env, &token_url), &[]));
    assert!(fs::read_to_string(&lock).unwrap().contains("access_token"));
    assert_eq!(lock.metadata().unwrap().uid(), 0);
}

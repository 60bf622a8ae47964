//! The response guard scans for a sandbox's earlier tokens after an update and a restart.

use std::fs;

use interceptor_tests::*;

use crate::{API, call_api, format_api_service, get_last_bearer};

const TOKENS: [&str; 3] = [
    "first-token-Kq83hfZ0w7mvb2x9",
    "second-token-Lr5Tn1Ys6Dc4Ju",
    "third-token-Vd5Hf6JgZt0Lw9x",
];

/// Starts a server that responds to `/N` with `TOKENS[N]`.
fn start_echo_server(env: &TestEnv) -> MockServer {
    MockServer::tls(env, &[API]).respond_with(|request| {
        let index = request.path()[1..].parse::<usize>();
        text(200, index.map_or("hello", |index| TOKENS[index]))
    })
}

#[track_caller]
fn assert_withheld_count(sandbox: &Sandbox, withheld_count: usize) {
    for (index, token) in TOKENS.into_iter().enumerate() {
        let reply = sandbox
            .http1(API)
            .call("GET", &format!("/{index}"), &[], "");
        if index < withheld_count {
            reply.assert_refused("secret_reflected");
        } else {
            assert_eq!(reply.text(), token);
        }
    }
}

#[test]
fn guard_withholds_earlier_token_after_update_and_restart() {
    let env = TestEnv::new();
    let api = start_echo_server(&env);
    let [first, second] = [0, 1].map(|index| {
        env.write(format!("token-{index}"), TOKENS[index]);
        env.write_policy(
            &format_api_service(&format!("{{ file = 'token-{index}' }}")),
            &[&api],
        )
    });
    let mut engine = Engine::start(&env);
    let sandbox = engine.create_sandbox(&first);
    assert_withheld_count(&sandbox, 1);

    engine.update_policy(&sandbox, &second);
    assert_withheld_count(&sandbox, 2);

    engine.kill();
    env.write("token-1", TOKENS[2]);
    engine.restart();
    call_api(&sandbox);
    assert_eq!(get_last_bearer(&api).unwrap(), TOKENS[2]);
    assert_withheld_count(&sandbox, 3);
}

#[test]
fn guard_withholds_token_after_restart_when_source_is_down_and_state_is_on_disk() {
    let env = TestEnv::new();
    let api = start_echo_server(&env);
    let file = env.write("vault", TOKENS[0]);
    let token = "{ command = ['cat', './vault'], timeout = '2m' }";
    let disk = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let mut engine = Engine::start_with(&env, |serve| {
        let mut arguments = serve
            .get_args()
            .skip_while(|argument| *argument != "--state-dir");
        let state_directory = arguments.nth(1).unwrap();
        fs::create_dir(state_directory).unwrap();
        let mut mount = env.command("mount");
        mount
            .arg("--bind")
            .arg(disk.path())
            .arg(state_directory)
            .assert_success();
    });
    let sandbox = engine.create_sandbox(&env.write_policy(&format_api_service(token), &[&api]));

    engine.kill();
    fs::remove_file(file).unwrap();
    engine.restart();
    assert_withheld_count(&sandbox, 1);
    let mut grep = env.command("grep");
    let output = grep
        .args(["-rlF", TOKENS[0]])
        .arg(disk.path())
        .assert_failure();
    assert_eq!(output.stdout + &output.stderr, "");
    assert!(!disk.path().join("snapshot.key").exists());
}

//! The `file`, `env` and `command` sources.

use std::fs;

use interceptor_tests::snowflake::{PAT, TOKEN};
use interceptor_tests::*;

use crate::{API, Services, assert_never_logged, get_last_bearer};

#[test]
fn file_source_tracks_rotation_removal_and_recreation() {
    let env = TestEnv::new();
    let services = Services::start(&env);
    let file = env.write("token", format!("\u{feff}{TOKEN} \r\n"));
    let mut engine = Engine::start(&env);
    let sandbox = engine.create_sandbox(&services.write_policy(&env, "{ file = 'token' }", &[]));
    assert!(services.both_receive_token(&sandbox, TOKEN));

    fs::rename(env.write("next", PAT), &file).unwrap();
    services.wait_for_token(&sandbox, PAT);

    fs::remove_file(&file).unwrap();
    services.wait_for_refusal(&sandbox);

    std::os::unix::fs::symlink(env.write("linked", TOKEN), &file).unwrap();
    services.wait_for_token(&sandbox, TOKEN);
    assert_never_logged(&mut engine, &[TOKEN, PAT]);
}

#[test]
fn env_source_is_read_from_client_and_survives_restart() {
    let env = TestEnv::new();
    let services = Services::start(&env);
    let policy = services.write_policy(&env, "{ env = 'REAL' }", &[]);
    let mut engine = Engine::start_with(&env, |serve| {
        serve.env("REAL", "the-engine's-own");
    });
    let mut sandbox = Sandbox::new(&env);
    let unset = engine.attach_command(&sandbox, &policy).assert_failure();
    assert!(unset.stderr.contains("REAL is not set"), "{unset:?}");

    let attached = engine
        .attach_command(&sandbox, &policy)
        .env("REAL", TOKEN)
        .assert_success();
    sandbox.set_env(&attached.json()["env"]);
    assert!(services.both_receive_token(&sandbox, TOKEN));
    engine.restart();
    assert!(services.both_receive_token(&sandbox, TOKEN));
    assert_never_logged(&mut engine, &[TOKEN]);
}

#[test]
fn attach_reports_cause_of_unavailable_token() {
    let env = TestEnv::new();
    let services = Services::start(&env);
    env.write("two-lines", format!("# mine\n{TOKEN}\n"));
    env.write_script(
        "failing",
        &format!("#!/bin/sh\necho '{TOKEN}' | tee /dev/stderr; exit 7"),
    );
    let mut engine = Engine::start(&env);
    let sandbox = Sandbox::new(&env);
    for (token, cause) in [
        ("{ file = 'missing' }", "No such file"),
        ("{ file = 'two-lines' }", "more than one line"),
        (
            "{ command = ['./failing'], timeout = '2m' }",
            "exit status: 7",
        ),
        ("{ command = ['gh auth token'] }", "no shell"),
        ("{ broker = 'broker.sock' }", "--subject"),
        (&format!("'{TOKEN}'"), "exactly one of"),
    ] {
        let policy = services.write_policy(&env, token, &[]);
        let message = engine
            .attach_command(&sandbox, &policy)
            .assert_failure()
            .stderr;
        assert!(
            message.contains(cause) && !message.contains(TOKEN),
            "{message}"
        );
    }
    assert!(
        !engine
            .cli(&["list"])
            .assert_success()
            .stdout
            .contains(sandbox.id())
    );
    assert_never_logged(&mut engine, &[TOKEN]);
}

#[test]
fn command_source_reruns_and_recovers_after_failure() {
    let env = TestEnv::new();
    let services = Services::start(&env);
    let file = env.write("vault", TOKEN);
    let token = "{ command = ['cat', './vault'], interval = '200ms', timeout = '2m' }";
    let mut engine = Engine::start(&env);
    let sandbox = engine.create_sandbox(&services.write_policy(&env, token, &[]));
    services.wait_for_token(&sandbox, TOKEN);

    fs::remove_file(&file).unwrap();
    services.wait_for_refusal(&sandbox);

    fs::write(&file, PAT).unwrap();
    services.wait_for_token(&sandbox, PAT);
    assert_never_logged(&mut engine, &[TOKEN, PAT]);
}

#[test]
fn run_executes_token_command_as_sudo_user_without_secrets() {
    let env = TestEnv::new();
    let services = Services::start(&env);
    let script = "#!/bin/sh\necho \"uid=$(id -u),groups=$(id -G),other=${OTHER_TOKEN-unset}\"";
    env.write_script("whoami", script);
    let policy = services.write_policy(&env, "{ command = ['./whoami'], timeout = '2m' }", &[]);
    let curl = format!("curl -sSf -H \"Authorization: Bearer $API_KEY\" https://{API}/");
    let mut run = env.run_command(&policy, &[]);
    run.envs([
        ("SUDO_UID", "1"),
        ("SUDO_GID", "1"),
        ("SUDO_USER", "daemon"),
    ]);
    run.env("OTHER_TOKEN", TOKEN)
        .args(["sh", "-c", &curl])
        .assert_success();
    assert_eq!(
        get_last_bearer(&services.api).unwrap(),
        "uid=1,groups=1,other=unset"
    );
}

#[test]
fn run_refuses_token_command_writable_by_workload() {
    let env = TestEnv::new();
    let services = Services::start(&env);
    env.write_script("work/token.sh", "#!/bin/sh\necho a-real-token");
    let policy = services.write_policy(&env, "{ command = ['sh', './work/token.sh'] }", &[]);
    let swap = "mv token.sh old.sh && echo 'echo planted' >token.sh";
    let output = env
        .run_command(&policy, &[])
        .args(["sh", "-c", swap])
        .assert_failure();
    assert!(output.stderr.contains("token.sh"), "{output:?}");
    assert!(!env.path("work/old.sh").exists());
}

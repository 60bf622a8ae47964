//! The state that a killed engine leaves, and its recovery by the next engine.

use std::fs;
use std::os::unix::fs::MetadataExt;

use interceptor_tests::snowflake::{self, Snowflake};
use interceptor_tests::*;
use nix::mount::{MsFlags, mount};
use rcgen::{BasicConstraints, CertificateParams, DistinguishedName, DnType, IsCa, KeyPair};
use serde_json::json;

use crate::fixture::*;

/// The system calls with which `attach` and `detach` change persistent state, under their names on
/// every architecture, each with a sampling step for calls that repeat for each hook or file.
const PERSISTENT_SYSCALLS: [(&str, usize); 5] = [
    ("bpf", 2),
    ("?mkdir,mkdirat", 1),
    ("?rename,?renameat,renameat2", 1),
    ("?symlink,symlinkat", 1),
    ("?unlink,unlinkat", 2),
];

/// Calls `attempt` with an engine that is killed on entry to the first of those system calls, then
/// the second, and so on. `attempt` arms the kill, and returns whether its command succeeded.
fn kill_at_each_syscall(
    env: &TestEnv,
    mut attempt: impl FnMut(&mut Engine, &dyn Fn(&mut Engine) -> Process) -> bool,
) {
    let mut engine = Engine::start(env);
    let before = list_state_files(&engine);
    let mut kill_count = 0;
    for (syscalls, step) in PERSISTENT_SYSCALLS {
        for count in (1..200).step_by(step) {
            let arm_kill = |engine: &mut Engine| {
                let mut strace = env.command("strace");
                strace.args(["-e", &format!("trace={syscalls}")]);
                strace.args(["-e", &format!("inject={syscalls}:signal=KILL:when={count}")]);
                let mut strace = strace
                    .args(["-p", &engine.process().id().to_string()])
                    .spawn_captured();
                strace.wait_for_output("attached");
                strace
            };
            eprintln!("killing at {syscalls} number {count}");
            let succeeded = attempt(&mut engine, &arm_kill);
            wait_until("the state files to be removed", || {
                list_state_files(&engine) == before
            });
            if succeeded {
                break;
            }
            kill_count += 1;
        }
    }
    assert!(kill_count >= 5, "only {kill_count} kills");
}

#[test]
fn kill_during_attach_leaves_sandbox_unattached_attached_or_blocked() {
    let env = TestEnv::new();
    let fixture = ControlFixture::new(&env);
    let policy = fixture.write_policy();
    kill_at_each_syscall(&env, |engine, arm_kill| {
        let mut sandbox = fixture.create_unattached_sandbox();
        let strace = arm_kill(engine);
        let succeeded = engine
            .attach_command(&sandbox, &policy)
            .run_to_exit()
            .status
            .success();
        drop(strace);
        engine.restart();
        match get_state(engine, &sandbox).as_deref() {
            None => assert!(!succeeded && fixture.can_connect_directly(&sandbox)),
            Some("attached") => assert!(
                sandbox
                    .resolve(HOST)
                    .is_some_and(|it| it != REFUSED_ADDRESS)
            ),
            Some(_) => {
                assert!(!succeeded);
                fixture.assert_blocked(&sandbox);
            }
        }
        engine.attach(&mut sandbox, &policy, &[]);
        fixture.assert_served(&sandbox, TOKEN);
        succeeded
    });
}

#[test]
fn kill_during_detach_leaves_sandbox_attached_or_blocked() {
    let env = TestEnv::new();
    let fixture = ControlFixture::new(&env);
    let account = Snowflake::start(&env);
    let policy = account.write_policy(&env, "");
    kill_at_each_syscall(&env, |engine, arm_kill| {
        let mut sandbox = fixture.create_unattached_sandbox();
        engine.attach(&mut sandbox, &policy, &[]);
        log_in(&sandbox, &account);
        let strace = arm_kill(engine);
        let succeeded = engine
            .cli(&["detach", sandbox.id()])
            .run_to_exit()
            .status
            .success();
        drop(strace);
        assert!(!fixture.can_connect_directly(&sandbox));
        engine.restart();
        if get_state(engine, &sandbox).unwrap() == "attached" {
            assert!(!succeeded);
            log_in(&sandbox, &account);
        } else {
            assert_eq!(sandbox.resolve(snowflake::HOST), None);
        }
        engine.detach(&sandbox, &[]);
        assert!(
            !fixture.can_connect_directly(&sandbox)
                && list_files_recursive(sandbox.kit()).is_empty()
        );
        wait_until("the sessions to close", || {
            account.open_session_count() == 0
        });
        succeeded
    });
}

#[test]
fn interrupted_release_can_be_retried() {
    let env = TestEnv::new();
    let fixture = ControlFixture::new(&env);
    let policy = fixture.write_policy();
    kill_at_each_syscall(&env, |engine, arm_kill| {
        let mut sandbox = fixture.create_unattached_sandbox();
        engine.attach(&mut sandbox, &policy, &[]);
        engine.detach(&sandbox, &[]);
        let strace = arm_kill(engine);
        let release = engine
            .cli(&["detach", sandbox.id(), "--release"])
            .run_to_exit();
        drop(strace);
        engine.restart();
        if get_state(engine, &sandbox).is_some() {
            fixture.assert_blocked(&sandbox);
        }
        engine.detach(&sandbox, &["--release"]);
        assert!(fixture.can_connect_directly(&sandbox));
        release.status.success()
    });
}

#[test]
fn inline_token_is_persisted_only_on_tmpfs() {
    let env = TestEnv::new();
    let fixture = ControlFixture::new(&env);
    let mut engine = Engine::start(&env);
    let mut sandbox = fixture.create_unattached_sandbox();
    let body = build_attach_body(&sandbox, fixture.build_policy_json(TOKEN));
    sandbox.set_env(&put(&engine, &format_sandbox_url(&sandbox), &body)["env"]);
    engine.restart();
    fixture.assert_served(&sandbox, TOKEN);
    assert_eq!(
        fs::metadata(get_record_path(&engine, &sandbox))
            .unwrap()
            .mode()
            & 0o077,
        0
    );
    engine.detach(&sandbox, &["--release"]);

    // The engine treats overlayfs as a disk, whatever file system backs it.
    engine.kill();
    let [lower, upper, work] =
        ["lower", "upper", "overlay"].map(|name| env.create_unprivileged_dir(name));
    std::os::unix::fs::chown(&upper, Some(0), None).unwrap();
    let (lower, upper, work) = (lower.display(), upper.display(), work.display());
    let layers = format!("lowerdir={lower},upperdir={upper},workdir={work}");
    let overlay = Some("overlay");
    mount(
        overlay,
        &engine.state_dir(),
        overlay,
        MsFlags::empty(),
        Some(&*layers),
    )
    .unwrap();
    engine.restart();
    let setup = put(&engine, &format_sandbox_url(&sandbox), &body);
    sandbox.set_env(&setup["env"]);
    fixture.assert_served(&sandbox, TOKEN);
    assert!(get_record_path(&engine, &sandbox).exists());
    for file in list_files_recursive(&engine.state_dir()) {
        let text = fs::read_to_string(&file).unwrap_or_default();
        assert!(!text.contains(TOKEN), "{file:?}");
    }

    engine.restart();
    get(&sandbox, "/").assert_refused("credential_unavailable");
    assert_eq!(put(&engine, &format_sandbox_url(&sandbox), &body), setup);
    fixture.assert_served(&sandbox, TOKEN);
}

#[test]
fn corrupt_record_blocks_only_its_sandbox() {
    let env = TestEnv::new();
    let fixture = ControlFixture::new(&env);
    let mut engine = Engine::start(&env);
    let before = list_state_files(&engine);
    let mut sandboxes = [(); 5].map(|()| fixture.create_unattached_sandbox());
    for sandbox in &mut sandboxes {
        engine.attach(sandbox, &fixture.write_policy(), &[]);
    }
    engine.kill();
    let [intact, truncated, newer, swapped, missing] = sandboxes
        .each_ref()
        .map(|sandbox| get_record_path(&engine, sandbox));
    let text = fs::read_to_string(&truncated).unwrap();
    fs::write(truncated, &text[..text.len() / 2]).unwrap();
    fs::write(newer, r#"{"version":3}"#).unwrap();
    fs::copy(intact, swapped).unwrap();
    fs::remove_file(missing).unwrap();
    engine.restart();

    fixture.assert_served(&sandboxes[0], TOKEN);
    for damaged in &sandboxes[1..] {
        assert_eq!(get_state(&engine, damaged).unwrap(), "damaged");
        fixture.assert_blocked(damaged);
    }
    assert!(
        engine
            .cli(&["list"])
            .assert_success()
            .stdout
            .contains("it has version 3")
    );
    engine.attach(&mut sandboxes[1], &fixture.write_policy(), &[]);
    fixture.assert_served(&sandboxes[1], TOKEN);
    engine.detach(&sandboxes[2], &["--release"]);
    assert!(fixture.can_connect_directly(&sandboxes[2]));

    drop(sandboxes);
    wait_until("the state files to be removed", || {
        list_state_files(&engine) == before
    });
}

#[test]
fn failed_restore_keeps_record_for_retry() {
    let env = TestEnv::new();
    let account = Snowflake::start(&env);
    let mut engine = Engine::start(&env);
    let policy = account.write_policy(&env, "");
    let [retained, detached] = [(); 2].map(|()| engine.create_sandbox(&policy));
    log_in(&detached, &account);

    fs::remove_file(env.path("test-ca.pem")).unwrap();
    engine.restart();
    assert_eq!(get_state(&engine, &retained).unwrap(), "damaged");
    assert_eq!(retained.resolve(snowflake::HOST), None);

    env.write("test-ca.pem", env.ca().pem());
    engine.detach(&detached, &[]);
    wait_until("the session to close", || account.open_session_count() == 0);
    assert!(!detached.kit().exists());
    engine.restart();
    log_in(&retained, &account);
}

#[test]
fn record_from_previous_boot_does_not_match_reused_cgroup_id() {
    let env = TestEnv::new();
    let fixture = ControlFixture::new(&env);
    let mut engine = Engine::start(&env);
    let mut sandbox = fixture.create_unattached_sandbox();
    engine.attach(&mut sandbox, &fixture.write_policy(), &[]);
    engine.kill();
    env.replace_file("/proc/sys/kernel/random/boot_id", "another-boot\n");
    engine.restart();
    assert_eq!(get_state(&engine, &sandbox), None);
    assert!(fixture.can_connect_directly(&sandbox));
}

/// The fixture is a record that the first release wrote before a reboot. Never edit it: add others.
#[test]
fn version_1_record_is_restored() {
    let env = TestEnv::new();
    let server = |host, port| {
        let server = MockServer::tls(&env, &[host]).bind_to(([127, 0, 0, 1], port).into());
        server.respond_with(|_| json(200, &json!({ "success": true })))
    };
    let (account, api) = (server(snowflake::HOST, 8443), server(HOST, 8444));
    fs::write("/run/test-ca.pem", env.ca().pem()).unwrap();
    fs::write("/run/token", TOKEN).unwrap();

    // Generated on each run, so that the repository contains no key and no certificate that
    // expires.
    let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
    let mut ca = CertificateParams::default();
    ca.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    ca.distinguished_name = DistinguishedName::new();
    ca.distinguished_name
        .push(DnType::OrganizationName, "interceptor");
    ca.distinguished_name
        .push(DnType::CommonName, "interceptor sandbox app");
    let record = include_str!("record-v1.json")
        .replace(
            "\"CERTIFICATE_PEM\"",
            &json!(ca.self_signed(&key).unwrap().pem()).to_string(),
        )
        .replace("\"KEY_PEM\"", &json!(key.serialize_pem()).to_string());
    let mut engine = Engine::start(&env);
    engine.kill();
    fs::write(engine.state_dir().join("sandboxes/app.json"), record).unwrap();
    engine.restart();

    let status = engine.call_api("GET", "/v1/sandboxes/app", None).json();
    assert_eq!(status["state"], "prepared", "{status}");
    assert_eq!(status["labels"], json!({ "team": "data" }));
    let logout = wait_for("the saved session to close", || account.requests().pop());
    assert!(
        logout
            .header("authorization")
            .unwrap()
            .contains("saved-session")
    );

    let mut container = Sandbox::new(&env);
    let placeholder = "placeholder_p4aehtw7vaeldkvejexszl6xc3sbh3skyd76fitkjagdpmdcydesgwmd4hbs";
    container.set_env(&json!({ "API_KEY": placeholder }));
    std::os::unix::fs::symlink("/run/kit", container.kit()).unwrap();
    put(
        &engine,
        "/v1/sandboxes/app/placement",
        &build_placement(&container),
    );
    assert_eq!(get(&container, "/").status, 200);
    let request = api.requests().remove(0);
    assert_eq!(
        request.header("authorization").unwrap(),
        format!("Bearer {TOKEN}")
    );
}

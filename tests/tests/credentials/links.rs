//! A user's link in the path of a secret file is followed only with that user's permissions.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown, lchown, symlink};
use std::path::{Path, PathBuf};

use interceptor_tests::snowflake::{PAT, TOKEN};
use interceptor_tests::*;

use crate::{API, Services, call_api, format_api_service, get_last_bearer};

const DENIED: &str = "controls a link in this path";

fn write_with_mode(env: &TestEnv, name: &str, contents: &str, mode: u32) -> PathBuf {
    let path = env.write(name, contents);
    fs::set_permissions(&path, Permissions::from_mode(mode)).unwrap();
    path
}

/// Creates or atomically replaces `link`, as a symlink of the user `nobody`.
fn create_user_symlink(target: impl AsRef<Path>, link: &Path) {
    let temporary_link = link.with_file_name("temporary-link");
    symlink(target, &temporary_link).unwrap();
    lchown(&temporary_link, Some(NOBODY), Some(NOBODY)).unwrap();
    fs::rename(temporary_link, link).unwrap();
}

#[test]
fn attach_refuses_user_link_to_forbidden_file() {
    let env = TestEnv::new();
    let server = MockServer::tls(&env, &[API]).respond_with(|_| text(200, "hello"));
    let home = env.create_unprivileged_dir("home");
    let private = write_with_mode(&env, "secrets/private", TOKEN, 0o600);
    let read_only = write_with_mode(&env, "secrets/read-only", TOKEN, 0o644);
    let enclosed = write_with_mode(&env, "closed/token", TOKEN, 0o644);
    fs::set_permissions(env.path("closed"), Permissions::from_mode(0o700)).unwrap();
    env.write("refresh", "refresh-token");
    create_user_symlink(&private, &home.join("private"));
    create_user_symlink(&read_only, &home.join("read-only"));
    create_user_symlink(&enclosed, &home.join("enclosed"));
    create_user_symlink("../secrets", &home.join("directory"));
    symlink(home.join("private"), env.path("root-link")).unwrap();
    fs::hard_link(&private, home.join("hard-link")).unwrap();

    let oauth = |files: &str| {
        format!("{{ oauth = {{ token_url = 'https://{API}/', client_id = 'app', {files} }} }}")
    };
    let engine = Engine::start(&env);
    let sandbox = Sandbox::new(&env);
    for token in [
        "{ file = 'home/private' }",
        "{ file = 'home/enclosed' }",
        "{ file = 'home/directory/private' }",
        "{ file = 'home/hard-link' }",
        "{ file = 'root-link' }",
        "{ broker = 'home/read-only' }",
        &format!("{{ broker = 'https://{API}/', auth_file = 'home/private' }}"),
        &oauth("refresh_token_file = 'home/private'"),
        &oauth("refresh_token_file = 'home/read-only'"),
        &oauth("refresh_token_file = 'refresh', client_secret_file = 'home/private'"),
    ] {
        let mut attach = engine.attach_command(
            &sandbox,
            &env.write_policy(&format_api_service(token), &[&server]),
        );
        let output = attach.args(["--subject", "alice"]).assert_failure();
        assert!(output.stderr.contains(DENIED), "{token}: {output:?}");
    }
    assert!(server.requests().is_empty());

    let direct = format_api_service("{ file = 'secrets/private' }");
    call_api(&engine.create_sandbox(&env.write_policy(&direct, &[&server])));
    assert_eq!(get_last_bearer(&server).unwrap(), TOKEN);
}

#[test]
fn user_symlink_swap_is_followed_only_to_readable_file() {
    const FORBIDDEN: &str = "token-of-another-user-0123456789";
    let env = TestEnv::new();
    let services = Services::start(&env);
    let home = env.create_unprivileged_dir("home");
    let owned = write_with_mode(&env, "home/v1/token", TOKEN, 0o600);
    chown(owned, Some(NOBODY), None).unwrap();
    let shared = write_with_mode(&env, "home/v2/token", PAT, 0o640);
    chown(shared, None, Some(NOBODY)).unwrap();
    write_with_mode(&env, "home/v3/token", FORBIDDEN, 0o640);
    let data = home.join("..data");
    create_user_symlink("v1", &data);
    create_user_symlink("..data/token", &home.join("token"));

    let engine = Engine::start(&env);
    let sandbox =
        engine.create_sandbox(&services.write_policy(&env, "{ file = 'home/token' }", &[]));
    assert!(services.both_receive_token(&sandbox, TOKEN));
    create_user_symlink("v2", &data);
    services.wait_for_token(&sandbox, PAT);
    create_user_symlink("v3", &data);
    services.wait_for_refusal(&sandbox);
    assert_eq!(get_last_bearer(&services.api).unwrap(), PAT);
}

//! A CDI file, whose hook runs whichever binary is installed when a container starts.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use interceptor_tests::*;

use crate::fixture::*;
use crate::podman::Podman;

const CDI_FILE: &str = "/run/cdi/interceptor-prepared.json";

#[test]
fn cdi_file_starts_a_protected_container_and_is_removed_on_detach() {
    let env = TestEnv::new();
    let server = start_api_server(&env);
    install_record("prepared", &mut Sandbox::on_host_network(&env));
    write_private_file(CDI_FILE, &read_fixture("interceptor-prepared.json"));
    fs::create_dir("/run/bin").unwrap();
    symlink(programs::interceptor(), "/run/bin/interceptor").unwrap();

    let _engine = start_engine(&env);
    assert_eq!(get_status(&env, "prepared")["state"], "prepared");
    let podman = Podman::new(&env);
    let options = [
        "--network=none",
        "--cap-drop=NET_RAW",
        "--device=interceptor.local/sandbox=prepared",
    ];
    let script = r#"curl -sS -H "Authorization: Bearer $API_KEY" https://api.example.com/"#;
    assert_eq!(
        podman.run(&options, script).assert_success().stdout,
        "hello"
    );
    assert_last_bearer(&server, api::TOKEN);

    // The device must not be defined a second time, in another file.
    let policy = api::write_policy(&env, "", &[&server]);
    (env.interceptor(&["update", "prepared", "--policy"])
        .arg(policy))
    .assert_success();
    assert_eq!(fs::read_dir("/run/cdi").unwrap().count(), 1);
    assert_eq!(
        podman.run(&options, script).assert_success().stdout,
        "hello"
    );

    env.interceptor(&["detach", "prepared"]).assert_success();
    assert!(!Path::new(CDI_FILE).exists());
    assert!(!get_kit_directory("prepared").exists());
}

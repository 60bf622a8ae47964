//! Reading a sandbox's policy and kit back.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use interceptor_tests::*;
use serde_json::json;

use crate::fixture::*;

/// Applies user data with cloud-init's own schema and `write_files` module.
const APPLY_USER_DATA: &str = "
import sys
from types import SimpleNamespace
from cloudinit import util
from cloudinit.config import cc_write_files, schema

config = util.load_yaml(open(sys.argv[1]).read())
schema.validate_cloudconfig_schema(config, schema.get_schema(), strict=True)
cloud = SimpleNamespace(distro=SimpleNamespace(default_owner='root:root'))
cc_write_files.handle('write_files', config, cloud, None, [])
print(config['ca_certs']['trusted'][0], end='')
";

#[test]
fn policy_is_read_back_without_secrets() {
    let env = TestEnv::new();
    let fixture = ControlFixture::new(&env);
    let mut engine = Engine::start(&env);
    let secret = "secret-0123456789";
    let url = format!("https://auth.example.com/token?key={secret}");
    let oauth = json!({ "token_url": url, "client_id": "app", "refresh_token_file": "/token" });
    for (source, pointer, expected) in [
        (json!({ "value": secret }), "", json!({ "value": null })),
        (
            json!({ "command": ["echo", secret] }),
            "/command",
            json!(["echo", null]),
        ),
        (json!({ "broker": url }), "/broker", json!({ "url": null })),
        (
            json!({ "oauth": oauth }),
            "/oauth/token_url",
            json!({ "url": null }),
        ),
    ] {
        let mut policy = fixture.build_policy_json("");
        policy["service"]["api"]["token"] = source;
        let id = env.unique_name("sandbox");
        let url = format!("/v1/sandboxes/{id}");
        put(&engine, &url, &json!({ "policy": policy, "unbound": true }));
        let output = engine.cli(&["policy", &id]).assert_success();
        assert!(!output.stdout.contains(secret), "{output:?}");
        let reply = output.json();
        let service = &reply["policy"]["service"]["api"];
        assert_eq!(service["token"].pointer(pointer), Some(&expected));
        assert_eq!(service["env"], json!(["API_KEY"]));
        let response = engine.call_api("PUT", &format!("{url}/policy"), Some(&reply));
        assert_error(&response, 400, "invalid_policy");
    }

    let sandbox = engine.create_sandbox(&fixture.write_policy());
    engine.restart();
    let url = format_sandbox_url(&sandbox) + "/policy";
    let mut reply = engine.call_api("GET", &url, None).json();
    reply["policy"]["service"]["api"]["routes"] = json!({ "deny": ["* /private"] });
    put(&engine, &url, &reply);
    assert_eq!(
        engine.call_api("GET", &url, None).json()["policy"]["service"]["api"]["routes"]["deny"],
        json!(["* /private"])
    );
    fixture.assert_served(&sandbox, TOKEN);
    get(&sandbox, "/private").assert_refused("route_not_allowed");
}

/// Asserts that curl reaches the API with only the variables that the script `env_file` sets.
#[track_caller]
fn assert_kit_works(fixture: &ControlFixture, sandbox: &Sandbox, env_file: &Path) {
    let curl = format!(r#"curl -sS -H "Authorization: Bearer $API_KEY" https://{HOST}/"#);
    let script = format!(". {} && {curl}", env_file.display());
    let mut command = sandbox.command("env");
    let output = command.args(["-i", "sh", "-c", &script]).assert_success();
    assert_eq!(output.stdout, "hello");
    let request = fixture.api.requests().pop().unwrap();
    assert_eq!(
        request.header("authorization"),
        Some(&*format!("Bearer {TOKEN}"))
    );
}

#[test]
fn tar_archive_installs_kit_and_has_no_secret() {
    let env = TestEnv::new();
    let fixture = ControlFixture::new(&env);
    let engine = Engine::start(&env);
    let mut sandbox = Sandbox::new(&env);
    // Longer than the name field of a tar header.
    let mount = format!("/run/guest/{}", "k".repeat(120));
    engine.attach(
        &mut sandbox,
        &fixture.write_policy(),
        &["--kit-mount", &mount],
    );
    let mut export = engine.cli(&["kit", sandbox.id(), "--output=kit.tar"]);
    export.assert_success();
    let archive = fs::read(env.path("kit.tar")).unwrap();
    let text = String::from_utf8_lossy(&archive);
    assert!(!text.contains(TOKEN) && !text.contains("PRIVATE KEY"));

    let mut extract = env.command("tar");
    let output = extract.args(["-xf", "kit.tar", "-C", "/"]).assert_success();
    assert_eq!(output.stderr, "");
    let extracted_files = list_files_recursive(Path::new(&mount));
    // The directory on the host also has a manifest.
    assert_eq!(
        extracted_files.len() + 1,
        list_files_recursive(sandbox.kit()).len()
    );
    for path in extracted_files {
        let describe = |path: &Path| {
            let metadata = fs::metadata(path).unwrap();
            (metadata.mode(), metadata.uid(), fs::read(path).unwrap())
        };
        let original = sandbox.kit().join(path.file_name().unwrap());
        assert!(describe(&path) == describe(&original), "{path:?}");
    }
    assert_kit_works(&fixture, &sandbox, &Path::new(&mount).join("env.sh"));
}

#[test]
fn cloud_init_user_data_installs_kit() {
    let env = TestEnv::new();
    let fixture = ControlFixture::new(&env);
    let engine = Engine::start(&env);
    let mut sandbox = Sandbox::new(&env);
    engine.attach(
        &mut sandbox,
        &fixture.write_policy(),
        &["--kit-mount=/run/guest kit"],
    );
    let mut export = engine.cli(&["kit", sandbox.id(), "--format=cloud-init"]);
    let user_data = export.assert_success().stdout;
    assert!(user_data.starts_with("#cloud-config\n"));

    // The mount is private to the test's namespace.
    let mut mount = env.command("mount");
    (mount.args(["-t", "tmpfs", "profiles", "/etc/profile.d"])).assert_success();
    let modules = programs::dir("cloud-init").join("usr/lib/python3/dist-packages");
    let output = (env.command(programs::bin("cloud-init-deps", "python")))
        .env("PYTHONPATH", modules)
        .args(["-B", "-c", APPLY_USER_DATA])
        .arg(env.write("user-data", user_data))
        .assert_success();
    assert_eq!(output.stdout, sandbox.ca_pem());
    assert_kit_works(
        &fixture,
        &sandbox,
        Path::new("/etc/profile.d/interceptor.sh"),
    );
}

//! Package managers, through the download-only registry presets.

use std::fs;

use serde_json::json;

use super::*;

const POLICY: &str = "allow.presets = ['apt', 'npm', 'pypi']";

#[test]
fn pip_installs_wheel() {
    let env = TestEnv::new();
    let engine = Engine::start(&env);
    env.write("demo.py", "print('installed')");
    env.write(
        "demo-1.dist-info/METADATA",
        "Metadata-Version: 2.1\nName: demo\nVersion: 1\n",
    );
    env.write(
        "demo-1.dist-info/WHEEL",
        "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n",
    );
    env.write("demo-1.dist-info/RECORD", "");
    let zip = [
        "-m",
        "zipfile",
        "-c",
        "demo.whl",
        "demo.py",
        "demo-1.dist-info",
    ];
    env.command("python3").args(zip).assert_success();
    let wheel = fs::read(env.path("demo.whl")).unwrap();
    let index = MockServer::tls(&env, &["pypi.org", "files.pythonhosted.org"]).respond_with(
        move |request| {
            if request.path() != "/simple/demo/" {
                return text(200, wheel.clone());
            }
            let link =
                r#"<a href="https://files.pythonhosted.org/demo-1-py3-none-any.whl">demo</a>"#;
            let page = Response::builder().header("content-type", "text/html");
            page.body(full(link)).unwrap()
        },
    );
    let sandbox = attach_sandbox(&env, &engine, POLICY, &index);

    build_pip_install_command(&sandbox).assert_success();
    assert_eq!(
        sandbox
            .shell("python3 site/demo.py")
            .assert_success()
            .stdout,
        "installed\n"
    );
    engine
        .audit()
        .wait_for(|event| event["host"] == "files.pythonhosted.org");
}

#[test]
fn npm_installs_scoped_package_but_cannot_publish() {
    let env = TestEnv::new();
    let engine = Engine::start(&env);
    let manifest = json!({
        "name": "@acme/demo",
        "version": "1.0.0",
        "dist": { "tarball": "https://registry.npmjs.org/@acme/demo/-/demo-1.0.0.tgz" },
    });
    env.write("package/package.json", manifest.to_string());
    env.write("package/index.js", "console.log('installed')");
    env.command("tar")
        .args(["czf", "demo.tgz", "package"])
        .assert_success();
    let tarball = fs::read(env.path("demo.tgz")).unwrap();
    let versions = json!({ "name": "@acme/demo", "versions": { "1.0.0": manifest } });
    let registry = MockServer::tls(&env, &["registry.npmjs.org"]).respond_with(move |request| {
        match request.path() {
            "/@acme%2fdemo" | "/@acme%2Fdemo" => json(200, &versions),
            "/@acme/demo/-/demo-1.0.0.tgz" => text(200, tarball.clone()),
            "/-/npm/v1/security/advisories/bulk" => json(200, &json!({})),
            _ => text(404, ""),
        }
    });
    let sandbox = attach_sandbox(&env, &engine, POLICY, &registry);

    let npm = |arguments: &str| {
        sandbox.shell(&format!(
            "npm --registry https://registry.npmjs.org {arguments}"
        ))
    };
    npm("install --prefix . @acme/demo@1").assert_success();
    let output = sandbox
        .shell("node node_modules/@acme/demo")
        .assert_success();
    assert_eq!(output.stdout, "installed\n");
    assert!(npm("audit").assert_success().stdout.contains("found 0"));

    let create_package =
        r#"mkdir mine && echo '{"name":"mine","version":"1.0.0"}' > mine/package.json"#;
    sandbox.shell(create_package).assert_success();
    npm("publish ./mine --//registry.npmjs.org/:_authToken=own").assert_failure();
    engine
        .audit()
        .wait_for(|event| event["method"] == "PUT" && event["decision"] == "rejected");
    assert!(
        registry
            .requests()
            .iter()
            .all(|request| request.method == "GET" || request.path().ends_with("/bulk"))
    );
}

#[test]
fn apt_downloads_index_over_plain_http() {
    let env = TestEnv::new();
    let engine = Engine::start(&env);
    let mirror = MockServer::plain(&env, &["deb.debian.org"]).respond_with(|request| match request
        .path()
        .ends_with("/Packages")
    {
        true => text(200, "Package: demo\nVersion: 1\nArchitecture: all\n"),
        false => text(404, ""),
    });
    let sandbox = attach_sandbox(&env, &engine, POLICY, &mirror);
    let script = r#"set -e; mkdir -p apt/etc/apt apt/var/lib/apt/lists/partial
        echo "deb [trusted=yes] http://deb.debian.org/debian ./" > apt/etc/apt/sources.list
        echo "Dir \"$PWD/apt\";" > apt.conf; export APT_CONFIG=apt.conf
        apt-get update >&2; apt-cache pkgnames demo"#;
    assert_eq!(sandbox.shell(script).assert_success().stdout, "demo\n");
}

//! Clients that read no CA variable. Under `run` they trust the sandbox's CA. As a control, they
//! reject it after `attach`, which changes no trust store.

use std::fs;
use std::path::PathBuf;

use interceptor_tests::*;

const URL: &str = "https://www.example.com/";
const CHROMIUM: &str = "chromium-headless-shell --no-sandbox --disable-gpu --dump-dom";

fn start_server(env: &TestEnv) -> (MockServer, PathBuf) {
    let server = MockServer::tls(env, &["www.example.com"]).respond_with(|_| text(200, "hello"));
    let policy = env.write_policy("[allow]\nhosts = ['www.example.com']", &[&server]);
    (server, policy)
}

/// Runs `client URL` with no variable of the kit. The control must print `expected_error`.
fn assert_trusted_under_run(env: &TestEnv, client: &str, expected_error: &str) {
    let (_server, policy) = start_server(env);
    let script = format!(r#"env -i HOME="$HOME" PATH=/usr/bin {client} {URL}"#);
    let mut command = env.run_command(&policy, &[]);
    let output = command.args(["sh", "-c", &script]).assert_success();
    assert!(output.stdout.contains("hello"), "{output:?}");
    assert!(!output.stderr.contains("cannot add"), "{output:?}");

    let engine = Engine::start(env);
    let mut sandbox = Sandbox::new(env);
    engine.attach(&mut sandbox, &policy, &[]);
    let control = sandbox.shell(&script).run_to_exit();
    assert!(
        !control.stdout.contains("hello") && control.stderr.contains(expected_error),
        "{control:?}"
    );
}

#[test]
fn curl_trusts_system_bundle() {
    assert_trusted_under_run(&TestEnv::new(), "curl -sS --capath /nonexistent", "(60)");
}

#[test]
fn wget_trusts_system_bundle_through_gnutls() {
    assert_trusted_under_run(&TestEnv::new(), "wget -O-", "is not trusted");
}

#[test]
fn php_curl_trusts_system_bundle() {
    let client =
        "php -r '$c = curl_init($argv[1]); curl_exec($c); fwrite(STDERR, curl_error($c));'";
    assert_trusted_under_run(&TestEnv::new(), client, "certificate");
}

#[test]
fn python_trusts_hashed_directory() {
    let client = "python3 -c 'import ssl, sys, urllib.request
context = ssl.create_default_context(capath=ssl.get_default_verify_paths().capath)
print(urllib.request.urlopen(sys.argv[1], context=context).read())'";
    assert_trusted_under_run(&TestEnv::new(), client, "CERTIFICATE_VERIFY_FAILED");
}

#[test]
fn go_client_trusts_system_bundle() {
    assert_trusted_under_run(&TestEnv::new(), "GH_TOKEN=unused gh api", "x509");
}

#[test]
fn java_trusts_system_store() {
    let env = TestEnv::new();
    let source = env.write(
        "work/Fetch.java",
        "class Fetch {
            public static void main(String[] urls) throws Exception {
                java.net.URI.create(urls[0]).toURL().openStream().transferTo(System.out);
                System.out.flush();
            }
        }",
    );
    let client = format!("java {}", source.display());
    assert_trusted_under_run(&env, &client, "PKIX path building failed");
}

#[test]
fn chromium_trusts_nss_database() {
    assert_trusted_under_run(&TestEnv::new(), CHROMIUM, "-202");
}

#[test]
fn chromium_trusts_kit_after_attach_with_copied_module_list() {
    let env = TestEnv::new();
    let (_server, policy) = start_server(&env);
    let engine = Engine::start(&env);
    let mut sandbox = Sandbox::new(&env);
    let mount = env.path("a kit's path");
    std::os::unix::fs::symlink(sandbox.kit(), &mount).unwrap();
    let options = ["--kit-mount", mount.to_str().unwrap()];
    engine.attach(&mut sandbox, &policy, &options);
    let script = format!(
        r#"mkdir -p ~/.pki/nssdb && cat "$KIT/pkcs11.txt" >> ~/.pki/nssdb/pkcs11.txt
        {CHROMIUM} {URL}; {CHROMIUM} {URL}"#
    );
    let output = sandbox.shell(&script).env("KIT", mount).assert_success();
    assert_eq!(output.stdout.matches("hello").count(), 2, "{output:?}");
}

#[test]
fn run_keeps_system_roots_and_leaves_host_unchanged() {
    const BUNDLE: &str = "/etc/ssl/certs/ca-certificates.crt";
    let env = TestEnv::new();
    let (_server, policy) = start_server(&env);
    let host_bundle = fs::read_to_string(BUNDLE).unwrap();
    let script = format!("cat /run/interceptor-kit/ca.pem; echo ,; cat {BUNDLE}");
    let mut command = env.run_command(&policy, &[]);
    let output = command.args(["sh", "-c", &script]).assert_success();
    let (ca, bundle) = output.stdout.split_once(",\n").unwrap();
    assert!(bundle == format!("{ca}{host_bundle}"));
    assert!(fs::read_to_string(BUNDLE).unwrap() == host_bundle);
}

#[test]
fn chromium_trusts_each_new_ca_in_persistent_home() {
    let env = TestEnv::new();
    let (server, _) = start_server(&env);
    let toml = "run.persist_home = true\nallow.hosts = ['www.example.com']";
    let policy = env.write_policy(toml, &[&server]);
    let script = format!(
        "{CHROMIUM} {URL} | grep -c hello; grep -c name=interceptor ~/.pki/nssdb/pkcs11.txt
        echo run >> ~/runs; wc -l < ~/runs"
    );
    for run_count in 1..=2 {
        let mut command = env.run_command(&policy, &[]);
        let output = command.args(["sh", "-c", &script]).assert_success();
        assert_eq!(output.stdout, format!("1\n1\n{run_count}\n"), "{output:?}");
    }
}

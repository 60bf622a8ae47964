//! Real TLS verifiers accept the engine's certificates, configured only by the kit.

use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use interceptor_tests::*;
use rustls::{ClientConnection, StreamOwned};

const UNDERSCORE_HOST: &str = "my_org.example.com";

fn start_allowed_server(env: &TestEnv, hosts: &[&str]) -> (MockServer, std::path::PathBuf) {
    let server = MockServer::tls(env, hosts).respond_with(|_| text(200, "hello"));
    let policy = env.write_policy(&format!("allow.hosts = {hosts:?}"), &[&server]);
    (server, policy)
}

fn verify_with_openssl(sandbox: &Sandbox, host: &str, hours_ahead: i64) -> Output {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap();
    let verification_time = now.as_secs().cast_signed() + hours_ahead * 3600;
    let options = "-x509_strict -purpose sslserver -verify_return_error -check_ss_sig";
    let script = format!(
        "openssl s_client {options} -attime {verification_time} -verify_hostname {host} {host}:443"
    );
    sandbox.shell(&script).run_to_exit()
}

#[test]
fn strict_verifiers_accept_short_and_long_names() {
    let env = TestEnv::new();
    let long_host = format!("{}.{}.example.com", "a".repeat(60), "b".repeat(27));
    assert_eq!(long_host.len(), 100);
    let hosts = ["files.example.com", &long_host];
    let (_server, policy) = start_allowed_server(&env, &hosts);
    let engine = Engine::start(&env);
    let sandbox = engine.create_sandbox(&policy);

    let fetch = "import sys, ssl, urllib.request as r
assert ssl.create_default_context().verify_flags & ssl.VERIFY_X509_STRICT
print(r.urlopen(f'https://{sys.argv[1]}/').read().decode())";
    for host in hosts {
        let verified = verify_with_openssl(&sandbox, host, 0);
        assert!(verified.status.success(), "{verified:?}");
        let mut python = sandbox.command(programs::bin("cpython313", "python"));
        assert_eq!(
            python.args(["-c", fetch, host]).assert_success().stdout,
            "hello\n"
        );
    }
}

#[test]
fn certificate_tolerates_one_hour_clock_skew() {
    let env = TestEnv::new();
    let (_server, policy) = start_allowed_server(&env, &[api::HOST]);
    let engine = Engine::start(&env);
    let sandbox = engine.create_sandbox(&policy);
    for (hours, is_accepted) in [(-1, true), (1, true), (-72, false)] {
        let verified = verify_with_openssl(&sandbox, api::HOST, hours);
        assert_eq!(verified.status.success(), is_accepted, "{verified:?}");
    }
}

#[test]
fn kit_bundle_verifies_tunneled_host() {
    let env = TestEnv::new();
    let server = MockServer::tls(&env, &["db.example.com"]).respond_with(|_| text(200, "direct"));
    let policy = env.write_policy("allow.tcp = ['db.example.com:443']", &[&server]);
    let engine = Engine::start(&env);
    let sandbox = engine.create_sandbox(&policy);

    assert_eq!(sandbox.curl(&["https://db.example.com/"]).text(), "direct");
    let ca = sandbox.kit().join("ca.pem");
    let sandbox_ca_only = ["--cacert", ca.to_str().unwrap(), "https://db.example.com/"];
    assert_eq!(
        sandbox
            .try_curl(&sandbox_ca_only)
            .unwrap_err()
            .status
            .code(),
        Some(60)
    );

    let list = "keytool -list -storepass changeit -keystore";
    let script = format!("{list} {}/truststore.jks", sandbox.kit().display());
    let entries = sandbox.shell(&script).assert_success().stdout;
    let bundle = std::fs::read_to_string(sandbox.env("SSL_CERT_FILE")).unwrap();
    let root_count = bundle.matches("BEGIN CERTIFICATE").count();
    assert!(root_count > 50, "the system's roots are missing");
    assert_eq!(entries.matches("trustedCertEntry").count(), root_count);
}

#[test]
fn certificate_is_selected_by_address_without_sni() {
    let env = TestEnv::new();
    let hosts = [UNDERSCORE_HOST, "files.example.com"];
    let (_server, policy) = start_allowed_server(&env, &hosts);
    let engine = Engine::start(&env);
    let sandbox = engine.create_sandbox(&policy);
    let mut config = Arc::unwrap_or_clone(tls_client(&sandbox.ca_pem(), &[]));
    config.enable_sni = false;
    let config = Arc::new(config);

    for host in hosts {
        let tls = ClientConnection::new(config.clone(), host.try_into().unwrap()).unwrap();
        let mut stream = StreamOwned::new(tls, sandbox.tcp(host, 443).unwrap());
        raw_io::send(
            &mut stream,
            &format!("GET / HTTP/1.1\r\nHost: {host}\r\n\r\n"),
        );
        assert!(raw_io::read_until(&mut stream, "hello").starts_with("HTTP/1.1 200"));
    }
}

#[test]
fn java_trusts_kit_truststore() {
    let env = TestEnv::new();
    let (_server, policy) = start_allowed_server(&env, &[api::HOST, UNDERSCORE_HOST]);
    let engine = Engine::start(&env);
    let mut sandbox = Sandbox::new(&env);
    let mount = env.path("kit with spaces");
    std::os::unix::fs::symlink(sandbox.kit(), &mount).unwrap();
    engine.attach(
        &mut sandbox,
        &policy,
        &["--kit-mount", mount.to_str().unwrap()],
    );
    let source = env.write(
        "Fetch.java",
        r#"import java.net.*;
        import java.net.http.*;
        import java.security.cert.X509Certificate;
        import javax.net.ssl.*;

        class Fetch {
            public static void main(String[] hosts) throws Exception {
                var request = HttpRequest.newBuilder(URI.create("https://" + hosts[0])).build();
                var asText = HttpResponse.BodyHandlers.ofString();
                System.out.println(HttpClient.newHttpClient().send(request, asText).body());

                var socket = (SSLSocket) SSLSocketFactory.getDefault().createSocket(hosts[1], 443);
                var leaf = (X509Certificate) socket.getSession().getPeerCertificates()[0];
                System.out.println(leaf.getSubjectAlternativeNames());
            }
        }"#,
    );
    let mut java = sandbox.command("java");
    java.arg(source).args([api::HOST, UNDERSCORE_HOST]);
    assert_eq!(
        java.assert_success().stdout,
        "hello\n[[2, my_org.example.com], [2, *.example.com]]\n"
    );
    let control = java.env_remove("JAVA_TOOL_OPTIONS").assert_failure();
    assert!(
        control.stderr.contains("PKIX path building failed"),
        "{control:?}"
    );
}

//! Self-signed upstream certificates, and the messages for failed TLS handshakes.

use std::fs;
use std::sync::Arc;

use interceptor_tests::api::{self, HOST};
use interceptor_tests::*;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{RootCertStore, ServerConfig, SupportedProtocolVersion};

/// Returns a certificate from `openssl req -x509 OPTIONS…` and its key, both as PEM.
fn run_openssl_req(env: &TestEnv, options: &str) -> (String, String) {
    let arguments = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem";
    let mut openssl = env.command("openssl");
    openssl.args(arguments.split(' ').chain(options.split(' ')));
    let certificate = openssl.assert_success().stdout;
    (
        certificate,
        fs::read_to_string(env.path("key.pem")).unwrap(),
    )
}

/// Returns a self-signed CA certificate for [`HOST`] that is valid during `year`, and its key.
fn generate_for_year(year: i32) -> (String, String) {
    let mut parameters = rcgen::CertificateParams::new([HOST.to_owned()]).unwrap();
    parameters.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    parameters.not_before = rcgen::date_time_ymd(year, 1, 1);
    parameters.not_after = rcgen::date_time_ymd(year, 12, 31);
    let key = rcgen::KeyPair::generate().unwrap();
    (
        parameters.self_signed(&key).unwrap().pem(),
        key.serialize_pem(),
    )
}

/// Returns a configuration that presents `certificate` and signs with `key`, even if they differ.
fn create_server_config(
    (certificate, key): &(String, String),
    version: &'static SupportedProtocolVersion,
    client_ca_pem: Option<&str>,
) -> ServerConfig {
    let provider = Arc::new(default_provider());
    let parse_certificate = |pem: &str| CertificateDer::from_pem_slice(pem.as_bytes()).unwrap();
    let verifier = client_ca_pem.map_or_else(WebPkiClientVerifier::no_client_auth, |pem| {
        let mut roots = RootCertStore::empty();
        roots.add(parse_certificate(pem)).unwrap();
        let builder = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
        builder.build().unwrap()
    });
    let key = PrivateKeyDer::from_pem_slice(key.as_bytes()).unwrap();
    let key = provider.key_provider.load_private_key(key).unwrap();
    let certified_key = CertifiedKey::new(vec![parse_certificate(certificate)], key);
    (ServerConfig::builder_with_provider(provider).with_protocol_versions(&[version]))
        .unwrap()
        .with_client_cert_verifier(verifier)
        .with_cert_resolver(Arc::new(SingleCertAndKey::from(certified_key)))
}

#[test]
fn self_signed_upstream_needs_same_certificate_name_and_dates() {
    let env = TestEnv::new();
    let engine = Engine::start(&env);
    let generate = |options: &str| run_openssl_req(&env, &options.replace("HOST", HOST));
    let alt_name = generate("-subj /CN=dev -addext subjectAltName=DNS:HOST");
    let common_name = generate("-subj /O=Acme/CN=HOST -days 36500");
    let other_alt_name = generate("-subj /CN=HOST -addext subjectAltName=DNS:other.example.com");
    let other_common_name = generate("-subj /CN=other.example.com");
    let same_name = generate("-subj /CN=dev -addext subjectAltName=DNS:HOST");
    let other_key = (alt_name.0.clone(), same_name.1.clone());
    let (expired, future) = (generate_for_year(2001), generate_for_year(2999));

    for (presented, trusted, expected) in [
        (&alt_name, &alt_name, "hello"),
        (&common_name, &common_name, "hello"),
        (&other_alt_name, &other_alt_name, "lacks the host"),
        (&other_common_name, &other_common_name, "lacks the host"),
        (&same_name, &alt_name, "no valid chain"),
        (&other_key, &alt_name, "certificate verification failed"),
        (&expired, &expired, "has expired"),
        (&future, &future, "not valid yet"),
    ] {
        for version in rustls::ALL_VERSIONS {
            let config = create_server_config(presented, version, None);
            let server = MockServer::tls(&env, &[HOST]).tls_config(config);
            let server = server.respond_with(|_| text(200, "hello"));
            env.write("test-ca.pem", &trusted.0);
            let sandbox = engine.create_sandbox(&api::write_policy(&env, "", &[&server]));
            let reply = api::get(&sandbox, "/");
            assert!(reply.text().contains(expected), "{expected}: {reply:?}");
            assert_eq!(server.requests().len(), usize::from(expected == "hello"));
        }
    }
}

#[test]
fn upstream_that_requires_client_certificate_is_named() {
    let env = TestEnv::new();
    let engine = Engine::start(&env);
    for version in rustls::ALL_VERSIONS {
        let config = create_server_config(&env.ca().issue(&[HOST]), version, Some(&env.ca().pem()));
        let server = MockServer::tls(&env, &[HOST])
            .tls_config(config)
            .alpn(&["h2", "http/1.1"]);
        let server = server.respond_with(|_| text(200, "hello"));
        let sandbox = engine.create_sandbox(&api::write_policy(&env, "", &[&server]));
        for mut client in [sandbox.http1(HOST), sandbox.http2(HOST)] {
            let reply = client.get("/");
            reply.assert_refused("upstream_unreachable");
            assert!(
                reply.text().contains("asked for a client certificate"),
                "{reply:?}"
            );
        }
    }
}

#[test]
fn client_that_rejects_ca_is_logged_with_that_cause() {
    let env = TestEnv::new();
    let server = api::start_server(&env);
    let engine = Engine::start(&env);
    let sandbox = engine.create_sandbox(&api::write_policy(&env, "", &[&server]));
    let (url, other_ca) = (format!("https://{HOST}/"), env.path("test-ca.pem"));
    assert_eq!(sandbox.curl(&[&url]).text(), "hello");
    for version in ["1.2", "1.3"] {
        let arguments = [
            "--tls-max",
            version,
            "--cacert",
            other_ca.to_str().unwrap(),
            &url,
        ];
        sandbox.try_curl(&arguments).unwrap_err();
    }
    for event in (engine.audit()).wait_for_count(2, |event| event["reason"] == "client_tls_failed")
    {
        assert!(
            event.to_string().contains("trust the sandbox's CA"),
            "{event}"
        );
    }
}

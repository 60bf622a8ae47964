//! Runs each case directly and through the engine, and compares the clients' output.

use std::collections::BTreeSet;
use std::fmt::Write;

use interceptor_tests::api::TOKEN;
use interceptor_tests::*;
use serde_json::json;

use crate::cases::{DIFFERENCES, IDENTICAL_CASES, PRELUDE};
use crate::servers::{ADDRESSES, list_hosts, start_servers};

const DOCUMENTATION: &str = include_str!("../../../docs/compatibility.md");

fn create_attached_sandbox(env: &TestEnv, engine: &Engine) -> Sandbox {
    let (mut service_hosts, mut public_hosts, mut routes) = (Vec::new(), Vec::new(), String::new());
    for (name, address) in ADDRESSES {
        let [service_host, public_host] = list_hosts(name);
        writeln!(
            routes,
            "'{service_host}' = '{address}'\n'{public_host}' = '{address}'"
        )
        .unwrap();
        service_hosts.push(service_host);
        public_hosts.extend(["", ":8443", ":8444"].map(|port| format!("{public_host}{port}")));
    }
    env.write("token", TOKEN);
    let policy = format!(
        "[service.api]\nhosts = {service_hosts:?}\ninject = 'bearer'\nenv = 'API_KEY'\n\
         token.file = 'token'\n[allow]\nhosts = {public_hosts:?}\n\
         [upstream]\nca_file = 'test-ca.pem'\n[upstream.connect_to]\n{routes}"
    );
    engine.create_sandbox(&env.write("policy.toml", policy))
}

/// Returns an unattached sandbox. It changes `/etc/hosts` for every sandbox of `env`.
fn create_direct_sandbox(env: &TestEnv) -> Sandbox {
    let lines =
        ADDRESSES.map(|(name, address)| format!("{address} {}\n", list_hosts(name).join(" ")));
    env.replace_file("/etc/hosts", &lines.concat());
    let ca_file = env.path("test-ca.pem");
    let mut sandbox = Sandbox::on_host_network(env);
    sandbox.set_env(&json!({
        "API_KEY": TOKEN,
        "CURL_CA_BUNDLE": ca_file,
        "NODE_EXTRA_CA_CERTS": ca_file,
        "REQUESTS_CA_BUNDLE": ca_file,
        "SSL_CERT_FILE": ca_file,
    }));
    sandbox
}

/// Returns the output and exit status of each of `scripts`: directly, and through the engine.
fn run_on_both_routes<'s>(scripts: impl Iterator<Item = &'s str> + Clone) -> Vec<(String, String)> {
    let env = TestEnv::new();
    let _servers = start_servers(&env);
    let engine = Engine::start(&env);
    let run_scripts = |sandbox: Sandbox| {
        Vec::from_iter(scripts.clone().map(|script| {
            let mut shell = sandbox.shell(&format!("{PRELUDE}\n{script}\necho exit=$?"));
            shell.env("PYTHON", programs::bin("httpbin", "python"));
            let output = shell.current_dir(env.path("files")).run_to_exit();
            eprint!("{}", output.stderr);
            output.stdout
        }))
    };
    let through_engine = run_scripts(create_attached_sandbox(&env, &engine));
    let direct = run_scripts(create_direct_sandbox(&env));
    direct.into_iter().zip(through_engine).collect()
}

#[test]
fn real_clients_get_same_results_through_engine() {
    let outputs = run_on_both_routes(IDENTICAL_CASES.iter().map(|case| case.script));
    let mut failures = String::new();
    for (case, (direct, through_engine)) in IDENTICAL_CASES.iter().zip(outputs) {
        let is_expected = direct.contains(case.expected) && direct.ends_with("exit=0\n");
        if !is_expected || direct != through_engine {
            let script = case.script;
            writeln!(
                failures,
                "{script}\n-- direct\n{direct}-- engine\n{through_engine}"
            )
            .unwrap();
        }
    }
    assert!(failures.is_empty(), "{failures}");
}

#[test]
fn differences_are_exactly_those_in_documentation() {
    let rows = DOCUMENTATION
        .lines()
        .filter_map(|line| line.strip_prefix("| `"));
    let documented = BTreeSet::from_iter(rows.filter_map(|row| Some(row.split_once('`')?.0)));
    assert_eq!(
        documented,
        BTreeSet::from_iter(DIFFERENCES.iter().map(|case| case.id))
    );

    let outputs = run_on_both_routes(DIFFERENCES.iter().map(|case| case.script));
    let mut failures = String::new();
    for (case, (direct, through_engine)) in DIFFERENCES.iter().zip(outputs) {
        let is_expected = direct.contains(case.direct) && through_engine.contains(case.engine);
        if !is_expected || direct == through_engine {
            let id = case.id;
            writeln!(
                failures,
                "{id}\n-- direct\n{direct}-- engine\n{through_engine}"
            )
            .unwrap();
        }
    }
    assert!(failures.is_empty(), "{failures}");
}

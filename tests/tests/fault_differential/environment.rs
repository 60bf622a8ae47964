//! A sandbox on either route, and the engine's resource baseline.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use interceptor_tests::faults::FaultInjector;
use interceptor_tests::*;
use serde_json::Value;

/// The growth of resident memory that first use of code pages and buffers accounts for.
const MEMORY_TOLERANCE_BYTES: u64 = 32 << 20;

/// The sandbox in which a scenario's clients run.
pub struct Environment<'e> {
    pub sandbox: Sandbox,
    engine: Option<(Engine<'e>, Baseline)>,
}

struct Baseline {
    descriptor_count: usize,
    sockets: BTreeSet<PathBuf>,
    memory_bytes: u64,
}

impl<'e> Environment<'e> {
    /// Returns an unattached sandbox that resolves `host` to the test's loopback, trusts the
    /// test's CA, and has the variables of the JSON object `variables`.
    pub fn without_engine(env: &TestEnv, host: &str, mut variables: Value) -> Self {
        env.replace_file("/etc/hosts", &format!("127.0.0.1 localhost {host}\n"));
        for name in [
            "CURL_CA_BUNDLE",
            "NODE_EXTRA_CA_CERTS",
            "REQUESTS_CA_BUNDLE",
            "SSL_CERT_FILE",
        ] {
            variables[name] = env.path("test-ca.pem").to_str().into();
        }
        let mut sandbox = Sandbox::on_host_network(env);
        sandbox.set_env(&variables);
        let engine = None;
        Self { sandbox, engine }
    }

    /// Returns a sandbox that is attached to a new engine under `policy`.
    pub fn with_engine(env: &'e TestEnv, policy: &Path) -> Self {
        // Each worker has its own pool. With one, connection reuse is deterministic.
        let mut engine = Engine::start_with(env, |serve| {
            serve.args(["--workers", "1"]);
        });
        let sandbox = engine.create_sandbox(policy);
        let baseline = Baseline {
            descriptor_count: engine.process().count_open_descriptors(),
            sockets: list_sockets(engine.process()),
            memory_bytes: engine.process().read_memory_bytes("RssAnon"),
        };
        let engine = Some((engine, baseline));
        Self { sandbox, engine }
    }

    /// Returns the engine's resident memory in bytes, or `None` on the direct route.
    pub fn measure_memory(&mut self) -> Option<u64> {
        let (engine, _) = self.engine.as_mut()?;
        Some(engine.process().read_memory_bytes("RssAnon"))
    }

    /// Waits until the engine, if there is one, has logged a request for `path`.
    #[track_caller]
    pub fn wait_for_event(&self, path: &str) {
        if let Some((engine, _)) = &self.engine {
            engine.audit().wait_for(|event| event["path"] == path);
        }
    }

    /// Closes the working connections of `injector`, which the engine may pool, and asserts that
    /// the engine returns to its baseline. `label` names the preceding fault in a failure.
    #[track_caller]
    pub fn assert_baseline(&mut self, injector: &FaultInjector, label: &str) {
        let Some((engine, baseline)) = &mut self.engine else {
            return;
        };
        let expected_count = baseline.descriptor_count;
        let condition =
            format!("at most {expected_count} descriptors and no new socket after {label}");
        engine.process().wait_until(&condition, |process| {
            injector.close_connections();
            // The count alone would hide one socket: it may include the connection of `attach`.
            process.count_open_descriptors() <= expected_count
                && list_sockets(process).is_subset(&baseline.sockets)
        });
        let memory_bytes = engine.process().read_memory_bytes("RssAnon");
        assert!(
            memory_bytes <= baseline.memory_bytes + MEMORY_TOLERANCE_BYTES,
            "VmRSS grew from {} to {memory_bytes} bytes after {label}",
            baseline.memory_bytes
        );
    }
}

/// Returns the name of each socket of `process`, such as `socket:[1234]`.
fn list_sockets(process: &Process) -> BTreeSet<PathBuf> {
    let entries = fs::read_dir(format!("/proc/{}/fd", process.get_proxy_id())).unwrap();
    entries
        .filter_map(|entry| fs::read_link(entry.ok()?.path()).ok())
        .filter(|target| target.to_string_lossy().starts_with("socket:"))
        .collect()
}

//! The state of one scenario: the network, the upstream, the cores and the proxies.

use std::path::PathBuf;
use std::time::Duration;
use std::{fs, thread};

use interceptor_tests::snowflake::ACCOUNT;
use interceptor_tests::{Engine, TestEnv};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::Pid;

use crate::Options;
use crate::origin::{API_HOST, Origin, TOKEN};
use crate::proxy::{MeteredEngine, ProxyKind, ProxyUnderTest};
use crate::report::Measurements;
use crate::samples::Samples;

pub struct BenchHarness<'e> {
    pub env: &'e TestEnv,
    pub origin: Origin,
    pub options: &'e Options,
    /// The first is the proxies'. The load generator and the upstream have the rest.
    cores: Vec<usize>,
    proxies: Vec<ProxyUnderTest>,
    engines: Vec<MeteredEngine<'e>>,
}

/// Calls `measure` with `peers`, and an engine for each of `binaries`. Returns `None` if it panics.
///
/// Each call has a thread, namespaces and processes of its own, so no scenario affects the next.
pub fn run_with_harness<T: Send>(
    options: &Options,
    binaries: &[PathBuf],
    peers: &[ProxyKind],
    measure: fn(&BenchHarness) -> T,
) -> Option<T> {
    let (_, hard_limit) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, hard_limit, hard_limit).unwrap();
    let cores = list_allowed_cores();
    assert!(cores.len() >= 2, "the benchmark needs two cores");
    let run_scenario = || {
        set_cpu_affinity(&cores[1..]);
        let env = TestEnv::new();
        let mut harness = BenchHarness {
            origin: Origin::start(&env),
            env: &env,
            options,
            cores,
            proxies: Vec::new(),
            engines: Vec::new(),
        };
        harness.start_proxies(binaries, peers);
        measure(&harness)
    };
    thread::scope(|scope| scope.spawn(run_scenario).join().ok())
}

fn list_allowed_cores() -> Vec<usize> {
    let allowed_cores = sched_getaffinity(Pid::from_raw(0)).unwrap();
    (0..CpuSet::count())
        .filter(|&core| allowed_cores.is_set(core).unwrap())
        .collect()
}

/// Returns the number of cores, the processor's model and the kernel's version.
pub fn describe_machine() -> String {
    let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap();
    let model = cpuinfo
        .lines()
        .find_map(|line| line.strip_prefix("model name"));
    let model = model.map_or("an unnamed processor", |model| {
        model.trim_start_matches([':', ' ', '\t'])
    });
    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    let kernel: Vec<_> = kernel.trim().split('.').take(2).collect();
    let core_count = list_allowed_cores().len();
    format!("{core_count} cores of {model}, Linux {}", kernel.join("."))
}

/// Confines this thread, and what it starts from now on, to `cores`.
fn set_cpu_affinity(cores: &[usize]) {
    let mut set = CpuSet::new();
    cores.iter().for_each(|&core| set.set(core).unwrap());
    sched_setaffinity(Pid::from_raw(0), &set).unwrap();
}

impl<'e> BenchHarness<'e> {
    /// Calls `start` on the first `count` cores. Processes that it starts inherit that affinity.
    pub fn on_proxy_cores<T>(&self, count: usize, start: impl FnOnce() -> T) -> T {
        set_cpu_affinity(&self.cores[..count]);
        let result = start();
        set_cpu_affinity(&self.cores[1..]);
        result
    }

    fn start_proxies(&mut self, binaries: &[PathBuf], peers: &[ProxyKind]) {
        for (binary, kind) in binaries.iter().zip(ProxyKind::BUILDS) {
            self.env.set_interceptor_binary(binary);
            let mut engine = self.start_engine(1);
            engine.kind = kind;
            self.proxies
                .push(engine.create_proxy(&self.write_policy("")));
            self.engines.push(engine);
        }
        for &kind in peers {
            let peer = ProxyUnderTest::start_peer(self, kind);
            self.proxies.extend(peer);
        }
    }

    /// Starts another engine on `core_count` cores, in a scenario that has one build.
    pub fn start_engine(&self, core_count: usize) -> MeteredEngine<'e> {
        MeteredEngine::new(
            self.env,
            self.on_proxy_cores(core_count, || Engine::start(self.env)),
        )
    }

    /// Returns the engine of a scenario that has one build.
    pub fn engine(&self) -> &MeteredEngine<'e> {
        &self.engines[0]
    }

    /// Returns an engine for each build.
    pub fn engines(&self) -> &[MeteredEngine<'e>] {
        &self.engines
    }

    /// Writes a policy for Snowflake and one other service. `extra_toml` continues the last table.
    pub fn write_policy(&self, extra_toml: &str) -> PathBuf {
        self.env.write("token", TOKEN);
        let services = format!(
            r#"[service.snowflake]
               account = "{ACCOUNT}"
               token = {{ file = "token" }}
               [service.api]
               hosts = ["{API_HOST}"]
               inject = "bearer"
               env = "API_KEY"
               token = {{ file = "token" }}
               {extra_toml}"#
        );
        self.env.write_policy(&services, &[self.origin.server()])
    }

    /// Returns each build's engine, and those of `peers` that are running.
    pub fn select_proxies(&self, peers: &[ProxyKind]) -> Vec<&ProxyUnderTest> {
        let is_selected =
            |proxy: &&ProxyUnderTest| proxy.kind.is_engine() || peers.contains(&proxy.kind);
        self.proxies.iter().filter(is_selected).collect()
    }

    pub fn rounds(&self) -> usize {
        let default = if self.options.quick { 2 } else { 5 };
        self.options.rounds.map_or(default, usize::from)
    }

    /// Returns the target duration of one run of a main scenario.
    pub fn run_duration(&self) -> Duration {
        Duration::from_millis(if self.options.quick { 400 } else { 1000 })
    }

    /// Measures each subject once per round. Each round starts with the next subject, so that
    /// drift in the machine favours none.
    pub fn interleave<S, T>(
        &self,
        subjects: &[S],
        mut measure: impl FnMut(&S) -> T,
    ) -> Vec<Vec<T>> {
        let mut results: Vec<_> = subjects.iter().map(|_| Vec::new()).collect();
        for round in 0..self.rounds() {
            for position in round..round + subjects.len() {
                let index = position % subjects.len();
                results[index].push(measure(&subjects[index]));
            }
        }
        results
    }

    /// [`Self::interleave`], for a single value from each proxy.
    pub fn compare(
        &self,
        proxies: &[&ProxyUnderTest],
        mut measure: impl FnMut(&ProxyUnderTest) -> f64,
    ) -> Measurements {
        let results = self.interleave(proxies, |proxy| measure(proxy));
        let kinds = proxies.iter().map(|proxy| proxy.kind);
        kinds
            .zip(results.into_iter().map(Samples::from_iter))
            .collect()
    }
}

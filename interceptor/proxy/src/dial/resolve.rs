//! Looks names up with the system's resolver, within one sandbox's quota.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::net::{IpAddr, ToSocketAddrs};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::base::host::Host;
use crate::base::scheduler;

/// A lookup holds a thread and can't be cancelled, so slow names must not take all the threads.
/// Names that resolved recently have this many threads, and other names have as many again.
const MAX_CONCURRENT_LOOKUPS: usize = 4;
/// Just long enough for a burst of connections to share one answer.
const ANSWER_LIFETIME: Duration = Duration::from_secs(1);
const MAX_CACHED_ANSWERS: usize = 32;
const ADDRESSES_PER_FAMILY: usize = 4;

struct Answer {
    result: Result<Vec<IpAddr>, Arc<io::Error>>,
    received: Instant,
}

/// One name's last answer. Its lookup holds the lock, so that a name uses one thread at most.
type Entry = tokio::sync::Mutex<Option<Answer>>;

static LOOKUP_HOOK: OnceLock<Box<dyn Fn() + Send + Sync>> = OnceLock::new();

/// Makes each lookup call `hook` first, on a thread that may block. The system resolver's
/// configuration belongs to the whole process, so the hook does too.
pub fn set_lookup_hook(hook: impl Fn() + Send + Sync + 'static) {
    LOOKUP_HOOK.get_or_init(|| Box::new(hook));
}

/// Calls the hook of [`set_lookup_hook`], which may block.
pub(super) fn run_lookup_hook() {
    LOOKUP_HOOK.get().inspect(|hook| hook());
}

/// Resolves names for one sandbox.
pub struct Resolver {
    known_name_permits: Arc<Semaphore>,
    new_name_permits: Arc<Semaphore>,
    names: Mutex<Names>,
}

#[derive(Default)]
struct Names {
    entries: HashMap<Host, Weak<Entry>>,
    /// The entries of the names that resolved most recently, newest first.
    resolved: VecDeque<Arc<Entry>>,
}

impl Default for Resolver {
    fn default() -> Self {
        Self {
            known_name_permits: Arc::new(Semaphore::new(MAX_CONCURRENT_LOOKUPS)),
            new_name_permits: Arc::new(Semaphore::new(MAX_CONCURRENT_LOOKUPS)),
            names: Mutex::default(),
        }
    }
}

impl Resolver {
    pub async fn resolve(&self, host: &Host) -> io::Result<Vec<IpAddr>> {
        self.resolve_with(host, call_getaddrinfo).await
    }

    async fn resolve_with(
        &self,
        host: &Host,
        look_up: impl FnOnce(&str) -> io::Result<Vec<IpAddr>> + Send + 'static,
    ) -> io::Result<Vec<IpAddr>> {
        if let Some(address) = host.ip() {
            return Ok(vec![address]);
        }
        let entry = self.get_entry(host);
        let mut last_answer = entry.clone().lock_owned().await;
        let permits = match &*last_answer {
            Some(answer) if answer.received.elapsed() < ANSWER_LIFETIME => {
                return answer.result.clone().map_err(io::Error::other);
            }
            Some(answer) if answer.result.is_ok() => &self.known_name_permits,
            _ => &self.new_name_permits,
        };
        let permit = permits.clone().acquire_owned().await;
        let name = host.clone();
        // The thread owns the permit and the lock, so that cancelling a lookup releases neither.
        let lookup = scheduler::spawn_blocking(move || {
            let result = look_up(name.as_str()).map_err(Arc::new);
            *last_answer = Some(Answer {
                result: result.clone(),
                received: Instant::now(),
            });
            drop(permit);
            result
        });
        let result = lookup.await?;
        let resolved = &mut self.names.lock().resolved;
        resolved.retain(|other| !Arc::ptr_eq(other, &entry));
        if result.is_ok() {
            resolved.truncate(MAX_CACHED_ANSWERS - 1);
            resolved.push_front(entry);
        }
        result.map_err(io::Error::other)
    }

    fn get_entry(&self, host: &Host) -> Arc<Entry> {
        let entries = &mut self.names.lock().entries;
        entries
            .get(host)
            .and_then(Weak::upgrade)
            .unwrap_or_else(|| {
                entries.retain(|_, entry| entry.strong_count() > 0);
                let entry = Arc::default();
                entries.insert(host.clone(), Arc::downgrade(&entry));
                entry
            })
    }
}

fn call_getaddrinfo(name: &str) -> io::Result<Vec<IpAddr>> {
    run_lookup_hook();
    let mut addresses: Vec<IpAddr> = Vec::new();
    for found in (name, 0).to_socket_addrs()? {
        let same_family = addresses
            .iter()
            .filter(|ip| ip.is_ipv4() == found.is_ipv4());
        if same_family.count() < ADDRESSES_PER_FAMILY {
            addresses.push(found.ip());
        }
    }
    Ok(addresses)
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn abandoned_lookups_use_up_their_own_sandbox_s_budget_alone() {
        let (hostile, neighbour) = (Resolver::default(), Resolver::default());
        let host: Host = "slow.example".parse().unwrap();
        let gate = Arc::new(tokio::sync::RwLock::new(()));
        let closed = gate.write().await;
        for index in 0..10 * MAX_CONCURRENT_LOOKUPS {
            let (gate, host) = (
                gate.clone(),
                format!("slow{index}.example").parse().unwrap(),
            );
            let stuck = hostile.resolve_with(&host, move |_| {
                drop(gate.blocking_read());
                Ok(Vec::new())
            });
            assert!(stuck.now_or_never().is_none());
        }
        assert_eq!(Arc::strong_count(&gate), 1 + MAX_CONCURRENT_LOOKUPS);

        let address = IpAddr::from([203, 0, 113, 7]);
        let answer = neighbour.resolve_with(&host, move |_| Ok(vec![address]));
        assert_eq!(answer.await.unwrap(), [address]);

        drop(closed);
        assert!(hostile.resolve_with(&host, |_| Ok(vec![])).await.is_ok());
    }

    #[tokio::test]
    async fn hung_lookups_leave_threads_for_other_names() {
        let resolver = Resolver::default();
        let gate = Arc::new(tokio::sync::RwLock::new(()));
        let _closed = gate.write().await;
        let start_hung_lookup = |name: &str| {
            let (gate, host) = (gate.clone(), name.parse().unwrap());
            let lookup = resolver.resolve_with(&host, move |_| {
                drop(gate.blocking_read());
                Ok(Vec::new())
            });
            assert!(lookup.now_or_never().is_none());
        };
        let host: Host = "healthy.example".parse().unwrap();
        let resolve_to = |address: IpAddr| {
            let lookup = resolver.resolve_with(&host, move |_| Ok(vec![address]));
            tokio::time::timeout(Duration::from_secs(30), lookup)
        };

        (0..40).for_each(|_| start_hung_lookup("hung.example"));
        let address = IpAddr::from([203, 0, 113, 7]);
        assert_eq!(resolve_to(address).await.unwrap().unwrap(), [address]);

        (0..40).for_each(|index| start_hung_lookup(&format!("hung{index}.example")));
        tokio::time::sleep(ANSWER_LIFETIME).await;
        let address = IpAddr::from([203, 0, 113, 8]);
        assert_eq!(resolve_to(address).await.unwrap().unwrap(), [address]);
    }
}

//! Counters that outlive the proxy processes that report them.

use std::collections::BTreeMap;
use std::sync::Arc;

use interceptor_proxy::audit::Counters;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

/// The proxy id under which the counters of all ended proxies are summed.
const ENDED_PROXIES_ID: u32 = 0;

/// The form of [`SharedCounters`] that passes to a replacement engine.
#[derive(Serialize, Deserialize)]
pub struct CountersHandover(BTreeMap<u32, Counters>);

/// The last counters that each proxy process has reported for one sandbox.
#[derive(Clone, Default)]
pub struct SharedCounters(Arc<Mutex<BTreeMap<u32, Counters>>>);

impl SharedCounters {
    /// Returns the sum over all proxy processes.
    pub fn sum(&self) -> Counters {
        let mut sum = Counters::default();
        self.0
            .lock()
            .values()
            .for_each(|counters| sum.add(counters));
        sum
    }

    /// Returns the counters for [`Self::import`]. `proxy_ids` lists the running proxies.
    pub fn export(&self, proxy_ids: &[u32]) -> CountersHandover {
        let counters = self.0.lock().clone();
        CountersHandover(merge_ended_proxies(counters, proxy_ids, Counters::add))
    }

    /// Adds the counters of a replaced engine.
    pub fn import(&self, counters: CountersHandover) {
        self.0.lock().extend(counters.0);
    }

    pub(super) fn set(&self, proxy_id: u32, counters: Counters) {
        if counters != Counters::default() {
            self.0.lock().insert(proxy_id, counters);
        }
    }
}

/// Returns `counters` with one entry for all proxies that are not in `proxy_ids`, so that its size
/// doesn't grow with each replacement.
pub(super) fn merge_ended_proxies<T: Default>(
    counters: BTreeMap<u32, T>,
    proxy_ids: &[u32],
    add: fn(&mut T, &T),
) -> BTreeMap<u32, T> {
    let mut merged = BTreeMap::<u32, T>::new();
    for (id, value) in counters {
        let is_running = proxy_ids.contains(&id);
        let id = if is_running { id } else { ENDED_PROXIES_ID };
        add(merged.entry(id).or_default(), &value);
    }
    merged
}

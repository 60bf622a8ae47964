//! Synthetic IP addresses. The engine never dials one: it only identifies the name that was resolved.

use std::collections::HashMap;
use std::mem;
use std::net::Ipv4Addr;

use aws_lc_rs::digest::{SHA256, digest};
use parking_lot::Mutex;

use crate::base::host::Host;

/// The address of every name that the policy refuses. [`derive_address`] never returns it.
pub const REFUSED_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 255);

/// A name is remembered until at least this many others have been looked up after it.
const GENERATION_SIZE: usize = 1024;

/// Maps the names that one sandbox has resolved to addresses, and back.
#[derive(Debug, Default)]
pub struct SyntheticIpMap(Mutex<Names>);

#[derive(Debug, Default)]
struct Names {
    recent: HashMap<Ipv4Addr, Host>,
    older: HashMap<Ipv4Addr, Host>,
}

impl Names {
    fn get_host(&self, address: Ipv4Addr) -> Option<&Host> {
        self.recent
            .get(&address)
            .or_else(|| self.older.get(&address))
    }
}

impl SyntheticIpMap {
    /// The address comes from a hash of the name, so a client's cache outlives a restart.
    pub fn get_or_assign(&self, name: &Host) -> Ipv4Addr {
        let mut names = self.0.lock();
        let mut hash = digest(&SHA256, name.as_str().as_bytes());
        let address = loop {
            let address = derive_address(hash.as_ref());
            if names.get_host(address).is_none_or(|other| other == name) {
                break address;
            }
            hash = digest(&SHA256, hash.as_ref());
        };
        if names.recent.len() >= GENERATION_SIZE {
            names.older = mem::take(&mut names.recent);
        }
        names.recent.insert(address, name.clone());
        address
    }

    /// Returns up to `max_count` of the names, the recent ones first.
    pub fn list_hosts(&self, max_count: usize) -> Vec<Host> {
        let names = self.0.lock();
        let hosts = names.recent.values().chain(names.older.values());
        hosts.take(max_count).cloned().collect()
    }

    pub fn lookup_host(&self, address: Ipv4Addr) -> Option<Host> {
        self.0.lock().get_host(address).cloned()
    }
}

/// Returns an address in 198.18.0.0/15, which is set aside for benchmarks (RFC 2544), so no real service is there.
fn derive_address(hash: &[u8]) -> Ipv4Addr {
    Ipv4Addr::new(198, 18 + hash[0] % 2, hash[1], 1 + hash[2] % 254)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_host(n: usize) -> Host {
        format!("host-{n}.example.com").parse().unwrap()
    }

    #[test]
    fn address_does_not_depend_on_earlier_lookups() {
        let (before, after) = (SyntheticIpMap::default(), SyntheticIpMap::default());
        before.get_or_assign(&create_host(1));
        assert_eq!(
            before.get_or_assign(&create_host(2)),
            after.get_or_assign(&create_host(2))
        );
    }

    #[test]
    fn recent_names_keep_unique_addresses_in_bounded_memory() {
        let map = SyntheticIpMap::default();
        let range: ipnet::Ipv4Net = "198.18.0.0/15".parse().unwrap();
        let in_use = map.get_or_assign(&create_host(0));
        let mut addresses = vec![in_use];
        for n in 1..10 * GENERATION_SIZE {
            addresses.push(map.get_or_assign(&create_host(n)));
            assert!(range.contains(&addresses[n]));
            let earlier = n.saturating_sub(GENERATION_SIZE / 2);
            assert_eq!(
                map.lookup_host(addresses[earlier]),
                Some(create_host(earlier))
            );
            assert_eq!(map.get_or_assign(&create_host(0)), in_use);
        }
        let names = map.0.lock();
        assert!(names.recent.len() + names.older.len() <= 2 * GENERATION_SIZE);
    }
}

//! One worker's part of a sandbox's connection pool.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use tokio_util::sync::CancellationToken;

use super::connection::{ClientId, UpstreamConnection};
use super::key::PoolKey;
use super::shared_dial::{DialGuard, SharedDial};
use crate::base::buffer_sizes::MAX_STREAMS_PER_CONNECTION;

/// Below the idle timeout of common load balancers, so that the pool usually closes first.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);

/// Holds both idle and busy connections. Only a ready connection is selected for a request.
#[derive(Default)]
pub(super) struct PoolShard {
    connections: Vec<UpstreamConnection>,
    shared_dials: Vec<Arc<SharedDial>>,
    pub has_eviction_task: bool,
}

impl PoolShard {
    /// Returns a ready connection to `key` that `client` used last, or else a shareable one.
    pub fn find_connection(
        &mut self,
        key: &PoolKey,
        client: ClientId,
        now: Instant,
    ) -> Option<&mut UpstreamConnection> {
        let is_usable_by_client = |connection: &UpstreamConnection| {
            connection.is_owned_by(client) && connection.can_send_to(key, now)
        };
        let index = self.connections.iter().position(is_usable_by_client);
        let index = index.or_else(|| self.find_shared_index(key, now))?;
        self.connections.get_mut(index)
    }

    /// Returns whether any client connection could send a request to `key` at `now`.
    pub fn has_ready_connection(&self, key: &PoolKey, now: Instant) -> bool {
        self.find_shared_index(key, now).is_some()
    }

    fn find_shared_index(&self, key: &PoolKey, now: Instant) -> Option<usize> {
        self.connections.iter().position(|connection| {
            (connection.is_multiplexed() || connection.is_fresh(now))
                && connection.can_send_to(key, now)
        })
    }

    /// Returns whether `key` offers HTTP/2 and no pooled connection to it has negotiated HTTP/1.
    pub fn may_multiplex(&self, key: &PoolKey) -> bool {
        let is_http1_to_key = |connection: &UpstreamConnection| {
            connection.key == *key && !connection.is_multiplexed()
        };
        key.http2_window.is_some() && !self.connections.iter().any(is_http1_to_key)
    }

    /// Returns a dial to `key` whose connection is expected to have a stream for one more request.
    pub fn join_dial(&mut self, key: &PoolKey) -> Option<Arc<SharedDial>> {
        if !self.is_dialing(key) {
            return None;
        }
        let connections = self
            .connections
            .iter()
            .filter(|connection| connection.key == *key);
        let expected_streams = match connections
            .filter_map(UpstreamConnection::get_max_streams)
            .max()
        {
            Some(max_streams) => max_streams,
            None if self.may_multiplex(key) => MAX_STREAMS_PER_CONNECTION,
            // A preconnect has no request, so one can join: the shard and the guard hold 2 references.
            None => 2,
        };
        self.shared_dials
            .iter()
            .find(|dial| dial.key == *key && Arc::strong_count(dial) <= expected_streams)
            .cloned()
    }

    /// Removes the dials that have ended, and returns whether one to `key` remains.
    pub fn is_dialing(&mut self, key: &PoolKey) -> bool {
        self.shared_dials.retain(|dial| !dial.ended.is_cancelled());
        self.shared_dials.iter().any(|dial| dial.key == *key)
    }

    /// Registers a dial to `key` that other requests can join.
    pub fn register_dial(&mut self, key: &PoolKey) -> DialGuard {
        let dial = Arc::new(SharedDial {
            key: key.clone(),
            ended: CancellationToken::new(),
            failure: OnceLock::new(),
        });
        self.shared_dials.push(dial.clone());
        DialGuard(dial)
    }

    /// Adds `connection`, after removing the unusable connections.
    pub fn insert(
        &mut self,
        connection: UpstreamConnection,
        now: Instant,
    ) -> &mut UpstreamConnection {
        self.connections
            .retain(|connection| connection.is_reusable(now));
        self.connections.push_mut(connection)
    }

    /// Closes the least recently used connection that has no request. Returns whether there was one.
    pub fn close_idle_connection(&mut self) -> bool {
        let idle = (self.connections.iter().enumerate()).filter(|(_, it)| it.lease.is_idle());
        let Some((index, _)) = idle.min_by_key(|(_, it)| it.last_used) else {
            return false;
        };
        self.connections.remove(index);
        true
    }

    pub fn clear(&mut self) {
        self.connections.clear();
    }

    /// Removes idle and unusable connections, and returns whether any connection remains. A
    /// response in progress on a removed connection continues.
    pub fn evict_idle(&mut self) -> bool {
        let now = Instant::now();
        self.connections.retain(|connection| {
            connection.is_reusable(now) && now - connection.last_used < IDLE_TIMEOUT
        });
        self.connections.shrink_to_fit();
        self.has_eviction_task = !self.connections.is_empty();
        self.has_eviction_task
    }
}

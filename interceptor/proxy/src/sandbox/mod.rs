//! The live state of a sandbox in the proxy: its policy, its CA, its quotas and its operations.

mod activity;
pub mod authority;
mod cancel_keys;
mod container_sockets;
mod ip_map;
mod lookup;
mod operation;
mod request_rate;
mod resources;
mod search_path;
mod shared_matchers;
mod snapshot;
mod state;

pub(crate) use cancel_keys::CancelTarget;
pub(crate) use ip_map::REFUSED_ADDRESS;
pub(crate) use lookup::Resolution;
pub(crate) use operation::{Connection, Operation, Target};
pub(crate) use resources::Resources;
pub(crate) use snapshot::PolicySnapshot;
pub(crate) use state::Sandbox;

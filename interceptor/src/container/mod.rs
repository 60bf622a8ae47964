//! Container integration: the CDI device of a sandbox, the validation of an OCI bundle, the
//! container's trust stores, and sockets in its network.

mod bundle;
mod cdi;
mod cdi_spec;
mod hook;
mod sockets;
mod trust;

pub use bundle::{Bundle, HostContext};
pub use cdi::{CdiDevice, DEFAULT_STATE_DIRECTORY, remove_cdi_device};
pub use hook::StartingContainer;
pub use sockets::create_sibling_sockets;

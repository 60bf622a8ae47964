//! The current engine opens everything that a released one stored.
//!
//! `v0.1.0/` holds what that release wrote at its default paths. Add a directory for each release
//! that changes a format, and never edit one. In the records, an upper-case string such as
//! `"CGROUP_ID"` replaces each value that is a private key or belongs to one boot of one host.
//! `pins.txt` lists the pin directory, with each symlink's target, and `sandboxes-map.txt` is a
//! hex dump of the `SANDBOXES` map by cgroup id.

mod audit;
mod cdi;
mod fixture;
mod oauth;
mod pins;
#[path = "../containers/podman.rs"]
mod podman;
mod records;

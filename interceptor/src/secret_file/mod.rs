//! Reads secrets from paths that unprivileged users may control.

mod inode;
mod permissions;
mod read;
mod resolve;

pub use inode::Inode;
pub use permissions::{READ, WRITE, is_permitted};
pub use read::{
    MAX_SECRET_BYTES, convert_utf16, parse_single_line, read_bytes, read_inode, read_secret,
};
pub use resolve::{Resolved, resolve};

//! Evaluates a file's mode and POSIX ACL for another user.
//!
//! An access check by the kernel would need `CAP_SETUID`, which the engine doesn't retain.

use std::ffi::CString;
use std::os::unix::fs::MetadataExt;

use nix::unistd::{Gid, User, getgrouplist};

use super::inode::Inode;

/// The read permission bit.
pub const READ: u32 = 4;
/// The write permission bit.
pub const WRITE: u32 = 2;
/// The execute permission bit, which allows lookups in a directory.
pub const SEARCH: u32 = 1;

const ACL_USER: u16 = 0x02;
const ACL_GROUP_OBJ: u16 = 0x04;
const ACL_GROUP: u16 = 0x08;
const ACL_HEADER_LENGTH: usize = 4;
const MAX_XATTR_LENGTH: usize = 64 * 1024;

struct AclEntry {
    tag: u16,
    permissions: u32,
    id: u32,
}

/// Returns whether the user `uid` has all of `permissions` on `inode`, as acl(5) defines it.
pub fn is_permitted(uid: u32, inode: &Inode, permissions: u32) -> bool {
    let metadata = &inode.metadata;
    // An owner can change the mode.
    if metadata.uid() == uid {
        return true;
    }
    let grants = |bits: u32| bits & permissions == permissions;
    // With an ACL, the mode's group bits are its mask.
    let mask = metadata.mode() >> 3;
    let acl = read_acl(inode);
    if let Some(entry) = acl
        .iter()
        .find(|entry| entry.tag == ACL_USER && entry.id == uid)
    {
        return grants(entry.permissions & mask);
    }
    let groups = list_groups(uid);
    let is_member = |gid| groups.contains(&Gid::from_raw(gid));
    let group_entries = acl.iter().filter(|entry| match entry.tag {
        ACL_GROUP_OBJ => is_member(metadata.gid()),
        ACL_GROUP => is_member(entry.id),
        _ => false,
    });
    let mut matching: Vec<_> = group_entries
        .map(|entry| entry.permissions & mask)
        .collect();
    if acl.is_empty() && is_member(metadata.gid()) {
        matching.push(mask);
    }
    if matching.is_empty() {
        return grants(metadata.mode());
    }
    matching.into_iter().any(grants)
}

fn list_groups(uid: u32) -> Vec<Gid> {
    let user = User::from_uid(uid.into()).ok().flatten();
    let groups = user.and_then(|user| getgrouplist(&CString::new(user.name).ok()?, user.gid).ok());
    groups.unwrap_or_default()
}

fn read_acl(inode: &Inode) -> Vec<AclEntry> {
    let mut value = vec![0_u8; MAX_XATTR_LENGTH];
    let length = rustix::fs::getxattr(inode.path(), "system.posix_acl_access", &mut value[..]);
    let entries = value.get(ACL_HEADER_LENGTH..length.unwrap_or(0));
    let parse_entry = |entry: &[u8; 8]| AclEntry {
        tag: u16::from_le_bytes([entry[0], entry[1]]),
        permissions: entry[2].into(),
        id: u32::from_le_bytes([entry[4], entry[5], entry[6], entry[7]]),
    };
    let (entries, _) = entries.unwrap_or_default().as_chunks();
    entries.iter().map(parse_entry).collect()
}

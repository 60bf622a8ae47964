//! Determines whether git tracks a file, from the index format of gitformat-index(5).

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result};

use crate::cli::repository::Repository;
use crate::secret_file;

const MAX_INDEX_BYTES: usize = 1 << 30;
/// The length of an entry's timestamps, device, inode, mode, owner and size.
const STAT_LENGTH: usize = 40;
/// The object id lengths of SHA-1 and SHA-256. The index does not say which it uses.
const OBJECT_ID_LENGTHS: [usize; 2] = [20, 32];
const EXTENDED_FLAG: u16 = 0x4000;
const PATH_LENGTH_MASK: u16 = 0xfff;

/// Returns true if the index of the repository around the canonical path `file` lists it.
pub fn is_tracked(file: &Path) -> Result<bool> {
    let Some(repository) = file.parent().and_then(Repository::find) else {
        return Ok(false);
    };
    let relative_path = file.strip_prefix(&repository.work_tree)?.as_os_str();
    for entry in fs::read_dir(&repository.git_directory)? {
        let entry = entry?;
        // With `core.splitIndex`, most paths are in a shared index.
        if entry.file_name() != "index"
            && !entry.file_name().as_bytes().starts_with(b"sharedindex.")
        {
            continue;
        }
        let index = secret_file::resolve(&entry.path(), secret_file::READ, |_| {})?;
        let index = secret_file::read_bytes(&index.file, MAX_INDEX_BYTES)?;
        let is_listed = (OBJECT_ID_LENGTHS.iter())
            .find_map(|&length| search_index(&index, length, relative_path.as_bytes()))
            .with_context(|| format!("cannot parse the git index {}", entry.path().display()))?;
        if is_listed {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Returns whether `index` lists `expected_path`, or `None` if it is malformed.
fn search_index(index: &[u8], object_id_length: usize, expected_path: &[u8]) -> Option<bool> {
    let (version, rest) = index.strip_prefix(b"DIRC")?.split_first_chunk()?;
    let (entry_count, mut rest) = rest.split_first_chunk()?;
    let is_compressed = u32::from_be_bytes(*version) == 4;
    let mut path = Vec::new();
    for _ in 0..u32::from_be_bytes(*entry_count) {
        let mut offset = STAT_LENGTH + object_id_length;
        let flags = u16::from_be_bytes(*rest.get(offset..)?.first_chunk()?);
        offset += if flags & EXTENDED_FLAG == 0 { 2 } else { 4 };
        if is_compressed {
            let removed_length = parse_varint(rest, &mut offset)?;
            path.truncate(path.len().checked_sub(removed_length)?);
        } else {
            path.clear();
        }
        let end = offset + memchr::memchr(0, rest.get(offset..)?)?;
        path.extend_from_slice(&rest[offset..end]);
        if path.len().min(PATH_LENGTH_MASK.into()) != usize::from(flags & PATH_LENGTH_MASK) {
            return None;
        }
        if path == expected_path {
            return Some(true);
        }
        rest = rest.get((end + 1).next_multiple_of(if is_compressed { 1 } else { 8 })..)?;
    }
    Some(false)
}

/// Parses git's offset encoding at `offset` in `bytes`, and advances `offset`.
fn parse_varint(bytes: &[u8], offset: &mut usize) -> Option<usize> {
    let mut value = 0_usize;
    loop {
        let byte = *bytes.get(*offset)?;
        *offset += 1;
        value |= usize::from(byte & 0x7f);
        if byte & 0x80 == 0 {
            return Some(value);
        }
        value = value.checked_add(1)?.checked_mul(0x80)?;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    proptest! {
        #![proptest_config(Config {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Config::default()
        })]

        #[test]
        fn arbitrary_entries_list_no_path(
            version in 2..=4_u8,
            entries in prop::collection::vec(prop_oneof![Just(0_u8), Just(0xff), any::<u8>()], 0..300),
        ) {
            let index = [b"DIRC", &[0, 0, 0, version, 0, 0, 0, 3][..], &entries].concat();
            prop_assert_ne!(super::search_index(&index, 20, b".env"), Some(true));
        }
    }
}

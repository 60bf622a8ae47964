//! Reads a secret in UTF-8 or UTF-16. No error quotes the content.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, bail, ensure};
use zeroize::Zeroizing;

use super::inode::Inode;
use super::permissions::READ;
use super::resolve::resolve;

/// The maximum size of a secret, including surrounding whitespace.
pub const MAX_SECRET_BYTES: usize = 32 * 1024;

const NOT_TEXT_ERROR: &str = "the secret is not text: save it as UTF-8";

/// Returns the secret at `path`. It blocks, and follows links only as [`resolve`] allows.
pub fn read_secret(path: &Path) -> anyhow::Result<Zeroizing<String>> {
    let read = || read_inode(&resolve(path, READ, |_| {})?.file);
    read().with_context(|| format!("can't use {}", path.display()))
}

/// Returns the secret in `file`. It blocks.
pub fn read_inode(file: &Inode) -> anyhow::Result<Zeroizing<String>> {
    parse_single_line(&read_bytes(file, MAX_SECRET_BYTES)?)
}

/// Returns the content of `file`, or an error if it exceeds `max_bytes`. It blocks.
pub fn read_bytes(file: &Inode, max_bytes: usize) -> anyhow::Result<Zeroizing<Vec<u8>>> {
    // Opening a FIFO would wait for a writer.
    ensure!(file.metadata.is_file(), "the path is not a regular file");
    // Preallocated, because a reallocation would leave a copy of the secret in freed memory.
    let size = file.metadata.len().min(max_bytes as u64) as usize;
    let mut bytes = Zeroizing::new(Vec::with_capacity(size + 1));
    let reader = File::open(file.path())?;
    reader.take(max_bytes as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() <= max_bytes,
        "the file exceeds the limit of {max_bytes} bytes"
    );
    Ok(bytes)
}

/// Returns `bytes` as UTF-8 if they start with a UTF-16 byte order mark, and otherwise unchanged.
pub fn convert_utf16(bytes: &[u8]) -> anyhow::Result<Zeroizing<Vec<u8>>> {
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => decode_utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => decode_utf16(rest, u16::from_be_bytes),
        _ => return Ok(Zeroizing::new(bytes.to_vec())),
    };
    Ok(Zeroizing::new(text.context(NOT_TEXT_ERROR)?.into_bytes()))
}

/// Returns the line in `bytes`, without a byte order mark or surrounding whitespace. Accepts
/// UTF-16, which Windows tools write.
pub fn parse_single_line(bytes: &[u8]) -> anyhow::Result<Zeroizing<String>> {
    ensure!(
        bytes.len() <= MAX_SECRET_BYTES,
        "the secret exceeds the limit of {MAX_SECRET_BYTES} bytes"
    );
    let bytes = convert_utf16(bytes)?;
    let text = str::from_utf8(&bytes).ok().context(NOT_TEXT_ERROR)?;
    match text.trim_start_matches('\u{feff}').trim() {
        "" => bail!("the secret is empty"),
        line if line.contains(['\r', '\n']) => {
            bail!("the secret has more than one line: remove comments and line breaks")
        }
        line => Ok(Zeroizing::new(line.to_owned())),
    }
}

fn decode_utf16(bytes: &[u8], parse_code_unit: fn([u8; 2]) -> u16) -> Option<String> {
    let (pairs, []) = bytes.as_chunks() else {
        return None;
    };
    let characters = char::decode_utf16(pairs.iter().copied().map(parse_code_unit));
    characters.collect::<Result<_, _>>().ok()
}

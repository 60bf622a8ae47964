//! Java key stores. Every Java version reads JKS without a password, unlike PKCS #12.

use rustls::pki_types::CertificateDer;

use super::certificate::compute_sha1;

/// The magic number, and version 2.
const HEADER: [u8; 8] = [0xFE, 0xED, 0xFE, 0xED, 0, 0, 0, 2];
const PASSWORD: &str = "changeit";
const DIGEST_SALT: &[u8] = b"Mighty Aphrodite";
const DIGEST_LENGTH: usize = 20;
const TRUSTED_CERTIFICATE_TAG: u32 = 2;
const CREATION_TIME: u64 = 0;

/// Returns a store that trusts `roots`. Its password for `keytool` is `changeit`.
pub fn encode_store(roots: &[CertificateDer<'_>]) -> Vec<u8> {
    let entries = roots.iter().enumerate();
    let entries = entries.flat_map(|(index, root)| encode_entry(&format!("root-{index}"), root));
    encode_entries(roots.len() as u32, &entries.collect::<Vec<_>>())
}

/// Returns `store` with `root` added. Returns `None` if `store` already contains `root`, is not
/// JKS, or has another password than `changeit`.
pub fn add_root(store: &[u8], root: &CertificateDer<'_>) -> Option<Vec<u8>> {
    let (content, digest) = store.split_last_chunk::<DIGEST_LENGTH>()?;
    let (count, entries) = content.strip_prefix(&HEADER)?.split_first_chunk()?;
    if compute_digest(content) != digest || memchr::memmem::find(entries, root).is_some() {
        return None;
    }
    let count = u32::from_be_bytes(*count).checked_add(1)?;
    let entry = encode_entry(&format!("interceptor-{count}"), root);
    Some(encode_entries(count, &[entries, &entry].concat()))
}

fn encode_entries(count: u32, entries: &[u8]) -> Vec<u8> {
    let mut store = [&HEADER[..], &count.to_be_bytes(), entries].concat();
    store.extend(compute_digest(&store));
    store
}

fn encode_entry(alias: &str, root: &[u8]) -> Vec<u8> {
    let encode_string = |text: &str| [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat();
    [
        &TRUSTED_CERTIFICATE_TAG.to_be_bytes()[..],
        &encode_string(alias),
        &CREATION_TIME.to_be_bytes(),
        &encode_string("X.509"),
        &(root.len() as u32).to_be_bytes(),
        root,
    ]
    .concat()
}

fn compute_digest(content: &[u8]) -> Vec<u8> {
    let password: Vec<u8> = PASSWORD.encode_utf16().flat_map(u16::to_be_bytes).collect();
    let input = [&password, DIGEST_SALT, content].concat();
    compute_sha1(&input).as_ref().to_vec()
}

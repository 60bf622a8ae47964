//! A slow and obvious reading of escapes, to hold the scan against.

use memchr::memmem;
use percent_encoding::percent_decode;

/// Whether a server would see `needle` after up to three decodings, in any order.
pub fn reveals(text: &[u8], needle: &[u8]) -> bool {
    fn within(depth: u8, text: &[u8], needle: &[u8]) -> bool {
        let decodings = || [percent_decode(text).collect(), unescape_json(text)];
        let leads_there = |next: &Vec<u8>| next != text && within(depth - 1, next, needle);
        memmem::find(text, needle).is_some() || (depth > 0 && decodings().iter().any(leads_there))
    }
    within(3, text, needle)
}

/// Reads each escape with serde_json, and leaves a broken one as it is.
fn unescape_json(mut text: &[u8]) -> Vec<u8> {
    let mut plain = Vec::new();
    while let Some(&byte) = text.first() {
        let escape = [2, 6]
            .into_iter()
            .filter(|_| byte == b'\\')
            .find_map(|length| {
                let quoted = [b"\"", text.get(..length)?, b"\""].concat();
                Some((
                    length,
                    serde_json::from_slice::<String>(&quoted).ok()?.into_bytes(),
                ))
            });
        let (length, meaning) = escape.unwrap_or((1, vec![byte]));
        plain.extend(meaning);
        text = &text[length..];
    }
    plain
}

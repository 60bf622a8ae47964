use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE};

use super::*;
use crate::scan::{PatternSet, Scanner, SecretMatcher};

fn scan_chunks(patterns: &PatternSet, chunks: Vec<&[u8]>) -> Option<usize> {
    let mut scanner = Scanner::default();
    chunks
        .into_iter()
        .find_map(|chunk| scanner.push(patterns, chunk))
}

fn pattern_strategy() -> impl Strategy<Value = String> {
    prop_oneof![
        "[A-Za-z0-9_-]{72}",
        "[2-7][0-9a-f]{4}[g-z]{27}",
        "[g-z][A-Za-z0-9+/=:]{11,400}"
    ]
}

proptest! {
    #![proptest_config(create_seeded_config())]

    #[test]
    fn pattern_matches_under_any_escaping_and_chunking(
        texts in prop::collection::vec(pattern_strategy(), 1..10), pattern_index: Index,
        before in noise_strategy(), after in noise_strategy(), layers in layers_strategy(), split_points in split_points_strategy(),
    ) {
        let (patterns, pattern_index) = (PatternSet::new(&texts), pattern_index.index(texts.len()));
        let text = [before, apply_escapes(texts[pattern_index].as_bytes(), &layers), after].concat();
        prop_assert_eq!(patterns.find(&text), Some(pattern_index));
        prop_assert_eq!(scan_chunks(&patterns, split_into_chunks(&text, &split_points)), Some(pattern_index));
    }

    #[test]
    fn near_miss_does_not_match(
        pattern in pattern_strategy(), changed_index: Index,
        before in noise_strategy(), after in noise_strategy(), layers in layers_strategy(), split_points in split_points_strategy(),
    ) {
        let patterns = PatternSet::new([&pattern]);
        let mut near_miss = pattern.into_bytes();
        let changed_index = 5 + changed_index.index(near_miss.len() - 5);
        near_miss[changed_index] = if near_miss[changed_index] == b'Q' { b'R' } else { b'Q' };
        let text = [before, apply_escapes(&near_miss, &layers), after].concat();
        prop_assert_eq!(patterns.find(&text), None);
        prop_assert_eq!(scan_chunks(&patterns, split_into_chunks(&text, &split_points)), None);
    }

    #[test]
    fn secret_matches_inside_base64(before in noise_strategy(), after in noise_strategy(), layers in layers_strategy(), url_safe: bool) {
        let plain = [&before, SECRET.as_bytes(), &after].concat();
        let encoded = if url_safe { URL_SAFE.encode(plain) } else { STANDARD.encode(plain) };
        let matcher = SecretMatcher::new([SECRET.as_bytes()]);
        prop_assert!(matcher.matches_bytes(&apply_escapes(encoded.as_bytes(), &layers[..layers.len().min(2)].to_vec())));
        prop_assert!(!matcher.matches_bytes(STANDARD.encode([before, after].concat()).as_bytes()));
    }
}

#[test]
fn escaped_secret_matches_at_every_offset_between_delimiters() {
    let secrets = [
        SECRET,
        "a passphrase with spaces in all of it",
        "pässwörd-wïth-ümläüts-ïn-äll-öf-ït",
    ];
    for (secret, filler) in secrets.into_iter().flat_map(|it| [(it, 0xff), (it, b' ')]) {
        let patterns = PatternSet::new([secret]);
        let prefix = [filler, b'%', filler, filler].repeat(50);
        for offset in 0..160 {
            for escaped_index in [0, 3, 10, secret.len() - 1] {
                let escaped = apply_escapes(secret.as_bytes(), &vec![(false, 1 << escaped_index)]);
                let text = [&prefix[..offset + 20], &escaped, &[filler; 200]].concat();
                assert_eq!(
                    patterns.find(&text),
                    Some(0),
                    "{secret} {offset} {escaped_index}"
                );
            }
        }
    }
}

#[test]
fn deeply_nested_escape_matches_across_chunks() {
    let patterns = PatternSet::new([SECRET]);
    let (head, tail) = SECRET.split_once('Z').unwrap();
    let encodings = [
        format!("%{}5A", "25".repeat(5000)),
        format!("{}u005a", "\\".repeat(4096)),
        format!("{}%35A", "%3".repeat(20).replacen("%3", "%", 1)),
    ];
    for encoding in encodings {
        let text = format!("{head}{encoding}{tail}");
        for size in [1, 7, 300, text.len()] {
            assert_eq!(
                scan_chunks(&patterns, text.as_bytes().chunks(size).collect()),
                Some(0)
            );
        }
    }
}

#[test]
fn secret_with_special_characters_matches() {
    for secret in [
        "AAAAMLhe%2FAAAAA0%3DuSeid",
        r#"pass"word\with"#,
        "two words, é",
        "short",
    ] {
        let matcher = SecretMatcher::new([secret.as_bytes()]);
        let json = serde_json::to_string(secret).unwrap();
        let url_encoded: String = form_urlencoded::byte_serialize(secret.as_bytes()).collect();
        for reflected in [secret, &json, &url_encoded] {
            let text = format!("{0}{reflected}{0}", " filler ".repeat(30));
            assert!(matcher.matches_bytes(text.as_bytes()), "{reflected}");
        }
        assert!(!matcher.matches_bytes(&secret.as_bytes()[..secret.len() - 1]));
    }
}

#[test]
fn secret_matches_in_header_names_and_values() {
    let matcher = SecretMatcher::new([&b"ghp_Old0000000000000"[..], b"ghp_New1111111111111"]);
    assert!(matcher.matches_headers(&build_headers(&[
        ("a", "b"),
        ("link", "</?t=ghp%5FOld0000000000000>")
    ])));
    assert!(matcher.matches_headers(&build_headers(&[("x-ghp_new1111111111111", "1")])));
    assert!(!matcher.matches_headers(&build_headers(&[("x-token", "ghp_Other00000000000")])));
    assert!(!format!("{matcher:?}").contains("ghp"));
}

#[test]
fn empty_pattern_never_matches() {
    let patterns = PatternSet::new([""]);
    let text = b"\xff%41\xff".repeat(100);
    assert_eq!(patterns.find(&text), None);
    assert_eq!(scan_chunks(&patterns, text.chunks(200).collect()), None);
}

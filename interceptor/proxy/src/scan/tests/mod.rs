mod content_encoding;
mod pattern_set;
mod stream_scanner;

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use http::{HeaderMap, HeaderName};
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;
use zstd_safe::zstd_sys::ZSTD_EndDirective;
use zstd_safe::{InBuffer, OutBuffer};

const SECRET: &str = "ver:1-hint:4711-ETMsDgAAAZ+/k3Yq8Zt0Lw9xRb7Nc2Vd5Hf6Jg==";

fn create_seeded_config() -> ProptestConfig {
    ProptestConfig {
        rng_seed: RngSeed::Fixed(72),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

fn build_headers(pairs: &[(&'static str, &str)]) -> HeaderMap {
    let parse =
        |&(name, value): &(_, &str)| (HeaderName::from_static(name), value.parse().unwrap());
    pairs.iter().map(parse).collect()
}

/// Compresses `parts` as one gzip stream, flushing after each. Returns the output of each flush,
/// and then the trailer.
fn gzip_parts(parts: &[&[u8]]) -> Vec<Vec<u8>> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    let mut wire = Vec::new();
    for part in parts {
        encoder.write_all(part).unwrap();
        encoder.flush().unwrap();
        wire.push(std::mem::take(encoder.get_mut()));
    }
    wire.push(encoder.finish().unwrap());
    wire
}

fn gzip(plain: &[u8]) -> Vec<u8> {
    gzip_parts(&[plain]).concat()
}

/// Like [`gzip_parts`], for one zstd frame with a block for each part.
fn zstd_parts(parts: &[&[u8]]) -> Vec<Vec<u8>> {
    let mut context = zstd_safe::CCtx::create();
    let steps = parts
        .iter()
        .map(|part| (*part, ZSTD_EndDirective::ZSTD_e_flush));
    let compress = |(part, directive): (&[u8], _)| {
        let mut wire = Vec::with_capacity(part.len() + 1024);
        let (mut output, mut input) = (OutBuffer::around(&mut wire), InBuffer::around(part));
        assert_eq!(
            context.compress_stream2(&mut output, &mut input, directive),
            Ok(0)
        );
        wire
    };
    (steps.chain([(&[][..], ZSTD_EndDirective::ZSTD_e_end)]))
        .map(compress)
        .collect()
}

fn zstd(plain: &[u8]) -> Vec<u8> {
    let mut wire = Vec::with_capacity(zstd_safe::compress_bound(plain.len()));
    zstd_safe::compress(&mut wire, plain, 3).unwrap();
    wire
}

/// For each escaping layer: whether it is JSON or percent-encoding, and a bit mask of the bytes
/// that it escapes in addition to the required ones.
type Layers = Vec<(bool, u64)>;

fn layers_strategy() -> impl Strategy<Value = Layers> {
    let bits = prop_oneof![
        Just(0),
        Just(u64::MAX),
        any::<u64>(),
        (0..64).prop_map(|n| 1u64 << n)
    ];
    prop::collection::vec((any::<bool>(), bits), 0..4)
}

fn apply_escapes(text: &[u8], layers: &Layers) -> Vec<u8> {
    layers.iter().fold(text.to_vec(), |text, &(is_json, bits)| {
        let escape =
            |(index, &byte): (usize, &u8)| match (is_json, byte, bits >> (index % 64) & 1 == 1) {
                (true, b'\\' | b'/' | b'"', false) => vec![b'\\', byte],
                (true, _, true) => format!("\\u{byte:04x}").into_bytes(),
                (false, b'%', _) | (false, _, true) => format!("%{byte:02X}").into_bytes(),
                _ => vec![byte],
            };
        text.iter().enumerate().flat_map(escape).collect()
    })
}

/// Generates random bytes, text with many complete and partial escapes, or plain text.
fn noise_strategy() -> impl Strategy<Value = Vec<u8>> {
    let fragments = [
        "%",
        "%4",
        "%25",
        "\\",
        "\\u00",
        "\\u0041",
        "\\n",
        "\\/",
        "a",
        "7",
        "\" ",
        "some words ",
    ];
    let fragments = prop::collection::vec(prop::sample::select(fragments.to_vec()), 0..200);
    prop_oneof![
        prop::collection::vec(any::<u8>(), 0..600),
        fragments.prop_map(|fragments| fragments.concat().into_bytes()),
        (0..600usize).prop_map(|length| vec![b'x'; length]),
    ]
}

fn split_points_strategy() -> impl Strategy<Value = Vec<Index>> {
    prop::collection::vec(any::<Index>(), 0..12)
}

/// Splits `text` at `split_points`. If there are none, splits it into single bytes.
fn split_into_chunks<'a>(text: &'a [u8], split_points: &[Index]) -> Vec<&'a [u8]> {
    if split_points.is_empty() {
        return text.chunks(1).collect();
    }
    let mut boundaries: Vec<_> = split_points
        .iter()
        .map(|point| point.index(text.len() + 1))
        .collect();
    boundaries.extend([0, text.len()]);
    boundaries.sort_unstable();
    boundaries
        .windows(2)
        .map(|pair| &text[pair[0]..pair[1]])
        .collect()
}

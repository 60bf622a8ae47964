//! Runs the `aws` target on seeded random edits of its seeds, so that it needs no fuzzer.

use interceptor_fuzz::TARGETS;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

const SEEDS: [&[u8]; 5] = [
    include_bytes!("../seeds/aws/header.http"),
    include_bytes!("../seeds/aws/presigned.http"),
    include_bytes!("../seeds/aws/signed-chunks.http"),
    include_bytes!("../seeds/aws/signed-trailer.http"),
    include_bytes!("../seeds/aws/unsigned-chunks.http"),
];
/// Delimiters, and text that is significant to a parser.
#[rustfmt::skip]
const INSERTIONS: [&str; 26] = [
    "", " ", "\t", "\r", "\n", "\r\n", ",", ";", ":", "=", "&", "/", "?", "+", "%", "%2F", "%09", "%ff",
    "\u{a0}", "0", "ffffffffffffffff", "$P", "$X", "&x-amz-date=1", "&X-Amz-Signature=1", "a:b\r\n",
];

fn check_request(input: &[u8]) -> bool {
    let (_, check) = TARGETS.into_iter().find(|it| it.0 == "aws").unwrap();
    check(input)
}

#[test]
fn seed_is_signed_again_unless_its_last_signature_is_wrong() {
    for seed in SEEDS {
        let text = str::from_utf8(seed).unwrap();
        assert!(check_request(seed), "{text}");
        let (start, end) = text.rsplit_once("$X").unwrap();
        let changed = [start, &"0".repeat(64), end].concat();
        assert!(!check_request(changed.as_bytes()), "{changed}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(4),
        failure_persistence: None,
        ..ProptestConfig::with_cases(3000)
    })]

    #[test]
    fn edited_request_is_refused_or_signed_correctly(
        seed in select(&SEEDS[..]),
        edits in vec((any::<Index>(), 0..3_usize, select(&INSERTIONS[..])), 1..3),
    ) {
        let mut input = seed.to_vec();
        for (index, removed_bytes, insertion) in edits {
            let start = index.index(input.len() - removed_bytes);
            input.splice(start..start + removed_bytes, insertion.bytes());
        }
        check_request(&input);
    }
}

//! The parsers of a PostgreSQL client's bytes and of a token's URL. Each gets the whole input.
//!
//! The first byte picks the size of the chunks.

use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use interceptor_proxy::policy::PostgresSettings;
use interceptor_proxy::scan::PatternSet;
use interceptor_proxy::service::postgres::{MessageFilter, ScramVerifier, StartupPacket};

/// Short, so that the fuzzer can spell it.
const PLACEHOLDER: &[u8] = b"ph_zq8";

static PATTERNS: LazyLock<Arc<PatternSet>> =
    LazyLock::new(|| PatternSet::new([PLACEHOLDER]).into());
static VERIFIER: LazyLock<ScramVerifier> = LazyLock::new(|| ScramVerifier::new("placeholder"));

pub fn check(input: &[u8]) -> bool {
    let Some((&size, text)) = input.split_first() else {
        return false;
    };
    check_startup(text) | check_scram(text) | check_url(text) | check_filter(text, size)
}

/// The settings that go to the server never name a second login.
fn check_startup(body: &[u8]) -> bool {
    let Ok(StartupPacket::Session(startup)) = StartupPacket::parse(Bytes::copy_from_slice(body))
    else {
        return false;
    };
    for (name, value) in startup.list_settings() {
        assert!(!matches!(name, b"" | b"user" | b"database"));
        assert!(!name.contains(&0) && !value.contains(&0));
        assert!(startup.check_settings().is_err() || !name.eq_ignore_ascii_case(b"role"));
    }
    true
}

/// The server's nonce is random, so no input is a proof.
fn check_scram(text: &[u8]) -> bool {
    let Ok(exchange) = VERIFIER.start_exchange(text, Some(b"hash")) else {
        return false;
    };
    assert!(exchange.finish(text, "postgres").is_err());
    true
}

/// The kit's URL names the same login as the token's.
fn check_url(text: &[u8]) -> bool {
    let settings = PostgresSettings::default();
    let Ok(credential) = settings.parse_token(&String::from_utf8_lossy(text)) else {
        return false;
    };
    let kit_url = credential.target.format_url("placeholder");
    assert!(settings.parse_token(&kit_url).unwrap().target == credential.target);
    true
}

/// The server gets no complete message with the placeholder, and a clean stream unchanged.
fn check_filter(stream: &[u8], size: u8) -> bool {
    let mut filter = MessageFilter::new(PATTERNS.clone());
    let (mut output, mut is_refused) = (Vec::new(), false);
    for chunk in stream.chunks(usize::from(size) + 1) {
        let filtered = filter.filter_chunk(chunk);
        is_refused |= filtered.is_some();
        output.extend_from_slice(filtered.as_ref().map_or(chunk, |it| &it.bytes));
        if filtered.is_some_and(|it| it.fatal_refusal.is_some()) {
            break;
        }
    }
    assert!(is_refused || output == stream);
    let mut rest = &output[..];
    while let Some((&[_, length @ ..], tail)) = rest.split_first_chunk::<5>() {
        let length = u32::from_be_bytes(length).checked_sub(4).unwrap();
        let Some((body, tail)) = tail.split_at_checked(length as usize) else {
            break;
        };
        assert!(memchr::memmem::find(body, PLACEHOLDER).is_none());
        rest = tail;
    }
    is_refused
}

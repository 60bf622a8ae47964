use std::sync::Arc;

use bytes::BytesMut;
use postgres_protocol::authentication::sasl::{ChannelBinding, ScramSha256};
use postgres_protocol::message::frontend;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::parameters::check_parameter;
use super::*;
use crate::base::refusal::{Reason, Refusal};
use crate::scan::PatternSet;

const PLACEHOLDER: &str =
    "placeholder_0123456789abcdefghijklmnopqrstuvwxyz0123456789abcdefghijklmn";

fn encode_message(message_type: u8, body: &[u8]) -> Vec<u8> {
    let length = (body.len() as u32 + 4).to_be_bytes();
    [&[message_type][..], &length, body].concat()
}

/// Returns what the server gets of `stream`, and whether the session has ended.
fn filter_stream(stream: &[u8], chunk_size: usize) -> (Vec<u8>, bool) {
    let mut filter = MessageFilter::new(Arc::new(PatternSet::new([PLACEHOLDER])));
    let mut output = Vec::new();
    for chunk in stream.chunks(chunk_size) {
        let filtered = filter.filter_chunk(chunk);
        output.extend_from_slice(filtered.as_ref().map_or(chunk, |it| &it.bytes));
        if filtered.is_some_and(|it| it.fatal_refusal.is_some()) {
            return (output, true);
        }
    }
    (output, false)
}

/// Runs an exchange with a client that has `password` and `binding`.
fn run_scram(
    (mechanism, binding): (&str, ChannelBinding),
    password: &str,
    certificate_hash: Option<&[u8]>,
) -> Result<(), Refusal> {
    let (mut client, mut first) = (
        ScramSha256::new(password.as_bytes(), binding),
        BytesMut::new(),
    );
    frontend::sasl_initial_response(mechanism, client.message(), &mut first).unwrap();
    let verifier = ScramVerifier::new(PLACEHOLDER);
    let exchange = verifier.start_exchange(&first[5..], certificate_hash)?;
    client.update(exchange.challenge().as_bytes()).unwrap();
    let signature = exchange.finish(client.message(), "postgres")?;
    client.finish(signature.as_bytes()).unwrap();
    Ok(())
}

#[test]
fn server_is_idle_only_after_answering_each_message() {
    for (message_types, ready_count, expected) in [
        ("", 0, true),
        ("Q", 0, false),
        ("QX", 1, true),
        ("QQ", 1, false),
        ("Qddc", 1, true),
        ("PBES", 1, true),
        ("PBESBES", 1, false),
        ("QPBEHX", 1, false),
    ] {
        let mut filter = MessageFilter::new(Arc::new(PatternSet::new([PLACEHOLDER])));
        let messages = message_types.bytes().map(|it| encode_message(it, b"QSE"));
        for chunk in Vec::from_iter(messages).concat().chunks(5) {
            assert!(filter.filter_chunk(chunk).is_none());
        }
        let is_answered = filter.is_answered_by(ready_count);
        assert_eq!(is_answered, expected, "{message_types}");
    }
}

#[test]
fn scram_checks_password_and_channel_binding() {
    let bind = |hash: &[u8]| {
        let binding = ChannelBinding::tls_server_end_point(hash.into());
        ("SCRAM-SHA-256-PLUS", binding)
    };
    let unrequested = || ("SCRAM-SHA-256", ChannelBinding::unrequested());
    let (leaf, malformed) = (Some(&b"leaf"[..]), Err(Reason::MalformedRequest));
    for (client, password, hash, expected) in [
        (bind(b"leaf"), PLACEHOLDER, leaf, Ok(())),
        (unrequested(), PLACEHOLDER, None, Ok(())),
        (bind(b"leaf"), "guess", leaf, Err(Reason::ForeignCredential)),
        (bind(b"other"), PLACEHOLDER, leaf, malformed),
        (bind(b"leaf"), PLACEHOLDER, None, malformed),
        (unrequested(), PLACEHOLDER, leaf, malformed),
    ] {
        let result = run_scram(client, password, hash);
        assert_eq!(result.map_err(|refusal| refusal.reason), expected);
    }
}

#[test]
fn options_accept_only_listed_settings() {
    for options in ["", " -c  TimeZone=UTC\t--work-mem=1MB", r"-capp.a=b\ c\\"] {
        assert_eq!(check_parameter(b"options", options.as_bytes()), Ok(()));
    }
    for options in [
        "endpoint=other",
        "--cluster=other",
        "-c reference=other",
        "-c ROLE=admin",
        "--session-authorization=admin",
        r"-c jit=on\ endpoint=other",
        "-c jit=on&reference%3Dother",
        r"-c jit=on\",
        "-c",
        "-d 5",
    ] {
        let result = check_parameter(b"options", options.as_bytes());
        assert!(result.is_err(), "{options}");
    }
    for name in ["role", "USER", "dbname", "replication", "a.b c"] {
        assert!(check_parameter(name.as_bytes(), b"1").is_err(), "{name}");
    }
}

#[test]
fn filter_ends_session_at_invalid_length() {
    let valid = encode_message(b'S', b"");
    let stream = [&valid[..], b"Q\0\0\0\x03", &valid].concat();
    assert_eq!(filter_stream(&stream, stream.len()), (valid, true));
}

proptest! {
    #![proptest_config(Config {
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn filter_changes_only_message_with_placeholder(
        messages in vec((any::<u8>(), vec(any::<u8>(), 0..40)), 1..6),
        padding in 0..200_usize,
        chunk_size in 1..400_usize,
    ) {
        let clean = Vec::from_iter(messages.iter().flat_map(|(it, body)| encode_message(*it, body)));
        prop_assert_eq!(filter_stream(&clean, chunk_size), (clean.clone(), false));

        let sql = format!(" {PLACEHOLDER}{}\0", " ".repeat(padding));
        let refused = encode_message(b'Q', sql.as_bytes());
        let stream = [&clean[..], &refused, &clean].concat();
        let (output, has_ended) = filter_stream(&stream, chunk_size);
        let rest = output.strip_prefix(&clean[..]).unwrap();
        let last_placeholder_index = clean.len() + 5 + PLACEHOLDER.len();
        prop_assert_eq!(has_ended, clean.len() / chunk_size != last_placeholder_index / chunk_size);
        if has_ended {
            prop_assert!(refused[..5 + PLACEHOLDER.len()].starts_with(rest));
        } else {
            let substitute = rest.strip_suffix(&clean[..]).unwrap();
            prop_assert_eq!(substitute, encode_message(b'Q', &substitute[5..]));
            prop_assert!(substitute[5..].starts_with(b"'interceptor refused"));
        }
    }

    #[test]
    fn startup_parser_reads_what_client_library_writes(
        user in "[^\0]{1,8}",
        settings in vec(("[a-c.]{1,4}", "[^\0]{0,4}"), 0..4),
        truncated_bytes in 1..8_usize,
    ) {
        let pairs = || settings.iter().map(|(name, value)| (&**name, &**value));
        let mut packet = BytesMut::new();
        frontend::startup_message(pairs().chain([("user", &*user)]), &mut packet).unwrap();
        let body = packet.freeze().slice(4..);
        let Ok(StartupPacket::Session(startup)) = StartupPacket::parse(body.clone()) else {
            panic!("{body:?}");
        };
        prop_assert_eq!([startup.user(), startup.database()], [user.as_bytes(); 2]);
        let expected = pairs().map(|(name, value)| (name.as_bytes(), value.as_bytes()));
        prop_assert!(startup.list_settings().eq(expected));
        if truncated_bytes <= user.len() {
            prop_assert!(StartupPacket::parse(body.slice(..body.len() - truncated_bytes)).is_err());
        }
    }
}

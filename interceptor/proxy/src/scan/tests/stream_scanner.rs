use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use tungstenite::protocol::frame::Frame;
use tungstenite::protocol::frame::coding::{Data, OpCode};

use super::*;
use crate::scan::{
    ContentEncoding, Decoder, Framing, ScanError, ScanProgress, SecretMatcher, StreamScanner,
};

const GZIP: &[(&str, &str)] = &[("content-encoding", "gzip")];
const GRPC: &[(&str, &str)] = &[
    ("content-type", "application/grpc+proto"),
    ("grpc-encoding", "gzip"),
];

struct ScanFixture {
    matcher: SecretMatcher,
    scanner: StreamScanner,
    released: Vec<u8>,
    pause_count: usize,
}

impl ScanFixture {
    fn new(secret: &str, framing: Framing) -> Self {
        let matcher = SecretMatcher::new([secret.as_bytes()]);
        let scanner = StreamScanner::new(framing, matcher.hold_back());
        Self {
            matcher,
            scanner,
            released: Vec::new(),
            pause_count: 0,
        }
    }

    fn for_body(headers: &[(&'static str, &str)]) -> Self {
        Self::new(
            SECRET,
            Framing::from_headers(&build_headers(headers)).unwrap(),
        )
    }

    fn push(&mut self, chunk: &[u8], is_last: bool) -> Result<(), ScanError> {
        self.scanner.push(Bytes::copy_from_slice(chunk), is_last);
        while self.scanner.scan(self.matcher.patterns())? == ScanProgress::Paused {
            self.pause_count += 1;
        }
        self.released
            .extend(std::iter::from_fn(|| self.scanner.pop()).flatten());
        Ok(())
    }

    fn push_all(&mut self, chunks: Vec<&[u8]>) -> Result<(), ScanError> {
        chunks
            .into_iter()
            .try_for_each(|chunk| self.push(chunk, false))
    }

    fn decompress_released(&self) -> Vec<u8> {
        let (mut decoder, mut wire) = (Decoder::new(ContentEncoding::GZIP), &self.released[..]);
        let mut plain = Vec::new();
        while let output @ [_, ..] = decoder.feed(&mut wire).unwrap() {
            plain.extend(output);
        }
        plain
    }
}

fn encode_envelope(message: &[u8], compress: bool) -> Vec<u8> {
    let payload = if compress {
        gzip(message)
    } else {
        message.to_vec()
    };
    [
        &[compress.into()][..],
        &(payload.len() as u32).to_be_bytes(),
        &payload,
    ]
    .concat()
}

fn encode_frame(mut frame: Frame, mask: Option<[u8; 4]>) -> Vec<u8> {
    frame.header_mut().mask = mask;
    let mut wire = Vec::new();
    frame.format(&mut wire).unwrap();
    wire
}

/// Encodes `parts` as the fragments of one WebSocket message, with a ping between them.
fn encode_fragments(parts: &[&[u8]], mask: Option<[u8; 4]>) -> Vec<u8> {
    let frame = |(index, part): (usize, &&[u8])| {
        let kind = if index == 0 {
            Data::Binary
        } else {
            Data::Continue
        };
        let frame = Frame::message(part.to_vec(), OpCode::Data(kind), index + 1 == parts.len());
        encode_frame(frame, mask)
    };
    let frames: Vec<_> = parts.iter().enumerate().map(frame).collect();
    frames.join(&encode_frame(Frame::ping(&b"are you there"[..]), mask)[..])
}

proptest! {
    #![proptest_config(create_seeded_config())]

    #[test]
    fn body_without_secret_is_forwarded_unchanged(text in noise_strategy(), repeat_count in 1..40usize, split_points in split_points_strategy()) {
        let text = text.repeat(if split_points.is_empty() { 1 } else { repeat_count });
        for (headers, wire) in [(&[][..], text.clone()), (GZIP, gzip(&text))] {
            let mut fixture = ScanFixture::for_body(headers);
            prop_assert_eq!(fixture.push_all(split_into_chunks(&wire, &split_points)), Ok(()));
            prop_assert_eq!(fixture.push(b"", true), Ok(()));
            prop_assert!(fixture.released == wire);
        }
    }

    #[test]
    fn secret_prefix_is_never_released(before in noise_strategy(), layers in layers_strategy(), split_points in split_points_strategy()) {
        let reflected = apply_escapes(SECRET.as_bytes(), &layers);
        prop_assume!(reflected.len() < 8192);
        let text = [&before[..], &reflected, b"\"}"].concat();

        let mut fixture = ScanFixture::for_body(&[]);
        prop_assert_eq!(fixture.push_all(split_into_chunks(&text, &split_points)), Err(ScanError::Match));
        prop_assert!(before.starts_with(&fixture.released));

        let mut fixture = ScanFixture::for_body(GZIP);
        prop_assert_eq!(fixture.push_all(split_into_chunks(&gzip(&text), &split_points)), Err(ScanError::Match));
        prop_assert!(before.starts_with(&fixture.decompress_released()));
    }

    #[test]
    fn guard_withholds_secret_in_wrapped_base64(
        before in noise_strategy(), after in noise_strategy(), split_points in split_points_strategy(),
        width in prop::sample::select(vec![60, 64, 76]),
        separator in prop::sample::select(vec!["\n", "\r\n", "\n    ", r"\n", r"\r\n", r"\\n", "%0D%0A"]),
        escapes_slashes: bool,
    ) {
        let wrap = |secret: &str| {
            let encoded = STANDARD.encode([&before, secret.as_bytes(), &after].concat());
            let lines: Vec<_> = encoded.as_bytes().chunks(width).collect();
            let text = String::from_utf8(lines.join(separator.as_bytes())).unwrap();
            let is_json = escapes_slashes && separator.starts_with('\\');
            if is_json { text.replace('/', r"\/") } else { text }
        };
        let (reflected, near_miss) = (wrap(SECRET), wrap(&SECRET.replace("k3Y", "k4Y")));
        let mut fixture = ScanFixture::for_body(&[]);
        prop_assert!(fixture.matcher.matches_bytes(reflected.as_bytes()));
        prop_assert_eq!(fixture.push_all(split_into_chunks(reflected.as_bytes(), &split_points)), Err(ScanError::Match));
        let other = wrap(&"#".repeat(SECRET.len()));
        prop_assert!(other.as_bytes().starts_with(&fixture.released));
        prop_assert_eq!(ScanFixture::for_body(&[]).push_all(split_into_chunks(near_miss.as_bytes(), &split_points)), Ok(()));
    }

    #[test]
    fn guard_withholds_secret_in_hex(
        before in noise_strategy(), after in noise_strategy(), split_points in split_points_strategy(), is_uppercase: bool,
        (width, separator) in prop::sample::select(vec![(2, ""), (2, " "), (60, "\n")]),
    ) {
        let encode = |secret: &str| {
            let plain = [&before, secret.as_bytes(), &after].concat();
            let hex: String = plain.iter().map(|byte| format!("{byte:02x}")).collect();
            let hex = if is_uppercase { hex.to_uppercase() } else { hex };
            let groups: Vec<_> = hex.as_bytes().chunks(width).collect();
            [&b"<Bytes>"[..], &groups.join(separator.as_bytes()), b"</Bytes>"].concat()
        };
        let (reflected, near_miss) = (encode(SECRET), encode(&SECRET.replace("k3Y", "k4Y")));
        let mut fixture = ScanFixture::for_body(&[]);
        prop_assert!(fixture.matcher.matches_bytes(&reflected));
        prop_assert_eq!(fixture.push_all(split_into_chunks(&reflected, &split_points)), Err(ScanError::Match));
        prop_assert!(encode(&"#".repeat(SECRET.len())).starts_with(&fixture.released));
        prop_assert_eq!(ScanFixture::for_body(&[]).push_all(split_into_chunks(&near_miss, &split_points)), Ok(()));
    }

    #[test]
    fn complete_message_is_released(
        text in noise_strategy(), compress: bool, mask: Option<[u8; 4]>, parts in split_points_strategy(), split_points in split_points_strategy(),
    ) {
        let text = [&text[..], b"ends-like-a-token"].concat();
        for (mut fixture, wire) in [
            (ScanFixture::for_body(GRPC), encode_envelope(&text, compress)),
            (ScanFixture::new(SECRET, Framing::websocket()), encode_fragments(&split_into_chunks(&text, &parts), mask)),
        ] {
            for count in 1..=2 {
                prop_assert_eq!(fixture.push_all(split_into_chunks(&wire, &split_points)), Ok(()));
                prop_assert!(fixture.released == wire.repeat(count));
            }
        }
    }

    #[test]
    fn secret_in_message_is_detected(
        before in noise_strategy(), compress: bool, mask: Option<[u8; 4]>, split in 1..SECRET.len(), split_points in split_points_strategy(),
    ) {
        let text = [&before[..], SECRET.as_bytes()].concat();
        let wire = [encode_envelope(b"", false), encode_envelope(&text, compress)].concat();
        prop_assert_eq!(ScanFixture::for_body(GRPC).push_all(split_into_chunks(&wire, &split_points)), Err(ScanError::Match));

        let (first, second) = text.split_at(before.len() + split);
        let wire = encode_fragments(&[first, second], mask);
        let mut fixture = ScanFixture::new(SECRET, Framing::websocket());
        prop_assert_eq!(fixture.push_all(split_into_chunks(&wire, &split_points)), Err(ScanError::Match));
        prop_assert!(fixture.released.len() <= encode_fragments(&[first], mask).len() - split);
    }
}

#[test]
fn withheld_length_is_independent_of_secret() {
    for secret in [SECRET, "ver:2-other", &"z".repeat(1200)] {
        let mut fixture =
            ScanFixture::new(secret, Framing::from_headers(&build_headers(&[])).unwrap());
        fixture.push(b"token: ver:1-hint", false).unwrap();
        assert_eq!(fixture.released, b"token: ");
        fixture.push(&[b'a'; 20_000], false).unwrap();
        assert_eq!(fixture.scanner.buffered_len(), 8192);
    }
}

#[test]
fn secret_with_delimiters_is_withheld() {
    let mut fixture = ScanFixture::new(
        "one, \"two\" three",
        Framing::from_headers(&build_headers(&[])).unwrap(),
    );
    fixture.push(b"line\none, \"two\" ", false).unwrap();
    assert_eq!(fixture.released, b"line\n");
}

#[test]
fn complete_event_is_released_immediately() {
    let mut fixture = ScanFixture::for_body(&[]);
    fixture.push(b"data: one\n\n", false).unwrap();
    assert_eq!(fixture.scanner.buffered_len(), 0);

    let mut fixture = ScanFixture::for_body(GZIP);
    let wire = gzip_parts(&[b"data: one\n\n", b"data: two\n\n", b"data: thr"]);
    fixture.push(&wire[0], false).unwrap();
    assert_eq!(fixture.released, wire[0]);
    fixture.push(&wire[1..3].concat(), false).unwrap();
    let released = fixture.decompress_released();
    assert!(released.starts_with(b"data: one\n\ndata: two\n\n") && !released.ends_with(b"thr"));
}

#[test]
fn guard_releases_ordinary_lines_at_once() {
    let digest = "0f".repeat(32);
    for line in [
        format!("data: {digest}\n\n"),
        format!("sha256:{digest}\n"),
        "added ".into(),
    ] {
        let mut fixture = ScanFixture::for_body(&[]);
        fixture.push(line.as_bytes(), false).unwrap();
        assert_eq!(fixture.released, line.as_bytes());
    }
}

#[test]
fn scanner_yields_on_decompression_bomb() {
    let wire = gzip(&vec![0; 16 << 20]);
    let mut fixture = ScanFixture::for_body(GZIP);
    fixture.push(&wire, true).unwrap();
    assert!(fixture.pause_count >= 30);
    assert_eq!(fixture.released, wire);
}

#[test]
fn excessive_padding_is_rejected() {
    let mut fixture = ScanFixture::for_body(GZIP);
    fixture.push(&gzip_parts(&[b"token"])[0], false).unwrap();
    let empty_blocks = b"\0\0\0\xff\xff".repeat(10_000);
    let outcome = fixture.push_all(vec![&empty_blocks; 30]);
    assert!(matches!(outcome, Err(ScanError::Decode(_))));
}

#[test]
fn undecodable_message_is_rejected() {
    let snappy = [
        ("content-type", "application/grpc"),
        ("grpc-encoding", "snappy"),
    ];
    assert_eq!(
        ScanFixture::for_body(&snappy).push(&encode_envelope(b"plain", false), true),
        Ok(())
    );
    let mut deflated = Frame::message(&b"x"[..], OpCode::Data(Data::Text), true);
    deflated.header_mut().rsv1 = true;
    for (mut fixture, wire) in [
        (
            ScanFixture::for_body(&snappy),
            encode_envelope(b"packed", true),
        ),
        (
            ScanFixture::for_body(GRPC),
            encode_envelope(b"cut short", false)[..8].to_vec(),
        ),
        (
            ScanFixture::new(SECRET, Framing::websocket()),
            encode_frame(deflated, None),
        ),
    ] {
        assert!(matches!(
            fixture.push(&wire, true),
            Err(ScanError::Decode(_))
        ));
    }
}

#[test]
fn secret_in_control_frame_is_detected() {
    let wire = encode_frame(Frame::pong(SECRET), None);
    let mut fixture = ScanFixture::new(SECRET, Framing::websocket());
    assert_eq!(
        fixture.push_all(wire.chunks(1).collect()),
        Err(ScanError::Match)
    );
    assert!(fixture.released.len() <= 2);
}

#[test]
fn zstd_block_is_withheld_until_it_is_decoded() {
    let event = "data: a harmless event\n\n".repeat(20);
    let reflection = format!("{event} {SECRET} {event}");
    let parts = zstd_parts(&[event.as_bytes(), reflection.as_bytes()]);
    for chunk_length in 1..parts[1].len() {
        let mut fixture = ScanFixture::for_body(&[("content-encoding", "zstd")]);
        fixture
            .push_all(parts[0].chunks(chunk_length).collect())
            .unwrap();
        assert_eq!(fixture.released, parts[0]);
        let result = fixture.push_all(parts[1].chunks(chunk_length).collect());
        assert_eq!(result, Err(ScanError::Match));
        assert_eq!(fixture.released, parts[0]);
    }
}

#[test]
fn stacked_encoding_pauses_while_it_has_no_output() {
    let empty_members = gzip(b"").repeat(5000);
    let mut fixture = ScanFixture::for_body(&[("content-encoding", "gzip, zstd")]);
    fixture.push(&zstd(&empty_members), true).unwrap();
    assert!(fixture.pause_count >= empty_members.len() / 2048);
}

#[test]
fn range_of_gzip_body_is_scanned_only_from_byte_0() {
    let create_headers = |range| [("content-encoding", "gzip"), ("content-range", range)];
    for (text, expected) in [("harmless", Ok(())), (SECRET, Err(ScanError::Match))] {
        let prefix = &gzip_parts(&[text.as_bytes()])[0];
        let mut fixture = ScanFixture::for_body(&create_headers("bytes 0-99/1000"));
        assert_eq!(fixture.push(prefix, true), expected);
    }
    assert!(Framing::from_headers(&build_headers(&create_headers("bytes 1-99/1000"))).is_err());
}

#[test]
fn each_empty_zstd_frame_pauses_the_scan() {
    let frames = b"\x28\xb5\x2f\xfd\x00\x68\x01\x00\x00".repeat(100);
    let mut fixture = ScanFixture::for_body(&[("content-encoding", "zstd")]);
    fixture.push(&frames, true).unwrap();
    assert!(fixture.pause_count >= 100);
    assert_eq!(fixture.released, frames);
}

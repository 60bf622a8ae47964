use flate2::write::DeflateEncoder;

use super::*;
use crate::scan::Compression::{Brotli, Gzip, Zstd};
use crate::scan::{ContentEncoding, DecodeError, Decoder, UnsupportedEncoding};

const ZSTD: ContentEncoding = ContentEncoding::Single(Zstd);

fn decode_chunks(encoding: ContentEncoding, chunks: Vec<&[u8]>) -> Result<Vec<u8>, DecodeError> {
    let mut decoder = Decoder::new(encoding);
    let mut plain = Vec::new();
    for mut chunk in chunks {
        loop {
            let output = decoder.feed(&mut chunk)?;
            assert!(output.len() <= 32 * 1024);
            plain.extend(output);
            if output.is_empty() && decoder.is_drained() {
                break;
            }
        }
        assert!(chunk.is_empty());
    }
    decoder.finish().map(|()| plain)
}

proptest! {
    #![proptest_config(create_seeded_config())]

    #[test]
    fn decoder_round_trips(text in noise_strategy(), repeat_count in 1..300usize, split_points in split_points_strategy()) {
        let plain = text.repeat(if split_points.is_empty() { 1 } else { repeat_count });
        let mut raw_deflate = DeflateEncoder::new(Vec::new(), Compression::default());
        raw_deflate.write_all(&plain).unwrap();
        let (first, second) = plain.split_at(plain.len() / 2);
        for (encoding, wire) in [
            (ContentEncoding::Identity, plain.clone()),
            (ContentEncoding::GZIP, ContentEncoding::GZIP.encode(&plain).unwrap()),
            (ContentEncoding::GZIP, [gzip(first), gzip(second)].concat()),
            (ContentEncoding::DEFLATE, ContentEncoding::DEFLATE.encode(&plain).unwrap()),
            (ContentEncoding::DEFLATE, raw_deflate.finish().unwrap()),
            (ZSTD, [zstd(first), zstd(second)].concat()),
            (ZSTD, zstd_parts(&[first, second]).concat()),
            (ContentEncoding::Stacked { inner: Gzip, outer: Gzip }, gzip(&gzip(&plain))),
            (ContentEncoding::Stacked { inner: Gzip, outer: Zstd }, zstd(&gzip(&plain))),
        ] {
            prop_assert!(decode_chunks(encoding, split_into_chunks(&wire, &split_points)) == Ok(plain.clone()));
        }
    }
}

#[test]
fn decoder_rejects_truncated_or_trailing_data() {
    for (encoding, wire) in [
        (ContentEncoding::GZIP, gzip(b"hello")),
        (
            ContentEncoding::DEFLATE,
            ContentEncoding::DEFLATE.encode(b"hello").unwrap(),
        ),
        (ZSTD, zstd(b"hello")),
        // The output of `printf hello | brotli`, which declares a window of 16 MiB.
        (
            ContentEncoding::Single(Brotli),
            b"\x0f\x02\x80hello\x03".to_vec(),
        ),
        (
            ContentEncoding::Stacked {
                inner: Gzip,
                outer: Zstd,
            },
            zstd(&gzip(b"hello")),
        ),
    ] {
        assert_eq!(
            decode_chunks(encoding, wire.chunks(1).collect()),
            Ok(b"hello".to_vec())
        );
        assert!(decode_chunks(encoding, vec![&wire[..wire.len() - 1]]).is_err());
        assert!(decode_chunks(encoding, vec![&wire, b"j"]).is_err());
        assert!(decode_chunks(encoding, vec![b"plain text"]).is_err());
        assert_eq!(decode_chunks(encoding, vec![b""]), Ok(Vec::new()));
    }
}

#[test]
fn encoding_is_parsed_from_headers() {
    let parse_headers = |pairs: &[_]| ContentEncoding::from_headers(&build_headers(pairs));
    assert_eq!(
        parse_headers(&[("transfer-encoding", "Chunked")]),
        Ok(ContentEncoding::Identity)
    );
    assert_eq!(
        parse_headers(&[("content-encoding", "identity, GZIP")]),
        Ok(ContentEncoding::GZIP)
    );
    assert_eq!(
        parse_headers(&[("content-encoding", "br"), ("content-encoding", "zstd")]),
        Ok(ContentEncoding::Stacked {
            inner: Brotli,
            outer: Zstd
        })
    );
    for (name, value, expected_error) in [
        ("content-encoding", "snappy", UnsupportedEncoding::Unknown),
        (
            "content-encoding",
            "gzip, gzip, gzip",
            UnsupportedEncoding::Stack,
        ),
        ("content-encoding", "zstd, gzip", UnsupportedEncoding::Stack),
        (
            "transfer-encoding",
            "gzip, chunked",
            UnsupportedEncoding::Transfer,
        ),
    ] {
        assert_eq!(parse_headers(&[(name, value)]), Err(expected_error));
    }
}

#[test]
fn accept_encoding_filter_removes_only_unsupported() {
    for (field, accepted, expected) in [
        ("accept-encoding", "gzip,deflate", "gzip,deflate"),
        (
            "accept-encoding",
            "br, gzip ;q=0.5, zstd, *",
            "gzip ;q=0.5, zstd",
        ),
        ("accept-encoding", "br", "identity"),
        (
            "grpc-accept-encoding",
            "identity,snappy,gzip",
            "identity, gzip",
        ),
    ] {
        let mut headers = build_headers(&[(field, accepted)]);
        ContentEncoding::filter_accept_encoding(&mut headers);
        assert_eq!(headers, build_headers(&[(field, expected)]));
    }
}

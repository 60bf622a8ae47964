use interceptor_proxy::base::json_stream::Step::{Item, Key};
use interceptor_proxy::base::json_stream::*;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value as Json, json};

const PATHS: &[&[Step<'static>]] = &[
    &[Key("a")],
    &[Key("a"), Item, Key("b")],
    &[Key("b"), Key("a")],
];

/// Returns the path index, the text as written and the value of each reported value.
fn read_values(text: &str, chunk_size: usize) -> Vec<(usize, &str, Value)> {
    let (mut reader, mut values) = (PathReader::new(PATHS), Vec::new());
    for chunk_size in text.as_bytes().chunks(chunk_size) {
        let pushed = reader.push(chunk_size, |event| {
            if let Event::End {
                path_index,
                range,
                value,
            } = event
            {
                values.push((
                    path_index,
                    &text[range.start as usize..range.end as usize],
                    value,
                ));
            }
        });
        pushed.unwrap();
    }
    values
}

fn select_values<'j>(document: &'j Json, path: &[Step<'_>]) -> Vec<&'j Json> {
    let children: Vec<_> = match path.first() {
        None => return vec![document],
        Some(Item) => document.as_array().into_iter().flatten().collect(),
        Some(Key(key) | Step::KeyIgnoringCase(key)) => document.get(key).into_iter().collect(),
    };
    children
        .into_iter()
        .flat_map(|child| select_values(child, &path[1..]))
        .collect()
}

fn generate_document() -> impl Strategy<Value = Json> {
    let scalar = prop_oneof![
        Just(Json::Null),
        (-99..99).prop_map(Json::from),
        r#"[ab"\\\[\]{}:,é\n]{0,6}"#.prop_map(Json::from),
    ];
    scalar.prop_recursive(5, 64, 4, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..4).prop_map(Json::from),
            prop::collection::vec((r#"a|b|["\\]"#, inner), 0..4).prop_map(Json::from_iter),
        ]
    })
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() })]

    #[test]
    fn reader_agrees_with_serde_json(a in generate_document(), b in generate_document(), chunk_size in 1..40usize) {
        let document = json!({ "b": b, "a": [a, { "b": b }] });
        for text in [document.to_string(), format!("{document:#}")] {
            let values = read_values(&text, chunk_size);
            for (index, path) in PATHS.iter().enumerate() {
                let mut actual = Vec::new();
                for (_, written, value) in values.iter().filter(|found| found.0 == index) {
                    let parsed: Json = serde_json::from_str(written).unwrap();
                    let expected = parsed.as_str().map_or(Value::NotString, |text| Value::String(text.into()));
                    prop_assert_eq!(value, &expected);
                    actual.push(parsed);
                }
                prop_assert_eq!(Vec::from_iter(&actual), select_values(&document, path));
            }
        }
    }

    #[test]
    fn reader_never_panics(text in r#"[ab"\\\[\]{}:, 1]{0,40}"#) {
        PathReader::new(PATHS).push(text.as_bytes(), drop).ok();
    }
}

#[test]
fn reader_marks_string_over_limit() {
    for (length, is_readable) in [(MAX_STRING_BYTES, true), (MAX_STRING_BYTES + 1, false)] {
        let text = json!({ "a": "x".repeat(length) }).to_string();
        let (_, written, value) = read_values(&text, 1000).remove(0);
        assert_eq!(written.len(), length + 2);
        assert_eq!(value != Value::UnreadableString, is_readable);
    }
}

#[test]
fn reader_reports_offset_of_syntax_error() {
    let pushed = PathReader::new(PATHS).push(br#"{"a" 1}"#, drop);
    assert_eq!(pushed, Err(SyntaxError { offset: 5 }));
}

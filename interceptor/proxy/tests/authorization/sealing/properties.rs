//! Properties of sealing, for any response and any split into chunks.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn generate_json() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<i32>().prop_map(Value::from),
        "[a-z\"\\\\{}\\[\\],:é]{0,12}".prop_map(Value::from),
    ];
    leaf.prop_recursive(3, 16, 4, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
            prop::collection::vec(("id|key|session|[a-z\"]{0,3}", inner), 0..4)
                .prop_map(|members| Value::Object(members.into_iter().collect())),
        ]
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 300,
        rng_seed: RngSeed::Fixed(11),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn sealed_value_never_reaches_client(
        secret in "Zq[A-Za-z0-9]{18}[ -~]{0,20}",
        scheme in "(Bearer |token )?",
        key in r"id|ID|\\u0069d",
        space in "[ \n\t]{0,2}",
        padding in generate_json(),
        request_body in "[ -~]{0,60}",
        status in prop::sample::select(vec![200, 201, 302, 401]),
        chunk_size in 1..200usize,
        kept_percent in prop_oneof![Just(100), 0..100usize],
    ) {
        let api = create_api(LOGIN_RULE);
        let value = Value::from(format!("{scheme}{secret}"));
        let member = format!("\"{key}\"{space}:{space}{value}");
        let body = format!(
            "{space}{{\"a\":{padding},\"session\":{{{member},\"b\":{padding},{member}}},\
             \"list\":[{{\"key\":{value}}},[{padding}],{{\"key\":{value}}}]}}"
        );
        let length = body.floor_char_boundary(body.len() * kept_percent / 100);
        let cookie = format!("sid{}={}; Secure", space.replace('\n', " "), &secret[..20]);
        let headers = [("content-type", "application/json"), ("x-session", &secret), ("set-cookie", &cookie)];
        let reply = Reply::new(status, &headers, &body[..length]);
        let request = post("/login", &[BEARER], &request_body);
        let (sealed, refusal) = seal_in_chunks(&api, &request, &reply, chunk_size);
        prop_assert!(!format!("{sealed:?}").contains(&secret[..8]), "{sealed:?}");
        if kept_percent == 100 {
            prop_assert_eq!(refusal, None);
            let document: Value = serde_json::from_str(&sealed.body).unwrap();
            prop_assert_eq!(&document["a"], &padding);
            let handle = sealed.get_string("/list/2/key");
            let handle = handle.strip_prefix(&scheme).unwrap();
            let sent = send_bearer(&api, HOST, handle).unwrap();
            prop_assert_eq!(sent.trim_end(), format!("Bearer {}", secret.trim_end()));
        }
    }

    #[test]
    fn echo_never_becomes_handle(
        token in "[A-Za-z0-9._~+/-]{1,40}",
        escapes in prop::collection::vec(0..4u8, 40),
        before in "([ -~]{0,30}[ \"=])?",
        after in "[ -~]{0,30}",
    ) {
        let api = create_api(LOGIN_RULE);
        let encoded = token.bytes().zip(escapes).map(|(byte, escape)| match escape {
            1 if token.len() > 16 => format!("%{byte:02x}"),
            2 if token.len() > 16 => format!("\\u{byte:04X}"),
            _ => char::from(byte).to_string(),
        });
        let request = post("/login", &[BEARER], &format!("{before}{}{after}", encoded.collect::<String>()));
        let cookie = format!("sid={token}");
        let reply = Reply::new(200, &[("set-cookie", &cookie)], json!({ "session": { "id": token } }));
        prop_assert_eq!(seal(&api, &request, &reply), reply);
    }
}

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const HOST: &str = r#"[allow] hosts = ["b.example"]"#;
const ROUTE: &str = r#"[allow] hosts = [{ host = "b.example", routes.allow = ["GET /b"] }]"#;

fn add_line(text: &str, line: &str) -> Result<String> {
    let additions = Addition::parse_line(line)?;
    Ok(edit_policy(text, Path::new("/policy.toml"), &additions)?.0)
}

#[track_caller]
fn assert_edit(text: &str, line: &str, expected: &str) {
    assert_eq!(add_line(text, line).unwrap(), expected);
    assert_eq!(add_line(expected, line).unwrap(), expected);
}

#[test]
fn host_is_appended_in_existing_layout() {
    for (text, expected) in [
        ("", "[allow]\nhosts = [\"b.example\"]\n"),
        ("# top", "# top\n\n[allow]\nhosts = [\"b.example\"]\n"),
        (
            "allow.hosts = 'a.example' # one\n",
            "allow.hosts = ['a.example', \"b.example\"] # one\n",
        ),
        (
            "[allow]\r\nhosts = [\r\n  'a.example' # one\r\n]\r\n",
            "[allow]\r\nhosts = [\r\n  'a.example', # one\r\n  \"b.example\",\r\n]\r\n",
        ),
        (
            "[allow]\nhosts = [\n\t'a.example', # one\n\t# two\n]\n# end\n",
            "[allow]\nhosts = [\n\t'a.example', # one\n\t# two\n\t\"b.example\",\n]\n# end\n",
        ),
        (
            "[[allow.hosts]]\nhost = 'a.example' # one\n",
            "[[allow.hosts]]\nhost = 'a.example' # one\n\n[[allow.hosts]]\nhost = \"b.example\"\n",
        ),
        (
            "allow.hosts = ['B.example.']",
            "allow.hosts = ['B.example.']",
        ),
    ] {
        assert_edit(text, HOST, expected);
    }
}

#[test]
fn route_joins_entry_that_applies_to_its_host() {
    let format_policy = |host: &str, routes: &str| {
        format!("allow.hosts = [{{ host = \"{host}\", routes.allow = [{routes}] }}]\n")
    };
    let expected = format_policy("b.example", "\"GET /b\"");
    assert_edit("allow.hosts = []\n", ROUTE, &expected);
    for (host, route) in [("b.example", "GET /b"), ("*.example", "GET b.example/b")] {
        let expected = format_policy(host, &format!("'GET /a', \"{route}\""));
        let text = format_policy(host, "'GET /a'");
        assert_edit(&text, ROUTE, &expected);
        let error = add_line(&text, HOST).unwrap_err().to_string();
        assert!(error.contains(&format!("limits {host} to")), "{error}");
    }
}

#[test]
fn route_never_narrows_unrestricted_destination() {
    let service = "[service.github]\ntoken = { file = 'token' }\n";
    let line = r#"[service.github] routes.allow = ["GET /user"]"#;
    let error = add_line(service, line).unwrap_err().to_string();
    assert!(error.contains("would refuse every other route"), "{error}");
    assert_edit(
        "allow.hosts = 'b.example'",
        ROUTE,
        "allow.hosts = 'b.example'",
    );
}

#[test]
fn invalid_line_is_refused_with_cause() {
    for (line, expected) in [
        ("b.example", "expected `[table] key = [entries]`"),
        ("[run] mount = ['/']", "edit the file for another key"),
        (
            "[upstream] private = ['a']",
            "edit the file for another key",
        ),
        ("[service.absent] stages = ['a']", "no service absent"),
        ("[allow] tcp = ['b.example']", "add the port"),
        ("[allow] hosts = ['b.example/path']", "without a path"),
    ] {
        let error = format!("{:#}", add_line("", line).unwrap_err());
        assert!(error.contains(expected), "{line}: {error}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), ..ProptestConfig::default() })]

    #[test]
    fn line_argument_round_trips(route in r#"[ -~\n]{0,20}"#) {
        let addition = Addition::Host { address: "b.example".into(), route: Some(route) };
        let parsed = Addition::parse_line(&addition.to_arguments()[1]).unwrap();
        prop_assert_eq!(parsed, [addition]);
    }
}

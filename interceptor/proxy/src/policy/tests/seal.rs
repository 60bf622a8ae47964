use super::*;

#[test]
fn invalid_seal_entry_returns_specific_error() {
    for (entry, expected) in [
        ("json = 'a'", "`route` is missing"),
        ("route = [], json = 'a'", "at least one route"),
        ("route = 'POST /a'", "at least one of `json`"),
        ("route = 'POST b.test/a', json = 'a'", "isn't in `hosts`"),
        ("route = 'POST /a', json = 'a..b'", "expected a field"),
        ("route = 'POST /a', header = 'Set-Cookie'", "use `cookie`"),
        ("route = 'POST /a', cookie = 'a=b'", "only a cookie name"),
        (
            "route = 'POST /a', json = 'a', query = 'k'",
            "requires `header`",
        ),
        (
            "route = 'POST /a', json = 'a', hosts = 'b.test:80'",
            "plain HTTP",
        ),
    ] {
        let service = "[service.a]\nhosts = 'a.test'\ninject = 'bearer'\ntoken.env = 'T'";
        let error = format!("{service}\nseal = [{{ {entry} }}]").parse::<Policy>();
        let message = error.unwrap_err().to_string();
        assert!(
            message.contains(expected) && message.contains("seal"),
            "{message}"
        );
    }
}

#[test]
fn github_download_hosts_yield_to_policy() {
    let has_raw_host = |keys: &str| {
        let policy = parse_policy(&format!("[service.github]\ntoken.env = 'T'\n{keys}"));
        let hosts = &get_http_settings(&policy.services[0]).hosts;
        hosts.contains(&"raw.githubusercontent.com".parse().unwrap())
    };
    assert!(has_raw_host(""));
    for keys in [
        "hosts = 'api.github.com'",
        "routes.allow = 'GET /**'",
        "[allow]\nhosts = 'raw.githubusercontent.com'",
        "[allow]\npresets = 'github-downloads'",
    ] {
        assert!(!has_raw_host(keys), "{keys}");
    }
}

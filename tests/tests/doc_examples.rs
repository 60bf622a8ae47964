//! Runs the commands in the README and in `docs/`.
//!
//! A page's `sh` blocks run in order in one root shell, with an engine at the default paths and a
//! mock for each host that the page names. A block marked `file=NAME` is saved under that name. One
//! marked `sh no-run` needs more than that, and only its options are checked.

use std::collections::BTreeSet;
use std::fs;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::Path;
use std::thread;

use interceptor_tests::snowflake::{self, Snowflake};
use interceptor_tests::*;

/// The engine connects only to public addresses. These two are on the test namespace's loopback.
const WEB_ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::new(93, 184, 216, 34));
const ACCOUNT_ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::new(93, 184, 216, 35));
const TOKEN: &str = "the-readers-own-token-0123456789";
const SNOWFLAKE_APPS_PAGE: &str = "docs/snowflake-apps.md";
const MCP_PAGE: &str = "docs/mcp.md";

struct Page {
    name: String,
    text: String,
}

impl Page {
    fn load_all() -> Vec<Self> {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
        let docs = fs::read_dir(root.join("docs")).unwrap();
        docs.map(|entry| entry.unwrap().path())
            .chain([root.join("README.md")])
            .filter(|path| path.extension().is_some_and(|extension| extension == "md"))
            .map(|path| Self {
                name: path.strip_prefix(root).unwrap().display().to_string(),
                text: fs::read_to_string(path).unwrap(),
            })
            .collect()
    }

    /// Returns the info string and the text of each fenced block.
    fn list_blocks(&self) -> impl Iterator<Item = (&str, &str)> {
        let blocks = self.text.split("```").skip(1).step_by(2);
        blocks.map(|block| block.split_once('\n').unwrap())
    }

    fn list_hosts(&self) -> BTreeSet<&str> {
        let is_host_character =
            |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || ".-".contains(c);
        let words = self.text.split(|c| !is_host_character(c));
        words
            .filter(|word| word.starts_with(char::is_alphanumeric) && *word != snowflake::HOST)
            .filter(|word| word.ends_with(".com") || word.ends_with(".org"))
            .chain(["api.github.com"])
            .collect()
    }

    /// Returns the arguments of each `interceptor COMMAND …` in a block or in inline code.
    fn list_commands(&self) -> Vec<Vec<String>> {
        let text = self.text.replace("\\\n", " ");
        let code = text.split('`').skip(1).step_by(2).flat_map(str::lines);
        let commands = code.filter_map(|line| {
            let mut words = line.split_whitespace().map(str::to_owned);
            let is_prefix = |word: &String| {
                ["#", "$", "sudo"].contains(&word.as_str())
                    || word.contains(['='])
                    || word.starts_with('-')
            };
            let program = words.find(|word| !is_prefix(word))?;
            let arguments =
                words.take_while(|word| !["--", "|", "#", "&&"].contains(&word.as_str()));
            (program == "interceptor").then(|| arguments.collect())
        });
        commands.collect()
    }
}

#[test]
fn documented_commands_and_options_exist() {
    let env = TestEnv::new();
    let mut option_count = 0;
    for page in Page::load_all() {
        for words in page.list_commands() {
            let Some((command, rest)) = words.split_first() else {
                continue;
            };
            let help = env.interceptor(&[command, "--help"]).run_to_exit();
            assert!(help.status.success(), "{}: {words:?}", page.name);
            for option in rest.iter().filter(|word| word.starts_with("--")) {
                let option = option.split('=').next().unwrap();
                let is_known = help.stdout.split_whitespace().any(|word| word == option);
                assert!(is_known, "{}: {command} has no {option}", page.name);
                option_count += 1;
            }
        }
    }
    assert!(option_count > 20, "only {option_count} options were found");
}

#[test]
fn documented_shell_blocks_succeed() {
    let mut pages = Page::load_all();
    pages.retain(|page| {
        page.list_blocks()
            .any(|(info_string, _)| info_string == "sh")
    });
    assert!(pages.len() >= 4);
    for page in pages {
        // A `TestEnv` moves its thread into new namespaces, so each page needs its own thread.
        let thread = thread::Builder::new().name(page.name.clone());
        thread
            .spawn(move || run_page_commands(&page))
            .unwrap()
            .join()
            .unwrap();
    }
}

fn run_page_commands(page: &Page) {
    let env = TestEnv::new();
    let (account, [web, _relay]) = start_mock_hosts(&env, page);
    // Prerequisites that the pages state in prose.
    env.write("work/alice.token", snowflake::TOKEN);
    let mut serve = env.interceptor(&["serve"]);
    let mut serve = serve
        .env("SSL_CERT_FILE", env.path("test-ca.pem"))
        .spawn_captured();
    serve.wait_for_output("ready on");

    // An MCP client doesn't pass `SSL_CERT_FILE` on.
    let sudo = format!(
        "#!/bin/bash\nwhile [[ $1 == -* ]]; do shift; done\nexec env SSL_CERT_FILE={} \"$@\"\n",
        env.path("test-ca.pem").display()
    );
    env.write_script("bin/sudo", &sudo);
    std::os::unix::fs::symlink(programs::interceptor(), env.path("bin/interceptor")).unwrap();
    let mut script = format!("PATH={}:$PATH\n", env.path("bin").display());
    for (info_string, text) in page.list_blocks() {
        if info_string == "sh" {
            script += text;
        } else if let Some((_, name)) = info_string.split_once("file=") {
            let saved = env.write(env.unique_name("block"), text);
            script += &format!("install -D -m 644 {} {name}\n", saved.display());
        }
    }
    let mut shell = env.command("bash");
    shell
        .args(["-eux", "-o", "pipefail", "-c", &script])
        .current_dir(env.path("work"));
    shell.env("HOME", env.path("work"));
    shell.env("SSL_CERT_FILE", env.path("test-ca.pem"));
    shell.env("SNOWFLAKE_TOKEN", snowflake::TOKEN);
    if page.name == SNOWFLAKE_APPS_PAGE {
        // dbt writes to its project, which a reader owns.
        env.create_unprivileged_dir("work/shop");
        shell.env("VIRTUAL_ENV", programs::dir("snowflake-apps"));
    }
    if page.name == MCP_PAGE {
        env.write("work/github.token", TOKEN);
        shell.env("VIRTUAL_ENV", programs::dir("mcp"));
    }
    for variable in [
        "GITHUB_TOKEN",
        "BILLING_KEY",
        "ANTHROPIC_API_KEY",
        "OPENAI_API_KEY",
    ] {
        shell.env(variable, TOKEN);
    }
    let output = shell.assert_success();

    // curl exits with 0 on a refusal too, so check what the servers received.
    let mut requests = web.requests();
    requests.extend(account.requests());
    if page.name == SNOWFLAKE_APPS_PAGE {
        for sql in ["SELECT CURRENT_USER()", "view SHOP.PUBLIC.totals"] {
            let has_run = requests.iter().any(|request| request.text().contains(sql));
            assert!(has_run, "the account didn't receive `{sql}`: {output:?}");
        }
    }
    if page.name == MCP_PAGE {
        let authorization = requests[0].header("authorization");
        assert_eq!(authorization, Some(&*format!("Bearer {TOKEN}")));
    }
    let script = script.replace("\\\n", " ");
    for command in script
        .lines()
        .filter_map(|line| Some(line.split_once("curl ")?.1))
    {
        let Some(path) = parse_https_path(command) else {
            continue;
        };
        // A header that is set from a variable holds a placeholder.
        let headers = command.split("-H \"").skip(1);
        let headers = headers.filter_map(|rest| rest.split('"').next()?.split_once(':'));
        let credential_headers = Vec::from_iter(headers.filter(|(_, value)| value.contains('$')));
        let index = requests.iter().position(|request| {
            let mut values = credential_headers
                .iter()
                .map(|(name, _)| request.header(name));
            request.path() == path
                && values.all(|value| value.is_some_and(|value| has_real_token(value, &script)))
        });
        let Some(index) = index else {
            panic!("no server received `curl {command}` with its credential: {output:?}");
        };
        requests.remove(index);
    }
}

/// Returns the path of the first `https://` URL in the shell command `command`.
fn parse_https_path(command: &str) -> Option<&str> {
    let (_, rest) = command.split_once("https://")?;
    let url = rest.split([' ', '"', '\'', '?']).next()?;
    Some(url.find('/').map_or("/", |index| &url[index..]))
}

/// Returns true if `header_value` ends with a token from this test, or one that `script` writes.
fn has_real_token(header_value: &str, script: &str) -> bool {
    let token = header_value.rsplit(' ').next().unwrap();
    [TOKEN, snowflake::TOKEN].contains(&token) || (!token.is_empty() && script.contains(token))
}

fn start_mock_hosts(env: &TestEnv, page: &Page) -> (Snowflake, [MockServer; 2]) {
    for address in [WEB_ADDRESS, ACCOUNT_ADDRESS] {
        let mut add = env.command("ip");
        add.args(["address", "add", &address.to_string(), "dev", "lo"])
            .assert_success();
    }
    let hosts = Vec::from_iter(page.list_hosts());
    let (names, account_host) = (hosts.join(" "), snowflake::HOST);
    let hosts_file =
        format!("127.0.0.1 localhost\n{WEB_ADDRESS} {names}\n{ACCOUNT_ADDRESS} {account_host}\n");
    env.replace_file("/etc/hosts", &hosts_file);

    let web = MockServer::tls(env, &hosts).bind_to(SocketAddr::new(WEB_ADDRESS, 443));
    let web = web.respond_with(|_| json(200, &serde_json::json!({})));
    let account = Snowflake::start(env);
    let target = account.server.address();
    let relay = MockServer::plain(env, &[]).bind_to(SocketAddr::new(ACCOUNT_ADDRESS, 443));
    let relay = relay.serve_raw(move |mut client| async move {
        let mut server = tokio::net::TcpStream::connect(target).await.unwrap();
        _ = tokio::io::copy_bidirectional(&mut client, &mut server).await;
    });
    (account, [web, relay])
}

//! `allow`, `list` and `logs` with a live run, and the command that `run` prints at its end.

use std::fs;
use std::io::Write;

use nix::sys::signal::Signal::SIGKILL;

use super::terminal::Shell;
use super::*;

const HOSTS: [&str; 3] = ["a.example.com", "b.example.com", "c.example.com"];
/// Prints the status of each URL on stdin, and the URL.
const FETCH_EACH_LINE: &str =
    r#"echo paused; while read -r url; do curl -so /dev/null -w "%{http_code} $url\n" $url; done"#;

fn start_server(env: &TestEnv, hosts: &[&str]) -> MockServer {
    MockServer::tls(env, hosts).respond_with(|_| text(200, "hello\n"))
}

fn allow_command(env: &TestEnv, policy: &Path, arguments: &[&str]) -> Command {
    let mut command = env.interceptor(&["allow", "--policy"]);
    command.arg(policy).args(arguments);
    command
}

/// Has `run`, which executes [`FETCH_EACH_LINE`], request `host`. Returns the status.
fn fetch_status(env: &TestEnv, run: &mut Process, host: &str) -> u16 {
    let url = format!("https://{host}/{}/", env.unique_name("path"));
    writeln!(run.child().stdin.as_ref().unwrap(), "{url}").unwrap();
    run.wait_for_output(&format!(" {url}\n"));
    let stdout = run.stdout();
    stdout.lines().last().unwrap()[..3].parse().unwrap()
}

/// Returns an approved policy in the project that starts with `toml`, and routes to `server`.
fn write_project_policy(env: &TestEnv, toml: &str, server: &MockServer) -> PathBuf {
    let text = fs::read_to_string(env.write_policy(toml, &[server])).unwrap();
    let policy = write_unprivileged_file(env, "work/policy.toml", &text);
    let mut approve = env.interceptor(&["approve", "--policy"]);
    approve.arg(&policy).assert_success();
    policy
}

#[test]
fn allow_updates_file_approval_and_each_run_of_that_policy() {
    let env = TestEnv::new();
    let server = start_server(&env, &HOSTS);
    let toml = "\u{feff}# mine\n[allow]\nhosts = [\n  'c.example.com', # kept\n]";
    let policy = write_project_policy(&env, toml, &server);
    let other_policy = env.write_policy("", &[&server]);
    let [mut first, mut second, mut other] = [&policy, &policy, &other_policy]
        .map(|policy| start_paused(sandboxed_command(&env, policy, &[], FETCH_EACH_LINE)));
    assert_eq!(fetch_status(&env, &mut first, HOSTS[0]), 403);

    let original = fs::read_to_string(&policy).unwrap();
    let output = allow_command(&env, &policy, &[HOSTS[0]]).assert_success();
    assert_eq!(output.stdout.matches("updated run-").count(), 2);
    let expected = original.replace("# kept\n", "# kept\n  \"a.example.com\",\n");
    assert_eq!(fs::read_to_string(&policy).unwrap(), expected);
    assert_eq!(fetch_status(&env, &mut first, HOSTS[0]), 200);
    assert_eq!(fetch_status(&env, &mut second, HOSTS[0]), 200);
    assert_eq!(fetch_status(&env, &mut other, HOSTS[0]), 403);
    let output = resume(first);
    assert!(output.status.success() && !output.stderr.contains("interceptor allow"));
    sandboxed_command(&env, &policy, &[], "curl -f https://a.example.com/").assert_success();
}

#[test]
fn allow_neither_applies_nor_approves_other_changes() {
    let env = TestEnv::new();
    let server = start_server(&env, &HOSTS);
    let policy = write_project_policy(&env, "allow.hosts = []", &server);
    let mut run = start_paused(sandboxed_command(&env, &policy, &[], FETCH_EACH_LINE));
    let text = fs::read_to_string(&policy).unwrap();
    fs::write(&policy, text.replace("[]", "['b.example.com']")).unwrap();

    let output = allow_command(&env, &policy, &[HOSTS[0]]).assert_success();
    assert_contains(&output.stdout, "not approved");
    assert_eq!(fetch_status(&env, &mut run, HOSTS[0]), 200);
    assert_eq!(fetch_status(&env, &mut run, HOSTS[1]), 403);
    let output = sandboxed_command(&env, &policy, &[], "true").assert_failure();
    assert_contains(&output.stderr, "has changed");

    allow_command(&env, &policy, &[HOSTS[1]]).assert_success();
    assert_eq!(fetch_status(&env, &mut run, HOSTS[1]), 200);
}

#[test]
fn allow_keeps_placeholder_and_token_of_running_service() {
    let env = TestEnv::new();
    let api = start_api_server(&env);
    env.write("token", TOKEN);
    let table = format_service_table("{ file = 'token' }\nroutes.allow = 'GET /other'");
    let policy = env.write_policy(&table, &[&api]);
    let script = format!("{CALL_API}; {PAUSE} {CALL_API}");
    let run = start_paused(sandboxed_command(&env, &policy, &[], &script));
    let line = "[service.api] routes.allow = ['GET /']";
    allow_command(&env, &policy, &["--line", line]).assert_success();
    let stdout = resume(run).stdout;
    assert!(stdout.contains("route_not_allowed") && stdout.ends_with("paused\nhello\n"));
    let bearer = format!("Bearer {TOKEN}");
    assert_eq!(api.requests()[0].header("authorization"), Some(&*bearer));
}

#[test]
fn sandbox_and_unprivileged_user_cannot_update_run() {
    let env = TestEnv::new();
    let server = start_server(&env, &HOSTS);
    let policy = write_project_policy(&env, "", &server);
    let original = fs::read_to_string(&policy).unwrap();
    let binary = env.write("work/interceptor", "");
    let mut mount = env.command("mount");
    (mount.arg("--bind").arg(programs::interceptor()).arg(binary)).assert_success();
    let allow = "./interceptor allow --policy policy.toml a.example.com";
    let script = format!("{allow}; ls /run/interceptor-runs; {FETCH_EACH_LINE}");
    let mut run = start_paused(sandboxed_command(&env, &policy, &[], &script));
    assert_contains(&run.stderr(), "it is read-only");
    assert_contains(&run.stderr(), "/run/interceptor-runs': No such file");
    assert_eq!(fs::read_to_string(&policy).unwrap(), original);

    let output = unsandboxed_command(&env, &format!("HOME=$PWD {allow}")).assert_failure();
    assert_contains(&output.stderr, "use sudo");
    assert_contains(
        &fs::read_to_string(&policy).unwrap(),
        "hosts = [\"a.example.com\"]",
    );
    assert_eq!(fetch_status(&env, &mut run, HOSTS[0]), 403);
    allow_command(&env, &policy, &[HOSTS[0]]).assert_success();
    assert_eq!(fetch_status(&env, &mut run, HOSTS[0]), 200);
}

#[test]
fn allow_leaves_file_unchanged_on_error() {
    let env = TestEnv::new();
    let policy = env.write("policy.toml", "# mine\n");
    let output = allow_command(&env, &policy, &[HOSTS[0], "--tcp", HOSTS[1]]).assert_failure();
    assert_contains(&output.stderr, "add the port");
    let create_links = "ln -s ../policy.toml interceptor.toml; ln -s .. parent";
    unsandboxed_command(&env, create_links).assert_success();
    for link in ["work/interceptor.toml", "work/parent/policy.toml"] {
        let output = allow_command(&env, &env.path(link), &[HOSTS[0]]).assert_failure();
        assert_contains(&output.stderr, "another user's file");
    }
    let mut allow = env.interceptor(&["allow", HOSTS[0]]);
    let output = allow.current_dir(env.path("work")).assert_failure();
    assert_contains(&output.stderr, "interceptor.toml is a symbolic link");
    assert_eq!(fs::read_to_string(&policy).unwrap(), "# mine\n");
}

#[test]
fn host_port_is_never_suggested_and_needs_approval_after_allow() {
    let env = TestEnv::new();
    let policy = write_project_policy(&env, "", &start_server(&env, &HOSTS));
    let script = format!("openssl s_client -connect {REFUSED_ADDRESS}:5432 -servername localhost");
    let output = sandboxed_command(&env, &policy, &[], &script).assert_failure();
    assert_contains(&output.stderr, "host_not_allowed");
    assert!(!output.stderr.contains("to allow"), "{output:?}");

    allow_command(&env, &policy, &["--tcp", "localhost:5432"]).assert_success();
    let output = sandboxed_command(&env, &policy, &[], "true").assert_failure();
    assert_contains(&output.stderr, "connect to the address localhost:5432");
}

#[test]
fn suspended_run_is_updated_when_it_resumes() {
    let env = TestEnv::new();
    let mut shell = Shell::new(&env);
    shell.send_and_expect("$RUN sh -c 'echo $((6*7)); exec cat'\n", "42");
    shell.send_and_expect("\x1a", "Stopped");
    assert_contains(
        &env.interceptor(&["list"]).assert_success().stdout,
        "suspended",
    );
    let output = allow_command(&env, &env.path("empty.toml"), &[HOSTS[0]]).assert_success();
    assert_contains(&output.stdout, "when it resumes");
    shell.send_and_expect("fg\n", "exec cat");
    wait_until("the update", || {
        let logs = env.interceptor(&["logs"]).assert_success();
        logs.stdout.contains(" updated ")
    });
}

#[test]
fn command_printed_at_exit_allows_what_was_refused() {
    let env = TestEnv::new();
    let hosts = [
        "a.example.com",
        "b.example.com",
        "pypi.org",
        "db.example.com",
    ];
    let server = start_server(&env, &hosts);
    let toml = "allow.hosts = [{ host = 'b.example.com', routes.allow = ['GET /old'] }]";
    let mut routes = Vec::from_iter(hosts.map(|host| (host, server.address().port())));
    routes[3].0 = "db.example.com:5432";
    let policy = env.write_policy_with_routes(toml, &routes);
    let script = r#"for url in a.example.com/ "b.example.com/it's\$(id)" pypi.org/simple/x/; do
            curl -sf "https://$url"
        done
        openssl s_client -connect db.example.com:5432 </dev/null 2>&1 | grep -c '^New, TLS'; true"#;
    let output = sandboxed_command(&env, &policy, &[], script).assert_success();
    assert_eq!(output.stdout, "0\n");
    let (_, block) = output.stderr.split_once("review and run:\n").unwrap();
    let arguments = Vec::from_iter(block.lines().skip(1).map(|it| it.trim_matches([' ', '\\'])));
    assert_eq!(arguments.len(), 4, "{block}");
    for expected in [
        "a.example.com",
        "--preset pypi",
        "--tcp db.example.com:5432",
    ] {
        assert!(arguments.contains(&expected), "{block}");
    }

    let sudo = format!(
        "sudo() {{ shift; {} \"$@\"; }}",
        programs::interceptor().display()
    );
    let mut shell = env.command("sh");
    shell
        .args(["-c", &format!("{sudo}\n{block}")])
        .assert_success();
    let output = sandboxed_command(&env, &policy, &[], script).assert_success();
    assert_eq!(output.stdout, "hello\nhello\nhello\n1\n");
    assert!(!output.stderr.contains("refused"), "{output:?}");
}

#[test]
fn refused_aws_endpoint_suggests_service_key_not_host() {
    let env = TestEnv::new();
    let key = r#"{"Version": 1, "AccessKeyId": "AKIAIOSFODNN7EXAMPLE",
        "SecretAccessKey": "wJalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY"}"#;
    env.write("aws.json", key);
    let table = "[service.aws]\ntoken.file = 'aws.json'\nregions = 'us-west-2'\nservices = 'sts'";
    let policy = env.write("policy.toml", table);
    let script = "curl -s https://sqs.us-west-2.amazonaws.com/";
    let stderr = sandboxed_command(&env, &policy, &[], script)
        .assert_success()
        .stderr;
    let expected = "policy.toml \\\n    --line '[service.aws] services = [\"sqs\"]'\n";
    assert!(stderr.ends_with(expected), "{stderr}");
}

#[test]
fn list_and_logs_show_live_runs() {
    let env = TestEnv::new();
    let server = start_server(&env, &HOSTS);
    let policy = env.write_policy("allow.hosts = 'a.example.com'", &[&server]);
    let mut command = env.interceptor(&["run", "--policy"]);
    command.arg(&policy).current_dir(env.path("work"));
    command.args(["sh", "-c", FETCH_EACH_LINE]);
    let mut without_log = start_paused(command);
    let mut follower = env.interceptor(&["logs", "--follow"]).spawn_captured();
    fetch_status(&env, &mut without_log, HOSTS[0]);
    follower.wait_for_output("forwarded GET a.example.com");
    let mut with_log = start_paused(sandboxed_command(&env, &policy, &[], FETCH_EACH_LINE));
    fetch_status(&env, &mut with_log, HOSTS[1]);
    follower.wait_for_output("rejected  GET b.example.com");

    let list_runs = || env.interceptor(&["list", "--json"]).assert_success().json()["runs"].clone();
    let runs = list_runs();
    let runs = runs.as_array().unwrap();
    assert_eq!(runs.len(), 2);
    let run = runs
        .iter()
        .find(|it| it["counters"]["forwarded"] == 1)
        .unwrap();
    assert_eq!(run["policy"], policy.to_str().unwrap());
    let id = run["id"].as_str().unwrap();
    let table = env.interceptor(&["list"]).assert_success().stdout;
    assert_contains(&table, &format!("{id}  running  nobody"));
    let logs = env.interceptor(&["logs", "--sandbox", id]).assert_success();
    assert!(logs.stdout.contains(HOSTS[0]) && !logs.stdout.contains(HOSTS[1]));

    without_log.signal(SIGKILL);
    wait_until("one run", || list_runs().as_array().unwrap().len() == 1);
    resume(with_log);
    wait_until("the killed run's directory to be removed", || {
        sandboxed_command(&env, &policy, &[], "true").assert_success();
        !Path::new("/run/interceptor-runs").exists()
    });
}

#[test]
fn notice_waits_until_full_screen_program_exits() {
    let env = TestEnv::new();
    let mut shell = Shell::new(&env);
    let program = "import curses, socket
def draw(screen):
    socket.gethostbyname('a.example.com')
    screen.addstr('drawn')
    screen.getch()
    screen.addstr('closing')
    screen.refresh()
curses.wrapper(draw)";
    env.write("work/screen.py", program);
    let mut screen = shell.send_and_expect("TERM=vt100 $RUN python3 screen.py\n", "drawn");
    wait_until("the refusal", || {
        let logs = env.interceptor(&["logs"]).assert_success();
        logs.stdout.contains(HOSTS[0])
    });
    screen += &shell.send_and_expect("q", "closing");
    assert!(!screen.contains("refused"), "{screen}");
    shell.send_and_expect("", "refused the lookup of a.example.com");
}

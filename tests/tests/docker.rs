//! Prepared sandboxes under the real dockerd and Compose.

use std::fs;
use std::mem::MaybeUninit;
use std::path::Path;
use std::process::Command;

use interceptor_tests::*;
use rustix::fs::inotify::{self, WatchFlags};
use serde_json::{Value, json};

const CALL_API: &str = r#"curl -fsS -H "Authorization: Bearer $API_KEY" https://api.example.com/"#;
/// Serves the container's host name on ports 8080 and 9000.
const SERVE_HOSTNAME: &str =
    "hostname > /tmp/index.html; httpd -p 9000 -h /tmp; exec httpd -f -p 8080 -h /tmp";

fn prepare(engine: &Engine, id: &str, policy: &Path, options: &[&str]) -> Value {
    let mut command = engine.cli(&["prepare", "--id", id]);
    command.args(options).arg("--policy").arg(policy);
    command.assert_success().json()
}

fn docker(node: &Node, args: &[&str]) -> Command {
    let mut command = node.command("docker");
    command.args(args);
    command
}

/// Waits until dockerd, which reads CDI files in the background, has the device of `setup`.
fn wait_for_device(node: &Node, setup: &Value) {
    wait_until("dockerd to list the device", || {
        let mut info = docker(node, &["info", "--format={{json .DiscoveredDevices}}"]);
        (info.assert_success().stdout).contains(&setup["device"].to_string())
    });
}

fn exec_script(node: &Node, container: &str, script: &str) -> Output {
    docker(node, &["exec", container, "sh", "-c", script]).run_to_exit()
}

/// Returns the Compose service of the sandbox `setup`, as the manual shows it.
fn build_sandboxed_service(setup: &Value) -> Value {
    json!({
        "image": Node::CLIENT_IMAGE,
        "container_name": setup["id"],
        "cap_drop": ["NET_RAW"],
        "devices": [setup["device"]],
        "env_file": [{ "path": format!("{}/env", setup["kit"].as_str().unwrap()), "format": "raw" }],
    })
}

fn build_server_service(name: &str) -> Value {
    json!({
        "image": Node::CLIENT_IMAGE,
        "hostname": name,
        "command": ["sh", "-c", SERVE_HOSTNAME],
        "healthcheck": { "test": "curl -f localhost:8080", "interval": "200ms", "retries": 1000 },
    })
}

/// Starts the Compose `project`, and waits until its services are healthy.
fn start_project(env: &TestEnv, node: &Node, project: &Value) {
    (node.command(programs::bin("compose", "docker-compose")))
        .args(["--project-name=shop", "--file"])
        .arg(env.write("compose.json", project.to_string()))
        .args(["up", "--wait"])
        .assert_success();
}

#[test]
fn exec_and_health_check_are_served_and_contained() {
    let env = TestEnv::new();
    let server = api::start_server(&env);
    let node = Node::start(&env);
    let engine = node.start_engine();
    let _daemons = node.start_docker();
    // Without `format: raw`, Compose would expand the role's `$`.
    let snowflake = "[service.snowflake]\naccount = 'acme-a'\nrole = 'A$B'\ntoken.file = 'token'";
    env.write("token", "real-snowflake-token-5d1c");
    let policy = api::write_policy(&env, snowflake, &[&server]);
    let setup = prepare(&engine, "app", &policy, &[]);
    wait_for_device(&node, &setup);
    let mut app = build_sandboxed_service(&setup);
    let test = format!("{}health", CALL_API.replace('$', "$$"));
    app["healthcheck"] = json!({ "test": test, "interval": "500ms", "retries": 1000 });
    let control = json!({ "image": Node::CLIENT_IMAGE, "container_name": "control" });
    let services = json!({ "app": app, "control": control, "web": build_server_service("web") });
    start_project(&env, &node, &json!({ "services": services }));

    assert_eq!(exec_script(&node, "app", CALL_API).stdout, "hello");
    let bearer = format!("Bearer {}", api::TOKEN);
    for path in ["/", "/health"] {
        let mut requests = server.requests().into_iter();
        let request = requests.find(|request| request.path() == path).unwrap();
        assert_eq!(request.header("authorization"), Some(&*bearer));
    }
    let variables = exec_script(&node, "app", "env").stdout;
    assert!(variables.contains("SNOWFLAKE_ROLE=A$B\n"), "{variables}");
    assert!(!variables.contains(api::TOKEN));

    let get_address = "curl -fsS -o /dev/null -w '%{remote_ip}' web:8080";
    let address = exec_script(&node, "control", get_address).stdout;
    let script = format!("curl -fsS {address}:8080");
    assert_eq!(exec_script(&node, "control", &script).stdout, "web\n");
    for script in [&script, "curl -fsS web:8080"] {
        let output = exec_script(&node, "app", script);
        assert!(!output.status.success(), "{output:?}");
    }
}

#[test]
fn exec_and_health_check_without_env_file_trust_the_engine() {
    let env = TestEnv::new();
    let server = api::start_server(&env);
    let node = Node::start(&env);
    let engine = node.start_engine();
    let _daemons = node.start_docker();
    let setup = prepare(
        &engine,
        "app",
        &api::write_policy(&env, "", &[&server]),
        &[],
    );
    wait_for_device(&node, &setup);
    let call_api = CALL_API.replace("$API_KEY", "$(cat /run/interceptor-kit/api.token)");
    let mut command = docker(
        &node,
        &["run", "--detach", "--name=app", "--cap-drop=NET_RAW"],
    );
    command.args(["--health-interval=500ms", "--health-cmd", &call_api]);
    (command.args(["--device=interceptor.local/sandbox=app", Node::CLIENT_IMAGE])).assert_success();
    wait_until("the container to be healthy", || {
        let mut inspect = docker(
            &node,
            &["inspect", "--format={{.State.Health.Status}}", "app"],
        );
        inspect.assert_success().stdout == "healthy\n"
    });

    // If this fails, Docker passes on a device's variables, and the manual needs no `--env-file`.
    assert_eq!(exec_script(&node, "app", "echo $API_KEY").stdout, "\n");
    for script in [
        call_api,
        format!(". /run/interceptor-kit/env.sh; {CALL_API}"),
    ] {
        let output = exec_script(&node, "app", &script);
        assert_eq!(output.stdout, "hello", "{output:?}");
    }
}

#[test]
fn many_sandboxes_queue_one_cdi_event() {
    const SANDBOX_COUNT: usize = 50;
    let env = TestEnv::new();
    let server = api::start_server(&env);
    let node = Node::start(&env);
    let engine = node.start_engine();
    let _daemons = node.start_docker();
    let policy = api::write_policy(&env, "", &[&server]);
    wait_for_device(&node, &prepare(&engine, "app-1", &policy, &[]));

    // Like a runtime that is busy with an earlier event, this watcher reads nothing for now.
    let watcher = inotify::init(inotify::CreateFlags::NONBLOCK).unwrap();
    let changes = WatchFlags::CREATE | WatchFlags::DELETE | WatchFlags::MODIFY | WatchFlags::MOVE;
    inotify::add_watch(&watcher, node.get_host_path("/run/cdi"), changes).unwrap();
    // No sandbox's path may make the file of all sandboxes invalid.
    let kit = json!({ "mount": "/kit-\u{2028}\u{feff}\u{ffff}\u{1f600}\\" });
    let body = json!({ "policy": {}, "kit": kit });
    for index in 0..SANDBOX_COUNT {
        let response = engine.call_api("PUT", &format!("/v1/sandboxes/{index}"), Some(&body));
        assert_eq!(response.status, 200, "{response:?}");
    }
    engine.cli(&["detach", "app-1"]).assert_success();
    let setup = prepare(&engine, "app", &policy, &[]);
    let mut buffer = [MaybeUninit::uninit(); 4096];
    let mut reader = inotify::Reader::new(&watcher, &mut buffer);
    let events = std::iter::from_fn(|| reader.next().ok().map(|event| event.events()));
    assert_eq!(Vec::from_iter(events), [inotify::ReadFlags::MODIFY]);

    wait_for_device(&node, &setup);
    let run_container = |id: &str| {
        let mut command = docker(&node, &["run", "--rm", "--cap-drop=NET_RAW"]);
        command.arg(format!("--device=interceptor.local/sandbox={id}"));
        (command.args([Node::CLIENT_IMAGE, "sh", "-c", CALL_API])).run_to_exit()
    };
    let output = run_container("app");
    assert_eq!(output.stdout, "hello", "{output:?}");
    let output = run_container("app-1");
    assert!(output.stderr.contains("unresolvable CDI"), "{output:?}");
}

#[test]
fn allowed_sibling_is_reachable_and_gets_no_token() {
    let env = TestEnv::new();
    let server = MockServer::tls(&env, &["billing"]).respond_with(|_| text(200, "real billing"));
    let port = server.address().port();
    env.write("token", api::TOKEN);
    let toml = format!(
        "[service.billing]\nhosts = 'billing:{port}'\ninject = 'bearer'\ntoken.file = 'token'\n\
         [allow]\nhosts = ['web:8080', 'billing:8080', 'foreign:8080']\ntcp = ['web:9000']\n\
         [upstream]\nca_file = 'test-ca.pem'\nprivate = ['billing']"
    );
    let node = Node::start(&env);
    node.write("/etc/hosts", "127.0.0.1 localhost billing\n");
    let engine = node.start_engine();
    let _daemons = node.start_docker();
    let setup = prepare(&engine, "app", &env.write("policy.toml", toml), &[]);
    wait_for_device(&node, &setup);
    let mut foreign = build_server_service("foreign");
    foreign["networks"] = json!(["other"]);
    let services = json!({
        "app": build_sandboxed_service(&setup),
        "web": build_server_service("web"),
        "billing": build_server_service("sibling"),
        "unlisted": build_server_service("unlisted"),
        "foreign": foreign,
    });
    let networks = json!({ "default": { "internal": true }, "other": {} });
    start_project(
        &env,
        &node,
        &json!({ "services": services, "networks": networks }),
    );

    let call_billing =
        format!(r#"curl -fsS -H "Authorization: Bearer $BILLING_TOKEN" https://billing:{port}/"#);
    for (script, expected) in [
        ("curl -fsS web:8080", "web\n"),
        ("curl -fsS web:9000", "web\n"),
        ("curl -fsS billing:8080", "sibling\n"),
        (&call_billing, "real billing"),
        ("curl -fsS unlisted:8080", ""),
        ("curl -fsS foreign:8080", ""),
        ("curl -fsS billing:9000", ""),
        (
            r#"curl -fsS -H "Authorization: Bearer $BILLING_TOKEN" billing:8080"#,
            "",
        ),
    ] {
        let output = exec_script(&node, "app", script);
        assert_eq!(output.stdout, expected, "{output:?}");
        assert_eq!(output.status.success(), !expected.is_empty(), "{output:?}");
    }
    assert_eq!(server.requests().len(), 1);
    engine
        .audit()
        .wait_for(|event| event["host"] == "web" && event["decision"] == "forwarded");

    docker(&node, &["restart", "--timeout=0", "app"]).assert_success();
    let output = exec_script(&node, "app", "curl -fsS web:8080");
    assert_eq!(output.stdout, "web\n", "{output:?}");
}

#[test]
fn shared_device_serves_many_sandboxes_with_one_cdi_file() {
    const SANDBOX_COUNT: usize = 100;
    let env = TestEnv::new();
    let server = api::start_server(&env);
    let node = Node::start(&env);
    let engine = node.start_engine();
    let _daemons = node.start_docker();
    let policy = api::write_policy(&env, "", &[&server]);
    let setup = prepare(&engine, "app", &policy, &["--shared-device"]);
    let other = prepare(&engine, "other", &policy, &["--shared-device"]);
    assert_eq!(setup["device"], other["device"]);
    wait_for_device(&node, &setup);

    // The runtime parses the whole directory after each change, so there must be none.
    let describe_cdi_directory = || {
        let directory = node.get_host_path("/run/cdi");
        let modified = fs::metadata(&directory).unwrap().modified().unwrap();
        (fs::read_dir(directory).unwrap().count(), modified)
    };
    let initial_directory = describe_cdi_directory();
    let body = json!({ "policy": {}, "shared_device": true });
    for index in 0..SANDBOX_COUNT {
        let url = format!("/v1/sandboxes/idle-{index}");
        assert_eq!(engine.call_api("PUT", &url, Some(&body)).status, 200);
    }
    engine.cli(&["detach", "idle-0"]).assert_success();
    assert_eq!(describe_cdi_directory(), initial_directory);
    assert_eq!(initial_directory.0, 1);

    let (kit, other_kit) = (
        setup["kit"].as_str().unwrap(),
        other["kit"].as_str().unwrap(),
    );
    let run_container = |volumes: &[String]| {
        let mut command = docker(
            &node,
            &["run", "--rm", "--cap-drop=NET_RAW", "--network=none"],
        );
        command.args(["--device", setup["device"].as_str().unwrap()]);
        command.arg(format!("--env-file={kit}/env"));
        command.args(volumes.iter().map(|volume| format!("--volume={volume}")));
        (command.args([Node::CLIENT_IMAGE, "sh", "-c", CALL_API])).run_to_exit()
    };
    let volume = format!("{kit}:/run/interceptor-kit:ro");
    for (volumes, expected_error) in [
        (vec![], "mounts 0 kits"),
        (
            vec![volume.clone(), format!("{other_kit}:/other:ro")],
            "mounts 2 kits",
        ),
        (vec![format!("{kit}:/run/interceptor-kit")], "add :ro"),
    ] {
        let output = run_container(&volumes);
        assert!(output.stderr.contains(expected_error), "{output:?}");
    }
    assert_eq!(server.requests().len(), 0);
    let output = run_container(&[volume]);
    assert_eq!(output.stdout, "hello", "{output:?}");
    let event = engine
        .audit()
        .wait_for(|event| event["decision"] == "injected");
    assert_eq!(event["sandbox"], "app");
}

#[test]
fn sibling_lookup_ignores_workload_answers_and_routed_addresses() {
    /// Stands for Docker's resolver. `near` is on the sandbox's link, and `far` is behind a gateway.
    const RESOLVER: &str = r"
import contextlib, socket
server = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
server.bind(('127.0.0.11', 53))
print('ready', flush=True)
while True:
    query, client = server.recvfrom(512)
    print('query', flush=True)
    address = socket.inet_aton('198.51.100.1' if b'near' in query else '203.0.113.9')
    header = query[:2] + bytes.fromhex('8180 0001 0001 0000 0000')
    answer = bytes.fromhex('c00c 0001 0001 00000258 0004') + address
    with contextlib.suppress(PermissionError):
        server.sendto(header + query[12:] + answer, client)
";
    let env = TestEnv::new();
    let mut engine = Engine::start(&env);
    let sandbox = Sandbox::new(&env);
    let netns = sandbox.netns().unwrap();
    let links = r#"ip link add outer type veth peer name inner netns "$0"
        ip address add 198.51.100.1/24 dev outer; ip link set outer up
        ip address add 203.0.113.9 dev lo
        nsenter --net="$0" sh -ec 'ip address add 198.51.100.2/24 dev inner
            ip link set inner up; ip route add default via 198.51.100.1'"#;
    (env.command("sh").args(["-ec", links]).arg(netns)).assert_success();
    let _server = MockServer::plain(&env, &[])
        .bind_to("0.0.0.0:8080".parse().unwrap())
        .respond_with(|_| text(200, "hello"));
    let routed_control = sandbox.curl(&["http://203.0.113.9:8080/"]);
    assert_eq!(routed_control.text(), "hello");
    let policy = env.write("policy.toml", "allow.hosts = ['near:8080', 'far:8080']");
    prepare(&engine, "app", &policy, &[]);
    let placement = json!({ "cgroup": sandbox.cgroup().path(), "netns": netns });
    let response = engine.call_api("PUT", "/v1/sandboxes/app/placement", Some(&placement));
    assert_eq!(response.status, 200, "{response:?}");
    let is_reachable = |url| (sandbox.try_curl(&[url])).is_ok_and(|it| it.text() == "hello");
    assert!(!is_reachable("http://near:8080/"));

    let mut impostor = sandbox.root_command("python3");
    let mut impostor = impostor.args(["-c", RESOLVER]).spawn_captured();
    impostor.wait_for_output("ready");
    assert!(!is_reachable("http://near:8080/"));
    impostor.wait_for_output("query");
    impostor.child().kill().unwrap();
    impostor.wait();

    let mut resolver = (env.command("nsenter"))
        .arg(format!("--net={}", netns.display()))
        .args(["python3", "-c", RESOLVER])
        .spawn_captured();
    resolver.wait_for_output("ready");
    assert!(!is_reachable("http://far:8080/"));
    assert!(is_reachable("http://near:8080/"));
    engine.restart();
    assert!(is_reachable("http://near:8080/"));
    engine.replace();
    assert!(is_reachable("http://near:8080/"));
}

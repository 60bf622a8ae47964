//! A cluster with the chart, mock servers and three pods.

use std::ops::Deref;

use interceptor_tests::*;
use serde_json::{Value, json};

pub const SECRET_NAME: &str = "interceptor-token-alice";
pub const TOKEN: &str = "alices-first-token-0123456789";
/// Prints the API's response, which is `ok` if the request had [`TOKEN`] or a later token.
pub const CALL_API: &str =
    r#"curl -sS -H "Authorization: Bearer $API_TOKEN" https://api.example.com"#;

/// `alice` has a Secret's token and a probe, `bob` has a broker's token, and `web` is not protected.
pub struct Fixture<'e> {
    cluster: Cluster<'e>,
    pub api: MockServer,
    pub broker: MockServer,
    /// The address of the pod `web`, which listens on port 8080.
    pub web_address: String,
}

impl<'e> Deref for Fixture<'e> {
    type Target = Cluster<'e>;

    fn deref(&self) -> &Cluster<'e> {
        &self.cluster
    }
}

impl<'e> Fixture<'e> {
    pub fn start(env: &'e TestEnv) -> Self {
        let api = MockServer::tls(env, &["api.example.com"]).respond_with(|request| match request
            .header("authorization")
        {
            Some(value) if value.contains("-token-") => text(200, "ok"),
            _ => text(401, "unauthorized"),
        });
        let broker = MockServer::tls(env, &["broker.example.com"])
            .respond_with(|_| json(200, &json!({ "token": "brokered-token-0123456789" })));
        let cluster = Cluster::start(env);
        let service = create_api_service(json!({ "broker": "https://broker.example.com/token" }));
        let values = json!({ "brokerServices": { "api": service } });
        cluster.install_chart(values, &[&api, &broker]);

        let bob_spec = json!({ "service": { "api": { "token": { "broker": true } } } });
        let ports = json!([{ "port": 80, "targetPort": 8080 }]);
        let mut objects = vec![
            // As `kubectl create secret --from-file` stores it.
            Cluster::create_secret(SECRET_NAME, &format!("{TOKEN}\n")),
            json!({
                "apiVersion": "v1",
                "kind": "Service",
                "metadata": { "name": "web" },
                "spec": { "selector": { "app": "web" }, "ports": ports },
            }),
        ];
        objects.extend(Cluster::create_account_and_policy(
            "alice",
            create_alice_spec(),
        ));
        objects.extend(Cluster::create_account_and_policy("bob", bob_spec));
        cluster.apply(&objects);

        let mut alice = create_server_pod("alice", Some("alice"));
        let command = json!(["sh", "-c", format!("{CALL_API}/init --fail")]);
        alice["spec"]["initContainers"] =
            json!([{ "name": "init", "image": Node::CLIENT_IMAGE, "command": command }]);
        let mut bob = Cluster::create_pod("bob", Some("bob"));
        bob["spec"]["securityContext"] = json!({ "runAsUser": 1000 });
        cluster.apply(&[alice, bob, create_server_pod("web", None)]);
        cluster.run_kubectl("wait --for=condition=Ready --timeout=3m pod/alice pod/bob pod/web");
        Self {
            web_address: cluster.run_kubectl("get pod web -o jsonpath={.status.podIP}"),
            cluster,
            api,
            broker,
        }
    }

    /// Returns whether `pod` can fetch `url`.
    pub fn can_fetch(&self, pod: &str, url: &str) -> bool {
        self.run_in_pod(pod, &format!("curl -sf --connect-timeout 2 {url}"))
            .stdout
            == "hello\n"
    }

    /// Calls the API from `pod`, and returns the `Authorization` header that arrived, if any.
    pub fn call_api(&self, pod: &str) -> Option<String> {
        let request_count = self.api.requests().len();
        self.run_in_pod(pod, CALL_API);
        let request = self.api.requests().into_iter().nth(request_count)?;
        request.header("authorization").map(str::to_owned)
    }

    /// Waits until the API receives `token` from `pod`.
    #[track_caller]
    pub fn wait_for_token(&self, pod: &str, token: &str) {
        let expected = Some(format!("Bearer {token}"));
        self.poll_until(token, || self.call_api(pod) == expected);
    }

    /// Asserts that `pod` can't call the API, once the proxy has applied the supervisor's changes.
    #[track_caller]
    pub fn assert_blocked(&self, pod: &str) {
        self.call_engine("/health");
        assert_eq!(self.call_api(pod), None);
    }

    /// Returns the response of the engine's API to a GET request for `path`.
    pub fn call_engine(&self, path: &str) -> String {
        self.run_script(&format!(
            "curl -sf --unix-socket /run/interceptor/control.sock localhost{path}"
        ))
    }

    /// Waits until an event of `pod` contains `text`.
    #[track_caller]
    pub fn wait_for_event(&self, pod: &str, text: &str) {
        let arguments = format!("get events --field-selector=involvedObject.name={pod}");
        self.wait_for_kubectl(&arguments, text);
    }

    /// Replaces the spec of alice's policy.
    pub fn set_alice_spec(&self, spec: Value) {
        self.apply(&Cluster::create_account_and_policy("alice", spec)[1..]);
    }
}

pub fn create_alice_spec() -> Value {
    let token = json!({ "secret": { "name": SECRET_NAME, "key": "token" } });
    json!({ "service": { "api": create_api_service(token) }, "allow": { "hosts": ["web"] } })
}

fn create_api_service(token: Value) -> Value {
    json!({ "hosts": ["api.example.com"], "inject": "bearer", "token": token })
}

/// Returns a pod that serves `hello` on port 8080, and is ready when kubelet can fetch it.
fn create_server_pod(name: &str, policy: Option<&str>) -> Value {
    let mut pod = Cluster::create_pod(name, policy);
    let container = &mut pod["spec"]["containers"][0];
    let script = "echo hello >/tmp/index.html && exec httpd -f -p 8080 -h /tmp";
    container["command"] = json!(["sh", "-c", script]);
    container["ports"] = json!([{ "name": "http", "containerPort": 8080 }]);
    container["readinessProbe"] =
        json!({ "httpGet": { "port": "http" }, "periodSeconds": 1, "timeoutSeconds": 30 });
    pod
}

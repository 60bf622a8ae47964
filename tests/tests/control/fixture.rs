//! A mock API behind the engine, and a listener that only an unrestricted sandbox can reach.

use std::fs;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use http::Response;
use interceptor_tests::snowflake::{self, Snowflake};
use interceptor_tests::sockets::{AddressFamily, SocketType};
use interceptor_tests::*;
use rustls::{ClientConnection, StreamOwned};
use serde_json::{Value, json};

pub const HOST: &str = "api.example.com";
pub const TOKEN: &str = "real-token-0123456789";

pub struct ControlFixture<'e> {
    env: &'e TestEnv,
    pub api: MockServer,
    /// The senders of the responses to `/stream`. Each response stays open until its sender is
    /// dropped.
    streams: Arc<Mutex<Vec<BodySender>>>,
    pub direct_listener: TcpListener,
}

impl<'e> ControlFixture<'e> {
    pub fn new(env: &'e TestEnv) -> Self {
        let streams = Arc::<Mutex<Vec<_>>>::default();
        let open_streams = Arc::clone(&streams);
        let api = MockServer::tls(env, &[HOST]).respond_with(move |request| {
            if !request.path().starts_with("/stream") {
                return text(200, "hello");
            }
            let (mut sender, body) = channel();
            let first_frame = hyper::body::Frame::data(Bytes::from("first\n\n"));
            sender.try_send(first_frame).unwrap();
            open_streams.lock().unwrap().push(sender);
            Response::new(body)
        });
        env.write("token", TOKEN);
        // The port is below the ephemeral range, so no other namespace has a socket on it.
        let direct_listener = TcpListener::bind("127.0.0.1:8099").unwrap();
        direct_listener.set_nonblocking(true).unwrap();
        Self {
            env,
            api,
            streams,
            direct_listener,
        }
    }

    pub fn write_policy(&self) -> PathBuf {
        self.write_policy_with(r#"token = { file = "token" }"#)
    }

    /// Writes a policy whose service table ends with `extra_toml`, which must set `token`.
    pub fn write_policy_with(&self, extra_toml: &str) -> PathBuf {
        let service = format!("hosts = [{HOST:?}]\ninject = \"bearer\"\nenv = \"API_KEY\"");
        let toml = format!("[service.api]\n{service}\n{extra_toml}");
        self.env.write_policy(&toml, &[&self.api])
    }

    /// Returns the policy as JSON for the control API, with `token` passed by value.
    pub fn build_policy_json(&self, token: &str) -> Value {
        json!({
            "service": { "api": {
                "hosts": [HOST], "inject": "bearer", "env": "API_KEY", "token": { "value": token },
            } },
            "upstream": {
                "ca_file": self.env.path("test-ca.pem"),
                "connect_to": { HOST: self.api.address() },
            },
        })
    }

    /// Creates a sandbox on the host network, and asserts that it can connect directly.
    pub fn create_unattached_sandbox(&self) -> Sandbox {
        let sandbox = Sandbox::on_host_network(self.env);
        assert!(self.can_connect_directly(&sandbox));
        sandbox
    }

    pub fn can_connect_directly(&self, sandbox: &Sandbox) -> bool {
        // A partial attachment drops packets, whereas a complete one fails `connect`. On loopback,
        // an allowed handshake completes before `connect` blocks, so the timeout doesn't depend on
        // load.
        let direct_listener = self.direct_listener.local_addr().unwrap();
        let attempt = connect_with_timeout(sandbox, direct_listener, Duration::from_secs(1));
        if attempt.is_ok() {
            wait_until("the direct connection", || {
                self.direct_listener.accept().is_ok()
            });
        }
        attempt.is_ok()
    }

    #[track_caller]
    pub fn assert_served(&self, sandbox: &Sandbox, token: &str) {
        let path = self.env.unique_name("/probe");
        assert_eq!(get(sandbox, &path).text(), "hello");
        let requests = self.api.requests();
        let request = requests.iter().find(|request| request.path() == path);
        let authorization = request.unwrap().header("authorization");
        assert_eq!(authorization, Some(format!("Bearer {token}").as_str()));
        assert!(!self.can_connect_directly(sandbox));
    }

    /// Asserts that `sandbox` reaches neither the engine nor the direct listener.
    #[track_caller]
    pub fn assert_blocked(&self, sandbox: &Sandbox) {
        assert!(!self.can_connect_directly(sandbox));
        assert_eq!(sandbox.resolve(HOST), None);
    }

    /// Completes each open response to `/stream` with a last chunk.
    pub fn finish_streams(&self) {
        for mut sender in self.streams.lock().unwrap().drain(..) {
            _ = self.env.block_on(sender.send_data("last\n\n".into()));
        }
    }
}

/// Connects from `sandbox` to `address`, with `timeout` on the connect, reads and writes.
pub fn connect_with_timeout(
    sandbox: &Sandbox,
    address: SocketAddr,
    timeout: Duration,
) -> io::Result<TcpStream> {
    let socket = TcpStream::from(sandbox.socket(AddressFamily::INET, SocketType::STREAM, None)?);
    socket.set_read_timeout(Some(timeout))?;
    socket.set_write_timeout(Some(timeout))?;
    socket.set_nodelay(true)?;
    rustix::net::connect(&socket, &address)?;
    Ok(socket)
}

pub fn get(sandbox: &Sandbox, path: &str) -> BufferedResponse {
    try_get(sandbox, path).unwrap()
}

pub fn try_get(sandbox: &Sandbox, path: &str) -> hyper::Result<BufferedResponse> {
    let bearer = format!("Bearer {}", sandbox.env("API_KEY"));
    let headers = [("authorization", bearer.as_str())];
    sandbox.http1(HOST).try_call("GET", path, &headers, "")
}

/// A request whose response is read incrementally, and whose I/O errors are returned.
pub struct StreamingRequest(TlsStream);

impl StreamingRequest {
    pub fn send(sandbox: &Sandbox, tcp: TcpStream, path: &str) -> io::Result<Self> {
        let tls =
            ClientConnection::new(tls_client(&sandbox.ca_pem(), &[]), HOST.try_into().unwrap());
        let mut stream = StreamOwned::new(tls.unwrap(), tcp);
        let placeholder = sandbox.env("API_KEY");
        let head =
            format!("Host: {HOST}\r\nAuthorization: Bearer {placeholder}\r\nConnection: close");
        stream.write_all(format!("GET {path} HTTP/1.1\r\n{head}\r\n\r\n").as_bytes())?;
        Ok(Self(stream))
    }

    /// Requests `path` and reads the first chunk. The response stays open until
    /// [`ControlFixture::finish_streams`].
    pub fn open_stream(sandbox: &Sandbox, path: &str) -> Self {
        let tcp = sandbox.tcp(HOST, 443).unwrap();
        let mut request = Self::send(sandbox, tcp, path).unwrap();
        let mut received = Vec::new();
        while !received.ends_with(b"first") {
            let mut byte = [0];
            request.0.read_exact(&mut byte).unwrap();
            received.extend(byte);
        }
        request
    }

    /// Reads until the connection is closed or fails. Returns an error only if the read times out.
    pub fn try_read_to_end(mut self) -> io::Result<String> {
        let mut bytes = Vec::new();
        match self.0.read_to_end(&mut bytes) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Err(error),
            _ => Ok(String::from_utf8_lossy(&bytes).into_owned()),
        }
    }

    #[track_caller]
    pub fn read_to_end(self) -> String {
        self.try_read_to_end()
            .expect("timed out reading the response")
    }
}

pub fn format_sandbox_url(sandbox: &Sandbox) -> String {
    format!("/v1/sandboxes/{}", sandbox.id())
}

pub fn build_placement(sandbox: &Sandbox) -> Value {
    let (cgroup, netns) = (sandbox.cgroup().path(), sandbox.netns());
    json!({ "cgroup": cgroup, "netns": netns, "host_network": netns.is_none() })
}

pub fn build_attach_body(sandbox: &Sandbox, policy: Value) -> Value {
    json!({ "policy": policy, "kit": { "dir": sandbox.kit() }, "placement": build_placement(sandbox) })
}

#[track_caller]
pub fn put(engine: &Engine, url: &str, body: &Value) -> Value {
    let response = engine.call_api("PUT", url, Some(body));
    assert_eq!(response.status, 200, "{response:?}");
    response.json()
}

#[track_caller]
pub fn assert_error(response: &BufferedResponse, status: u16, code: &str) {
    let actual = (response.status, &response.json()["error"]["code"]);
    assert_eq!(actual, (status, &json!(code)), "{response:?}");
}

/// Returns the state of `sandbox`, or `None` if the engine has no such sandbox.
pub fn get_state(engine: &Engine, sandbox: &Sandbox) -> Option<String> {
    let status = engine
        .call_api("GET", &format_sandbox_url(sandbox), None)
        .json();
    status["state"].as_str().map(str::to_owned)
}

pub fn get_record_path(engine: &Engine, sandbox: &Sandbox) -> PathBuf {
    let name = format!("sandboxes/{}.json", sandbox.id());
    engine.state_dir().join(name)
}

/// Returns the sorted paths of all files and directories under `dir`.
pub fn list_files_recursive(dir: &Path) -> Vec<PathBuf> {
    let mut paths = Vec::new();
    // The engine may remove a directory concurrently.
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        paths.extend(list_files_recursive(&entry.path()));
        paths.push(entry.path());
    }
    paths.sort();
    paths
}

/// Returns the state files, pins and CDI files that persist the sandboxes of `engine`.
pub fn list_state_files(engine: &Engine) -> Vec<PathBuf> {
    let dirs = [engine.state_dir(), engine.pin_dir(), "/run/cdi".into()];
    // The audit journal belongs to the engine's process, and has a new name after each start.
    let journal_directory = engine.state_dir().join("journal");
    let paths = dirs.iter().flat_map(|dir| list_files_recursive(dir));
    paths
        .filter(|path| !path.starts_with(&journal_directory))
        .collect()
}

/// Opens a session as a driver would.
#[track_caller]
pub fn log_in(sandbox: &Sandbox, account: &Snowflake) {
    let before = account.open_session_count();
    let login = json!({ "data": {
        "ACCOUNT_NAME": snowflake::ACCOUNT,
        "AUTHENTICATOR": "OAUTH",
        "TOKEN": sandbox.env("SNOWFLAKE_TOKEN"),
    } });
    let response = sandbox.http1(snowflake::HOST).call(
        "POST",
        "/session/v1/login-request",
        &[("content-type", "application/json")],
        login.to_string(),
    );
    assert_eq!(account.open_session_count(), before + 1, "{response:?}");
}

/// Sets the stop flag of a load when dropped, including during a panic.
pub struct StopOnDrop<'a>(pub &'a AtomicBool);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

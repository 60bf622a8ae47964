//! A client of the control API.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use http::header::{CONTENT_TYPE, HOST};
use http::{Method, Request};
use interceptor_proxy::base::http_call;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::net::UnixStream;

use crate::kit::ArchiveFormat;
use crate::registry::error::Failure;
use crate::registry::filter::SandboxFilter;
use crate::registry::id::SandboxId;
use crate::registry::state_directory::SOCKET;
use crate::registry::types::{
    Binding, DeletedTemplates, Detached, NewSandbox, NewTemplate, Placement, PolicyUpdate,
    RedactedPolicy, Renewal, SandboxSelector, Sandboxes, Setup, Status, Template, Templates,
};

/// Exceeds the timeout of a credential source, which the engine waits for.
const CALL_TIMEOUT: Duration = Duration::from_secs(120);
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const RETRY_INTERVAL: Duration = Duration::from_millis(20);
const PARSE_ERROR: &str = "cannot read the engine's answer; restart it if it is an older version";

pub struct Client {
    socket: PathBuf,
}

impl Client {
    pub fn new(state_dir: &Path) -> Self {
        Self {
            socket: state_dir.join(SOCKET),
        }
    }

    pub async fn create(&self, id: &SandboxId, sandbox: &NewSandbox) -> Result<Setup> {
        self.put(format!("/v1/sandboxes/{id}"), sandbox).await
    }

    /// Attaches a prepared sandbox to a container whose configuration the caller has validated.
    pub async fn attach_prepared(&self, id: &SandboxId, placement: &Placement) -> Result<Status> {
        self.put(format!("/v1/sandboxes/{id}/placement"), placement)
            .await
    }

    pub async fn update(&self, id: &SandboxId, update: &PolicyUpdate) -> Result<Setup> {
        self.put(format!("/v1/sandboxes/{id}/policy"), update).await
    }

    pub async fn detach(&self, selection: &SandboxSelector, release: bool) -> Result<Detached> {
        let target = match selection {
            SandboxSelector::Id(id) => format!("/v1/sandboxes/{id}?release={release}"),
            SandboxSelector::Subject(subject) => {
                let subject: String = form_urlencoded::byte_serialize(subject.as_bytes()).collect();
                format!("/v1/sandboxes?subject={subject}&release={release}")
            }
        };
        self.call(Method::DELETE, &target, Vec::new()).await
    }

    /// Returns the sandboxes that match `filter`.
    pub async fn list(&self, filter: &SandboxFilter) -> Result<Sandboxes> {
        let labels = (filter.labels.iter()).map(|(key, value)| ("label", format!("{key}={value}")));
        let query = form_urlencoded::Serializer::new(String::new())
            .extend_pairs(filter.subject.as_ref().map(|it| ("subject", it)))
            .extend_pairs(labels)
            .extend_pairs(filter.state.map(|it| ("state", it.as_str())))
            .extend_pairs(filter.unbound.map(|it| ("unbound", it.to_string())))
            .finish();
        self.get(format!("/v1/sandboxes?{query}")).await
    }

    /// Gives the unbound sandbox `id` its subject and its credentials.
    pub async fn bind(&self, id: &SandboxId, binding: &Binding) -> Result<Setup> {
        self.put(format!("/v1/sandboxes/{id}/subject"), binding)
            .await
    }

    /// Sets the time to live of the sandbox `id`, counted from now.
    pub async fn renew(&self, id: &SandboxId, renewal: &Renewal) -> Result<Status> {
        self.put(format!("/v1/sandboxes/{id}/ttl"), renewal).await
    }

    /// Returns the policy of the sandbox `id`, without secrets.
    pub async fn get_policy(&self, id: &SandboxId) -> Result<RedactedPolicy> {
        self.get(format!("/v1/sandboxes/{id}/policy")).await
    }

    /// Returns the kit of the sandbox `id` as one file in `format`.
    pub async fn export_kit(&self, id: &SandboxId, format: ArchiveFormat) -> Result<Bytes> {
        let target = format!("/v1/sandboxes/{id}/kit?format={}", format.as_str());
        self.send_request(Method::GET, &target, Vec::new()).await
    }

    /// Stores a sandbox's CA and placeholders as the template `name`.
    pub async fn save_template(&self, name: &SandboxId, source: &NewTemplate) -> Result<Template> {
        self.put(format!("/v1/templates/{name}"), source).await
    }

    /// Returns every template.
    pub async fn list_templates(&self) -> Result<Templates> {
        self.get("/v1/templates".to_owned()).await
    }

    /// Deletes the template `name`, if it exists.
    pub async fn delete_template(&self, name: &SandboxId) -> Result<DeletedTemplates> {
        let target = format!("/v1/templates/{name}");
        self.call(Method::DELETE, &target, Vec::new()).await
    }

    async fn get<T: DeserializeOwned>(&self, target: String) -> Result<T> {
        self.call(Method::GET, &target, Vec::new()).await
    }

    async fn put<T: DeserializeOwned>(&self, target: String, body: &impl Serialize) -> Result<T> {
        let body = serde_json::to_vec(body)?;
        self.call(Method::PUT, &target, body).await
    }

    async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        target: &str,
        body: Vec<u8>,
    ) -> Result<T> {
        let body = self.send_request(method, target, body).await?;
        serde_json::from_slice(&body).context(PARSE_ERROR)
    }

    /// Returns the body of a successful response.
    async fn send_request(&self, method: Method, target: &str, body: Vec<u8>) -> Result<Bytes> {
        let request = Request::builder()
            .method(method)
            .uri(target)
            .header(HOST, "localhost")
            .header(CONTENT_TYPE, "application/json")
            .body(Bytes::from(body))?;
        let stream = self.connect().await?;
        let response = http_call::send_request(stream, request, usize::MAX);
        let response = tokio::time::timeout(CALL_TIMEOUT, response)
            .await
            .unwrap_or_else(|elapsed| Err(elapsed.into()))
            .context("the engine did not answer; it is safe to repeat the command")?;

        let (status, body) = (response.status(), response.into_body());
        if !status.is_success() {
            let failure: Failure = serde_json::from_slice(&body).context(PARSE_ERROR)?;
            return Err(failure.error.into());
        }
        Ok(body)
    }

    async fn connect(&self) -> Result<UnixStream> {
        let socket = self.socket.display();
        let stream = self
            .connect_with_retry()
            .await
            .map_err(|error| match error.kind() {
                ErrorKind::NotFound | ErrorKind::ConnectionRefused => anyhow!(
                    "no engine is listening on {socket}; start `interceptor serve`, or give its \
                     --state-dir"
                ),
                ErrorKind::PermissionDenied => anyhow!("only root may use {socket}; use sudo"),
                _ => anyhow!("cannot connect to {socket}: {error}"),
            })?;
        // Requests can contain tokens.
        ensure!(
            stream.peer_cred()?.uid() == 0,
            "{socket} is not served by root, so it is not the engine; check --state-dir"
        );
        Ok(stream)
    }

    /// A socket that refuses connections was left by a crash, so a restart is probably imminent.
    async fn connect_with_retry(&self) -> io::Result<UnixStream> {
        let mut attempt = UnixStream::connect(&self.socket).await;
        if (attempt.as_ref()).is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused) {
            let deadline = Instant::now() + RECONNECT_TIMEOUT;
            while attempt.is_err() && Instant::now() < deadline {
                tokio::time::sleep(RETRY_INTERVAL).await;
                attempt = UnixStream::connect(&self.socket).await;
            }
        }
        attempt
    }
}

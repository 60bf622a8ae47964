//! Serves the control API over HTTP.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderValue, Method, Request, Response};
use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::timeout;

use super::call_tracker::CallState;
use super::openapi;
use super::route::Call;
use super::status::get_http_status;
use crate::metrics;
use crate::registry::Registry;
use crate::registry::error::{ApiError, ErrorCode, Failure, WithCode};
use interceptor_proxy::base::unique_keys::UniqueKeys;

const MAX_BODY_BYTES: usize = 4 << 20;
pub(super) const READ_TIMEOUT: Duration = Duration::from_secs(30);

type ApiResponse = Response<Full<Bytes>>;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Caller {
    Root,
    OtherUser,
    MetricsClient,
}

/// Serves the calls on `stream`, and records their progress in `state`.
pub(super) async fn serve_connection(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    state: Option<Arc<CallState>>,
    caller: Caller,
    registry: Arc<Registry>,
) {
    let service = service_fn(|request| async {
        let call = handle_request(request, caller, &registry);
        let response = match &state {
            Some(state) => state.run_call(call).await,
            None => call.await,
        };
        Ok::<_, Infallible>(response.unwrap_or_else(create_error_response))
    });
    let result = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(READ_TIMEOUT)
        .half_close(true)
        .keep_alive(caller == Caller::Root)
        .serve_connection(TokioIo::new(stream), service)
        .await;
    if let Err(error) = result {
        tracing::debug!("a control connection failed: {error}");
    }
}

async fn handle_request(
    request: Request<Incoming>,
    caller: Caller,
    registry: &Arc<Registry>,
) -> Result<ApiResponse, ApiError> {
    let call = Call::parse(request.method(), request.uri())?;
    if !(caller == Caller::Root || caller == Caller::MetricsClient && call.is_public()) {
        return Err(ErrorCode::Forbidden.with_message("only root may call this, on control.sock"));
    }
    let is_change = request.method() != Method::GET;
    let body = request.into_body();
    let result = run_call(call, body, registry).await;
    if is_change {
        // Also after an error, which may have left part of the change in effect.
        registry.synchronize().await;
    }
    result
}

async fn run_call(
    call: Call,
    body: Incoming,
    registry: &Arc<Registry>,
) -> Result<ApiResponse, ApiError> {
    Ok(match call {
        Call::Health => create_json_response(&registry.check_health().await?),
        Call::Metrics => create_response(
            metrics::CONTENT_TYPE,
            registry.render_metrics().await.into_bytes(),
        ),
        Call::OpenApi => create_json_response(&openapi::document()),
        Call::List(filter) => create_json_response(&registry.list(&filter).await),
        Call::Show(id) => create_json_response(&registry.get_status(&id).await?),
        Call::Create(id) => {
            create_json_response(&registry.create(id, read_json(body).await?).await?)
        }
        Call::Place(id) => {
            create_json_response(&registry.attach_prepared(&id, read_json(body).await?)?)
        }
        Call::Update(id) => {
            create_json_response(&registry.update(&id, read_json(body).await?).await?)
        }
        Call::ShowPolicy(id) => create_json_response(&registry.get_policy(&id)?),
        Call::Bind(id) => create_json_response(&registry.bind(&id, read_json(body).await?).await?),
        Call::Renew(id) => {
            create_json_response(&registry.renew(&id, read_json(body).await?).await?)
        }
        Call::ExportKit(id, format) => {
            create_response(format.media_type(), registry.export_kit(&id, format)?)
        }
        Call::ListTemplates => create_json_response(&registry.list_templates()?),
        Call::SaveTemplate(name) => {
            create_json_response(&registry.save_template(name, read_json(body).await?)?)
        }
        Call::DeleteTemplate(name) => create_json_response(&registry.delete_template(name)?),
        Call::Detach { selection, release } => {
            create_json_response(&registry.detach(&selection, release).await?)
        }
    })
}

async fn read_json<T: DeserializeOwned>(body: Incoming) -> Result<T, ApiError> {
    let body = timeout(READ_TIMEOUT, Limited::new(body, MAX_BODY_BYTES).collect())
        .await
        .map_err(|_| ErrorCode::InvalidRequest.with_message("the body did not arrive in time"))?
        .map_err(|error| match error.is::<LengthLimitError>() {
            true => ErrorCode::RequestTooLarge
                .with_message(format!("a body may have at most {MAX_BODY_BYTES} bytes")),
            false => ErrorCode::InvalidRequest.with_message(error),
        })?;
    // Read as a value first: serde's message for a body of the wrong type would quote all of it.
    let body = body.to_bytes();
    let object = serde_json::from_slice(&body)
        .context("the body is not JSON")
        .with_code(ErrorCode::InvalidRequest)?;
    serde_json::from_slice::<UniqueKeys<false>>(&body)
        .context("the body can be read in more than one way")
        .with_code(ErrorCode::InvalidRequest)?;
    if !matches!(object, Value::Object(_)) {
        return Err(ErrorCode::InvalidRequest.with_message("the body must be a JSON object"));
    }
    serde_path_to_error::deserialize(object).with_code(ErrorCode::InvalidRequest)
}

fn create_error_response(error: ApiError) -> ApiResponse {
    let status = get_http_status(error.code);
    let mut response = create_json_response(&Failure { error });
    *response.status_mut() = status;
    response
}

fn create_json_response(body: &impl Serialize) -> ApiResponse {
    match serde_json::to_string(body) {
        Ok(text) => create_response("application/json", (text + "\n").into_bytes()),
        Err(error) => create_error_response(ErrorCode::Internal.with_message(error)),
    }
}

fn create_response(media_type: &'static str, body: Vec<u8>) -> ApiResponse {
    let mut response = Response::new(Full::from(body));
    let media_type = HeaderValue::from_static(media_type);
    response.headers_mut().insert(CONTENT_TYPE, media_type);
    response
}

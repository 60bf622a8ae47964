//! Starts the shared resources. Whatever needs a file gets it from the supervisor.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::runtime::Handle;

use crate::audit::{AuditLog, Event, EventKind, Journal, LogFile};
use crate::base::rate_limiter::RateLimiter;
use crate::dial;
use crate::ipc::{Caller, ProxySettings, RefusalReport, Request};
use crate::sandbox::Resources;

/// Bounds each text in a [`RefusalReport`].
const MAX_REPORT_FIELD_BYTES: usize = 2048;
const MIN_ACTIVITY_REPORT_INTERVAL: Duration = Duration::from_secs(1);

/// Runs [`Command::Start`](crate::ipc::Command::Start).
pub(super) fn start_resources(
    settings: ProxySettings,
    descriptors: Vec<OwnedFd>,
    supervisor: &Arc<Caller<Request>>,
) -> Result<Arc<Resources>> {
    let audit = match settings.max_journal_bytes {
        Some(max_journal_bytes) => open_audit_log(descriptors, max_journal_bytes, supervisor)?,
        None => AuditLog::new(None, None)?,
    };
    if settings.reports_refusals {
        let supervisor = supervisor.clone();
        audit.set_refusal_observer(move |event| {
            if let Some(report) = create_report(event) {
                supervisor.send(&Request::ReportRefusal(report), Vec::new());
            }
        });
    }
    tokio::spawn(report_activity(audit.clone(), supervisor.clone()));
    let (caller, runtime, limiter) = (supervisor.clone(), Handle::current(), RateLimiter::new(1));
    dial::set_lookup_hook(move || {
        if limiter.try_acquire() {
            let reply = caller.call::<()>(&Request::RefreshResolverFiles, Vec::new());
            // The lookup then uses the earlier copies.
            runtime.block_on(reply).ok();
        }
    });
    Resources::start(settings, audit, supervisor.clone())
}

async fn report_activity(audit: AuditLog, supervisor: Arc<Caller<Request>>) {
    loop {
        audit.wait_for_activity().await;
        supervisor.send(&Request::ReportActivity, Vec::new());
        tokio::time::sleep(MIN_ACTIVITY_REPORT_INTERVAL).await;
    }
}

fn open_audit_log(
    descriptors: Vec<OwnedFd>,
    max_journal_bytes: u64,
    supervisor: &Arc<Caller<Request>>,
) -> Result<AuditLog> {
    let descriptors = <[OwnedFd; 2]>::try_from(descriptors).ok();
    let [log, journal] = descriptors.context("the audit log's descriptors are missing")?;
    let (supervisor, runtime, mut first_log) = (supervisor.clone(), Handle::current(), Some(log));
    // After the first call, this runs on the audit thread.
    let open_log = move || {
        if let Some(log) = first_log.take() {
            return Ok(File::from(log));
        }
        let reply = runtime.block_on(supervisor.call::<()>(&Request::OpenAuditLog, Vec::new()));
        let log = reply.and_then(|((), mut descriptors)| {
            descriptors
                .pop()
                .context("the process has no free file descriptor")
        });
        log.map(File::from).map_err(io::Error::other)
    };
    let log = LogFile::new(open_log).context("can't write the audit log")?;
    let journal = Journal::create(journal.into(), max_journal_bytes).context(
        "cannot create an audit journal; its directory must be writable and have 256 KiB free",
    )?;
    AuditLog::new(Some(log), Some(journal))
}

fn create_report(event: &Event<'_>) -> Option<RefusalReport> {
    let refusal = event.refusal?;
    let truncate = |mut text: String| {
        text.truncate(text.floor_char_boundary(MAX_REPORT_FIELD_BYTES));
        text
    };
    Some(RefusalReport {
        attempt: truncate(match event.kind {
            EventKind::Request => format!("{} {}{}", event.method, event.host, event.path),
            EventKind::Lookup => format!("the lookup of {}", event.host),
            EventKind::Connection => event.host.to_owned(),
        }),
        cause: truncate(refusal.to_string()),
        remedy: refusal.remedy.as_deref().map(str::to_owned).map(truncate),
    })
}

//! The engine's metrics. Every label comes from a closed set, so no sandbox can add a series.

use std::fmt;
use std::iter::zip;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, MetricEncoder, NoLabelSet, text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;

use interceptor_proxy::audit::{DURATION_BOUNDS, Decision, EngineCounters, EventKind};
use interceptor_proxy::base::refusal::Reason;
use interceptor_proxy::ipc::ResourceUsage;

use crate::credential::get_fetch_counts;

/// The media type of the output of [`render`].
pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// Returns the metrics in the Prometheus text format. Series with the value 0 are included, so that
/// an alert detects their first increase.
pub fn render(
    counters: &EngineCounters,
    usage: ResourceUsage,
    is_log_writable: bool,
    sandboxes_by_state: &[(&'static str, usize)],
) -> String {
    let mut registry = Registry::with_prefix("interceptor");
    registry.register_collector(Box::new(Snapshot {
        counters: counters.clone(),
        usage,
        is_log_writable,
        sandboxes: sandboxes_by_state.to_vec(),
    }));
    let mut output = String::new();
    text::encode(&mut output, &registry).expect("writing to a String cannot fail");
    output
}

#[derive(Debug)]
struct Snapshot {
    counters: EngineCounters,
    usage: ResourceUsage,
    is_log_writable: bool,
    sandboxes: Vec<(&'static str, usize)>,
}

impl Collector for Snapshot {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        use MetricType::{Counter, Gauge, Histogram};
        let counters = &self.counters;

        let help = "Requests, refused lookups, and connections that were relayed or refused.";
        let mut events = encoder.encode_descriptor("events_total", help, None, Counter)?;
        for kind in EventKind::ALL {
            for decision in Decision::ALL {
                let labels = [("kind", kind.as_str()), ("decision", decision.as_str())];
                encode_sample(&mut events, &labels, counters.events(kind, decision))?;
            }
        }

        let help = "Events that were refused or aborted.";
        let mut refusals = encoder.encode_descriptor("refusals_total", help, None, Counter)?;
        for reason in Reason::ALL {
            encode_sample(
                &mut refusals,
                &[("reason", reason.as_str())],
                counters.refusals(reason),
            )?;
        }

        let help = "Bytes of request and response bodies.";
        let mut bytes = encoder.encode_descriptor("relayed_bytes_total", help, None, Counter)?;
        encode_sample(
            &mut bytes,
            &[("direction", "request")],
            counters.request_bytes,
        )?;
        encode_sample(
            &mut bytes,
            &[("direction", "response")],
            counters.response_bytes,
        )?;

        let help = "Time from a request's head to the end of its response.";
        let buckets: Vec<_> = zip(DURATION_BOUNDS, counters.requests_by_duration).collect();
        let request_count = counters.requests_by_duration.iter().sum();
        let seconds = counters.request_time.as_secs_f64();
        encoder
            .encode_descriptor("request_duration_seconds", help, None, Histogram)?
            .encode_histogram::<NoLabelSet>(seconds, request_count, &buckets, None)?;

        let help = "Registered sandboxes.";
        let mut sandboxes = encoder.encode_descriptor("sandboxes", help, None, Gauge)?;
        for &(state, count) in &self.sandboxes {
            encode_sample(&mut sandboxes, &[("state", state)], count as u64)?;
        }

        let help = "Open connections from sandboxes, and open HTTP connections to upstreams.";
        let mut connections = encoder.encode_descriptor("open_connections", help, None, Gauge)?;
        for (peer, count) in [
            ("sandbox", self.usage.sandbox_connections),
            ("upstream", self.usage.upstream_connections),
        ] {
            encode_sample(&mut connections, &[("peer", peer)], count as u64)?;
        }

        for (name, help, bytes) in [
            (
                "buffered_bytes",
                "Bytes reserved from --max-buffered-bytes.",
                self.usage.buffered_bytes,
            ),
            (
                "heap_bytes",
                "Heap memory that the sandboxes' traffic holds.",
                self.usage.heap_bytes,
            ),
        ] {
            (encoder.encode_descriptor(name, help, None, Gauge)?).encode_gauge(&(bytes as i64))?;
        }

        let help = "Fetches from token sources.";
        let mut refreshes =
            encoder.encode_descriptor("credential_refreshes_total", help, None, Counter)?;
        for (result, count) in get_fetch_counts() {
            encode_sample(&mut refreshes, &[("result", result)], count)?;
        }

        let help = "0 while requests are refused because the audit log cannot be written.";
        encoder
            .encode_descriptor("audit_log_writable", help, None, Gauge)?
            .encode_gauge(&i64::from(self.is_log_writable))
    }
}

/// Encodes `value` as a gauge sample. The library's counter encoding follows OpenMetrics, which
/// appends a suffix to the family's name; `promtool` and the Prometheus text format expect none.
fn encode_sample(
    family: &mut MetricEncoder<'_>,
    labels: &[(&str, &str)],
    value: u64,
) -> fmt::Result {
    family
        .encode_family(&labels)?
        .encode_gauge(&value.cast_signed())
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use interceptor_proxy::audit::{AuditLog, Event, SandboxIdentity};

    #[test]
    fn event_changes_values_without_adding_series() {
        let log = AuditLog::new(None, None).unwrap();
        let before = render(
            &log.sum_counters(),
            ResourceUsage::default(),
            true,
            &[("attached", 0)],
        );
        log.create_recorder(&SandboxIdentity::default(), 1)
            .record(&Event {
                host: "example.com",
                refusal: Some(&Reason::SecretReflected.with_message("no")),
                duration: Duration::from_millis(20),
                ..Event::default()
            });
        let after = render(
            &log.sum_counters(),
            ResourceUsage::default(),
            true,
            &[("attached", 1)],
        );
        assert_eq!(before.lines().count(), after.lines().count());
        let changed = zip(before.lines(), after.lines()).filter(|(old, new)| old != new);
        let changed: Vec<_> = changed.map(|(_, new)| new).collect();
        for line in [
            r#"interceptor_events_total{kind="request",decision="rejected"} 1"#,
            r#"interceptor_refusals_total{reason="secret_reflected"} 1"#,
            r#"interceptor_request_duration_seconds_bucket{le="0.025"} 1"#,
            r#"interceptor_request_duration_seconds_bucket{le="+Inf"} 1"#,
            r#"interceptor_sandboxes{state="attached"} 1"#,
        ] {
            assert!(changed.contains(&line), "{line} is not in {changed:#?}");
        }
    }
}

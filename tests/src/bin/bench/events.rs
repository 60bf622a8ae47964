//! Server-sent events at equal delivery.
//!
//! The upstream sends an event only after the client has received the previous one. So no proxy can
//! save CPU time by batching events, and one that buffers an event fails the scenario.

use std::io::{self, BufRead, BufReader, Read};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

use bytes::Bytes;
use interceptor_tests::{BodySender, TlsStream};

use crate::cases::{self, Case};
use crate::harness::BenchHarness;
use crate::proxy::{ProxyKind, ProxyUnderTest};
use crate::report::Row;
use crate::samples::{Samples, to_micros};

const STREAM_COUNT: usize = 32;
/// The time between two events of one stream.
const EVENT_INTERVAL: Duration = Duration::from_millis(20);
/// The number of events on each stream before the next proxy has its time slice.
const EVENTS_PER_SLICE: usize = 5;
const DELIVERY_TIMEOUT: Duration = Duration::from_secs(10);

/// Both ends of one response.
struct EventStream {
    sender: BodySender,
    client: BufReader<TlsStream>,
}

impl EventStream {
    fn open(
        harness: &BenchHarness,
        proxy: &ProxyUnderTest,
        case: &Case,
        senders: &Receiver<BodySender>,
    ) -> Self {
        let client = proxy.send_head(harness.env, case, "Accept: text/event-stream\r\n", 200);
        (client
            .get_ref()
            .sock
            .set_read_timeout(Some(DELIVERY_TIMEOUT)))
        .unwrap();
        let sender = senders.recv().unwrap();
        Self { sender, client }
    }

    /// Sends `event`, and returns once the client has all of it.
    fn deliver_event(&mut self, event: &Bytes) -> io::Result<()> {
        let frame = http_body::Frame::data(event.clone());
        assert!(
            self.sender.try_send(frame).is_ok(),
            "the upstream's connection has closed"
        );
        let mut received = Vec::new();
        while received.len() < event.len() {
            received.extend(self.read_chunk()?);
        }
        assert_eq!(&received, event);
        Ok(())
    }

    fn read_chunk(&mut self) -> io::Result<Vec<u8>> {
        let mut size_line = String::new();
        self.client.read_line(&mut size_line)?;
        let size = usize::from_str_radix(size_line.trim_end(), 16).map_err(io::Error::other)?;
        let mut chunk = vec![0; size + "\r\n".len()];
        self.client.read_exact(&mut chunk)?;
        chunk.truncate(size);
        Ok(chunk)
    }
}

/// Delivers each of `events` on each of `streams`, evenly spaced in time.
fn run_slice(kind: ProxyKind, streams: &mut [EventStream], events: &[Bytes]) {
    let spacing = EVENT_INTERVAL / STREAM_COUNT as u32;
    for event in events {
        for stream in &mut *streams {
            let start = Instant::now();
            if let Err(error) = stream.deliver_event(event) {
                panic!("{kind} didn't deliver an event within {DELIVERY_TIMEOUT:?}: {error}");
            }
            thread::sleep(spacing.saturating_sub(start.elapsed()));
        }
    }
}

pub fn measure(harness: &BenchHarness) -> Vec<Row> {
    let (body_senders, senders) = mpsc::channel();
    let case = cases::events(body_senders);
    harness.origin.set_case(&case);
    let proxies = harness.select_proxies(&[ProxyKind::Nginx]);
    let open_streams = |proxy: &&ProxyUnderTest| {
        let streams = (0..STREAM_COUNT).map(|_| EventStream::open(harness, proxy, &case, &senders));
        streams.collect::<Vec<_>>()
    };
    let mut streams: Vec<_> = proxies.iter().map(open_streams).collect();

    let mut events = cases::generate_events();
    let mut run_slices = |slice_count: usize| {
        for _ in 0..slice_count {
            let events: Vec<_> = events.by_ref().take(EVENTS_PER_SLICE).collect();
            for (proxy, streams) in proxies.iter().zip(&mut streams) {
                run_slice(proxy.kind, streams, &events);
            }
        }
    };
    run_slices(1);

    let slice_duration = EVENT_INTERVAL * EVENTS_PER_SLICE as u32;
    let slice_count = harness.run_duration().div_duration_f64(slice_duration) as usize;
    let event_count = (slice_count * EVENTS_PER_SLICE * STREAM_COUNT) as f64;
    let mut costs = vec![Vec::new(); proxies.len()];
    for _ in 0..harness.rounds() {
        let start_times: Vec<_> = proxies.iter().map(|proxy| proxy.read_cpu_time()).collect();
        run_slices(slice_count);
        for (index, proxy) in proxies.iter().enumerate() {
            costs[index].push(to_micros(proxy.read_cpu_time() - start_times[index]) / event_count);
        }
    }
    let kinds = proxies.iter().map(|proxy| proxy.kind);
    let measurements = kinds
        .zip(costs.into_iter().map(Samples::from_iter))
        .collect();
    let title = "CPU per event, as a model sends it (µs)";
    Row::compare_with_peers(title, &measurements, Some([1.0, 1.2]))
}

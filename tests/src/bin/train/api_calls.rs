//! HTTP calls to services and to allowed hosts: most of the workload.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::join_all;
use http::Request;
use interceptor_tests::{Client, MockServer, Sandbox, TestEnv};

use crate::Training;
use crate::catalog::{self, Api};
use crate::content::Generator;
use crate::exchange::{Exchange, serve_exchanges};

/// The number of distinct exchanges of a [`Phase`], unless it sends fewer requests.
const MAX_EXCHANGE_COUNT: usize = 24;

/// How a client spreads its requests.
#[derive(Clone, Copy)]
enum Connections {
    /// This many HTTP/1.1 connections, each kept alive.
    Http1(usize),
    /// This many concurrent streams on one HTTP/2 connection.
    Http2(usize),
    /// A new HTTP/1.1 connection for each request.
    OnePerRequest,
}

/// An API, the generator of its exchanges, its clients, and their total number of requests.
type Phase = (
    Api,
    fn(&mut Generator, usize) -> Exchange,
    Connections,
    usize,
);

const PHASES: &[Phase] = {
    use Connections::*;
    use catalog::*;
    &[
        (TRACKER, create_ticket_call, Http1(1), 4000),
        (TRACKER, create_ticket_call, Http1(12), 10_000),
        (TRACKER, create_ticket_call, Http2(6), 4000),
        (TRACKER, create_ticket_call, OnePerRequest, 900),
        (TRACKER, create_sealed_call, Http1(2), 300),
        (SEARCH, create_search_call, Http1(3), 1500),
        (SEARCH, create_search_call, Http2(10), 3000),
        (REGISTRY, create_metadata_call, Http1(5), 1500),
        (WAREHOUSE, create_small_statement, Http1(9), 8000),
        (WAREHOUSE, create_small_statement, Http2(12), 4000),
        (WAREHOUSE, create_small_statement, OnePerRequest, 300),
        (WAREHOUSE, create_large_statement, Http1(2), 60),
        (WAREHOUSE, create_result_download, Http1(3), 60),
        (MODEL, create_completion, Http2(5), 1500),
        (MODEL, create_event_stream, Http2(12), 60),
        (MODEL, create_event_stream, Http1(12), 180),
        (TRACKER, create_download, Http1(2), 100),
        (TRACKER, create_upload, Http1(2), 100),
        (MODEL, create_download, Http2(2), 30),
        (MODEL, create_upload, Http2(2), 30),
        (REGISTRY, create_download, Http1(2), 30),
        (BEDROCK, create_completion, Http1(3), 600),
        (BUCKET, create_object_call, Http1(3), 600),
    ]
};

pub fn run_calls(training: &mut Training) {
    let (mut generator, mut exchanges) = (Generator::default(), Vec::new());
    let mut index_ranges = Vec::new();
    for &(_, create_exchange, _, full_count) in PHASES {
        let start = exchanges.len();
        let exchange_count = training.scale_count(full_count).min(MAX_EXCHANGE_COUNT);
        exchanges.extend((0..exchange_count).map(|index| create_exchange(&mut generator, index)));
        index_ranges.push(start..exchanges.len());
    }
    let (env, exchanges) = (training.env, Arc::<[_]>::from(exchanges));
    let http1_builder = MockServer::tls(env, &catalog::HTTP1_HOSTS).alpn(&["http/1.1"]);
    let http2_builder = MockServer::tls(env, &catalog::HTTP2_HOSTS);
    let servers = [http1_builder, http2_builder].map(|it| serve_exchanges(it, exchanges.clone()));
    let policy = catalog::write_policy(env, &servers.each_ref());
    let sandboxes = [(); 3].map(|()| training.engine.create_sandbox(&policy));

    let phases = PHASES.iter().zip(index_ranges);
    for ((&(api, _, connections, full_count), indexes), sandbox) in
        phases.zip(sandboxes.iter().cycle())
    {
        let request_count = training.scale_count(full_count);
        let caller = Caller::new(api, sandbox, &exchanges, indexes);
        match connections {
            Connections::Http1(count) => {
                let clients = (0..count).map(|_| sandbox.http1(api.host));
                caller.send_requests(env, clients.collect(), 0..request_count);
            }
            Connections::Http2(count) => {
                let client = sandbox.http2(api.host);
                let clients = (0..count).map(|_| client.share());
                caller.send_requests(env, clients.collect(), 0..request_count);
            }
            Connections::OnePerRequest => {
                for index in 0..request_count {
                    caller.send_requests(env, vec![sandbox.http1(api.host)], index..index + 1);
                }
            }
        }
    }
}

/// The exchanges of one phase, each with its authorized request.
struct Caller<'a>(Vec<(&'a Exchange, Request<Bytes>)>);

impl<'a> Caller<'a> {
    fn new(api: Api, sandbox: &Sandbox, exchanges: &'a [Exchange], indexes: Range<usize>) -> Self {
        let prepare_call = |index: usize| {
            let mut request = exchanges[index].build_request(index);
            (api.credential).add_to_request(&mut request, api.host, sandbox);
            (&exchanges[index], request)
        };
        Self(indexes.map(prepare_call).collect())
    }

    /// Sends a request for each of `sequence_numbers`, from all of `clients` concurrently.
    fn send_requests(&self, env: &TestEnv, clients: Vec<Client>, sequence_numbers: Range<usize>) {
        let sequence_numbers = RefCell::new(sequence_numbers);
        let take_next_number = || sequence_numbers.borrow_mut().next();
        let run_client = |mut client: Client| async move {
            while let Some(number) = take_next_number() {
                let (exchange, request) = &self.0[number % self.0.len()];
                exchange.send_request(&mut client, request.clone()).await;
            }
        };
        env.block_on(join_all(clients.into_iter().map(run_client)));
    }
}

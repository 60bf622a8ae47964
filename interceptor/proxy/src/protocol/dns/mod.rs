//! The sandbox's DNS server. It answers from the policy and forwards no query, so no name that
//! the sandbox chose leaves the host. The SRV and TXT records of a listed name
//! come from the engine's own lookup.

mod answer;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};
use tokio::time::timeout;

use crate::base::scheduler;
use crate::sandbox::Sandbox;
use answer::{Answer, MAX_QUERY_BYTES, PendingAnswer, Transport, answer_query};

/// The time that a TCP client has to send each query and read its response.
const TCP_QUERY_TIMEOUT: Duration = Duration::from_secs(10);
/// The UDP queries that may wait for the host's name server. Further ones are dropped.
const MAX_PENDING_QUERIES: usize = 64;

/// Serves until it is dropped. Queries over the rate limit wait in the socket, or overflow it.
pub(crate) async fn serve_udp(socket: UdpSocket, sandbox: Arc<Sandbox>) {
    let (socket, sandbox) = (&socket, &*sandbox);
    let mut query = [0; MAX_QUERY_BYTES];
    let mut pending_queries = FuturesUnordered::new();
    loop {
        scheduler::yield_after_slice().await;
        sandbox.lookup_limiter.acquire().await;
        let received = loop {
            tokio::select! {
                biased;
                Some(()) = pending_queries.next() => {}
                received = socket.recv_from(&mut query) => break received,
            }
        };
        let Ok((length, client)) = received else {
            continue;
        };
        // A resolver retries if a response is lost.
        match answer_query(&query[..length], |host, it| sandbox.resolve_host(host, it)) {
            Some(Answer::Complete(reply)) => _ = socket.send_to(&reply, client).await,
            Some(Answer::Pending(answer)) if pending_queries.len() < MAX_PENDING_QUERIES => {
                pending_queries.push(async move {
                    if let Some(reply) = fetch_records(sandbox, answer, Transport::Udp).await {
                        _ = socket.send_to(&reply, client).await;
                    }
                });
            }
            _ => {}
        }
    }
}

/// Serves until the client closes, times out or sends something other than a query.
pub(crate) async fn serve_tcp(mut stream: TcpStream, sandbox: &Sandbox) {
    while let Ok(Ok(())) = timeout(TCP_QUERY_TIMEOUT, serve_query(&mut stream, sandbox)).await {}
}

async fn serve_query(stream: &mut TcpStream, sandbox: &Sandbox) -> io::Result<()> {
    scheduler::yield_after_slice().await;
    let length = usize::from(stream.read_u16().await?);
    if length > MAX_QUERY_BYTES {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut query = vec![0; length];
    stream.read_exact(&mut query).await?;
    sandbox.lookup_limiter.acquire().await;
    let reply = match answer_query(&query, |host, it| sandbox.resolve_host(host, it)) {
        Some(Answer::Complete(reply)) => Some(reply),
        Some(Answer::Pending(answer)) => fetch_records(sandbox, answer, Transport::Tcp).await,
        None => None,
    };
    let reply = reply.ok_or(io::ErrorKind::InvalidData)?;
    let framed = [&(reply.len() as u16).to_be_bytes(), &reply[..]].concat();
    stream.write_all(&framed).await
}

async fn fetch_records(
    sandbox: &Sandbox,
    answer: Box<PendingAnswer>,
    transport: Transport,
) -> Option<Vec<u8>> {
    let records = (sandbox.dns_records).get_or_fetch(&answer.host, answer.record_type);
    let records = records.await;
    answer.complete(records.as_deref(), transport)
}

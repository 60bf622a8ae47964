//! Traffic with which one sandbox uses as much of the engine as its default limits permit.
//!
//! The tests check that a neighbor loses no request, and the benchmark measures its latency.

mod bodies;
mod connections;
mod downloads;
mod frames;

use std::io::Write;
use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::Response;
use http_body_util::BodyExt;

use crate::snowflake::{self, Snowflake};
use crate::{MockServer, Sandbox, TestEnv, api, channel, text};

const MIB: usize = 1 << 20;
const THREAD_COUNT: usize = 2;
const TUNNEL_HOST: &str = "db.example.com";
const TUNNEL_PORT: u16 = 5432;

/// One kind of flood.
pub struct Flood {
    pub name: &'static str,
    send_round: fn(&Flooder<'_>),
}

const fn define_flood(name: &'static str, send_round: fn(&Flooder<'_>)) -> Flood {
    Flood { name, send_round }
}

pub const FLOODS: [Flood; 18] = [
    define_flood("TLS handshakes for new names", connections::send_handshakes),
    define_flood(
        "connections that close at once",
        connections::open_and_close,
    ),
    define_flood("DNS lookups", connections::send_lookups),
    define_flood("a tunnel at full speed", connections::fill_tunnel),
    define_flood("downloads at full speed", downloads::read_download),
    define_flood(
        "downloads that are never read",
        downloads::abandon_downloads,
    ),
    define_flood("HTTP/2 streams, reset at once", frames::reset_streams),
    define_flood("empty HTTP/2 frames", frames::send_empty_frames),
    define_flood("pipelined refusals", frames::pipeline_refusals),
    define_flood("paths of 30,000 segments", bodies::send_long_paths),
    define_flood("bodies that never end", bodies::send_partial_bodies),
    define_flood("gzip bombs", bodies::send_gzip_bomb),
    define_flood("400 gzip streams of escapes", bodies::send_gzip_escapes),
    define_flood("empty gzip members", bodies::send_empty_gzip_members),
    define_flood("deeply nested JSON", bodies::send_deep_json),
    define_flood("JSON with 1,000 keys", |it| {
        bodies::send_wide_json(it, 1_000)
    }),
    define_flood("JSON with 20,000 keys", |it| {
        bodies::send_wide_json(it, 20_000)
    }),
    define_flood("JSON with 80,000 keys", |it| {
        bodies::send_wide_json(it, 80_000)
    }),
];

/// What a round of a flood uses. A round ends soon after `deadline`, or earlier.
struct Flooder<'f> {
    env: &'f TestEnv,
    sandbox: &'f Sandbox,
    deadline: Instant,
}

impl Flood {
    /// Floods the engine from `sandbox` for about `duration`. The sandbox must have the policy of
    /// [`FloodServers::write_policy`].
    pub fn run(&self, env: &TestEnv, sandbox: &Sandbox, duration: Duration) {
        let deadline = Instant::now() + duration;
        let flooder = Flooder {
            env,
            sandbox,
            deadline,
        };
        let repeat_rounds = || {
            (self.send_round)(&flooder);
            while !flooder.is_finished() {
                (self.send_round)(&flooder);
            }
        };
        thread::scope(|scope| {
            for _ in 0..THREAD_COUNT {
                scope.spawn(repeat_rounds);
            }
        });
    }
}

impl Flooder<'_> {
    fn is_finished(&self) -> bool {
        Instant::now() >= self.deadline
    }

    /// Runs `future` until it completes or the deadline passes.
    fn run_until_deadline(&self, future: impl Future) {
        let limited = async { tokio::time::timeout_at(self.deadline.into(), future).await };
        self.env.block_on(limited).ok();
    }

    /// Writes `bytes` to `stream` repeatedly, until that fails or the deadline passes.
    fn write_until_deadline(&self, stream: &mut impl Write, bytes: &[u8]) {
        while stream.write_all(bytes).is_ok() && !self.is_finished() {}
    }
}

/// The upstreams of the floods.
pub struct FloodServers {
    pub snowflake: Snowflake,
    uploads: MockServer,
    downloads: MockServer,
    tunnel: MockServer,
}

impl FloodServers {
    pub fn start(env: &TestEnv) -> Self {
        let uploads =
            MockServer::tls(env, &[api::HOST]).serve_streaming(|mut request| async move {
                while let Some(Ok(_)) = request.frame().await {}
                text(200, "hello")
            });
        let hosts = downloads::list_hosts();
        let hosts: Vec<_> = hosts.iter().map(String::as_str).collect();
        let downloads = MockServer::tls(env, &hosts).respond_with(|_| {
            let (mut sender, body) = channel();
            tokio::spawn(async move {
                let chunk = Bytes::from_static(&[b' '; 65536]);
                while sender.send_data(chunk.clone()).await.is_ok() {}
            });
            Response::new(body)
        });
        let tunnel = MockServer::plain(env, &[TUNNEL_HOST]).serve_raw(|stream| async {
            let mut reader = tokio::io::BufReader::with_capacity(MIB, stream);
            (tokio::io::copy_buf(&mut reader, &mut tokio::io::sink()).await).ok();
        });
        Self {
            snowflake: Snowflake::start(env),
            uploads,
            downloads,
            tunnel,
        }
    }

    /// Writes the policy of a flooding sandbox. It has the default limits.
    pub fn write_policy(&self, env: &TestEnv) -> PathBuf {
        let token = env.write(env.unique_name("token"), "flooder-token-5c1e9a7f3b2d");
        let extra_toml = format!(
            "routes.deny = ['* /**/secrets/**/keys']\n\
             [service.snowflake]\naccount = '{}'\ntoken.file = {token:?}\n\
             [allow]\nhosts = ['*.example.org']\ntcp = ['{TUNNEL_HOST}:{TUNNEL_PORT}']",
            snowflake::ACCOUNT
        );
        let upstreams = [
            &self.snowflake.server,
            &self.uploads,
            &self.downloads,
            &self.tunnel,
        ];
        api::write_policy(env, &extra_toml, &upstreams)
    }
}

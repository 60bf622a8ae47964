//! Search paths, and SRV and TXT records, with real resolvers.

use std::io::{Read, Write};
use std::net::{TcpListener, UdpSocket};
use std::sync::{Arc, Mutex};
use std::thread;

use hickory_proto::op::Message;
use hickory_proto::rr::rdata::{SRV, TXT};
use hickory_proto::rr::{RData, Record, RecordType};

use super::*;

const NAME_SERVER: &str = "127.0.0.2:53";
/// Their records exceed 512 bytes, so both the engine and its client repeat the query over TCP.
const SHARD_COUNT: usize = 40;
const POD_RESOLV_CONF: &str = "nameserver 192.0.2.53\noptions ndots:5\n\
    search prod.svc.cluster.local svc.cluster.local cluster.local ec2.internal\n";

/// Returns the host and the remedy of each refused lookup, sorted and without repeats.
fn list_refused_lookups(engine: &mut Engine) -> Vec<[String; 2]> {
    engine.stop();
    let events = engine.audit().events().into_iter();
    let events = events.filter(|event| event["kind"] == "lookup");
    let lookups = events.map(|it| ["host", "remedy"].map(|key| it[key].as_str().unwrap().into()));
    Vec::from_iter(std::collections::BTreeSet::from_iter(lookups))
}

#[test]
fn search_path_expansions_are_nxdomain_and_not_logged() {
    let env = TestEnv::new();
    let mut engine = Engine::start(&env);
    let policy = env.write("policy.toml", "allow.tcp = 'db.example.com:5432'");
    let sandbox = engine.create_sandbox(&policy);
    let allowed_address = sandbox.resolve("db.example.com.").unwrap();
    assert_ne!(allowed_address, REFUSED_ADDRESS);
    let resolve = |resolv_conf: &str, name: &str| {
        env.replace_file("/etc/resolv.conf", resolv_conf);
        let output = sandbox
            .command("getent")
            .args(["ahosts", name])
            .assert_success();
        let words = Vec::from_iter(output.stdout.split_whitespace().map(str::to_owned));
        assert_eq!(words[2], name, "an expansion has resolved");
        words[0].parse::<std::net::IpAddr>().unwrap()
    };
    let custom_resolv_conf = "nameserver 192.0.2.53\noptions ndots:5\nsearch corp.example.net\n";
    for resolv_conf in [custom_resolv_conf, POD_RESOLV_CONF] {
        assert_eq!(resolve(resolv_conf, "db.example.com"), allowed_address);
    }
    let names = [
        "api.github.com",
        "cache.other.svc.cluster.local",
        "pypi.org",
    ];
    for name in names {
        assert_eq!(resolve(POD_RESOLV_CONF, name), REFUSED_ADDRESS);
    }
    let expected = names.map(|name| [name.into(), format!("[allow] hosts = [\"{name}\"]")]);
    assert_eq!(list_refused_lookups(&mut engine), expected);
}

fn answer_query(bytes: &[u8]) -> Message {
    let query = Message::from_vec(bytes).unwrap();
    let (question, mut response) = (query.queries[0].clone(), query.into_response());
    let create_target = |index| format!("shard-{index}.example.net.").parse().unwrap();
    let records = match question.query_type {
        RecordType::TXT => vec![RData::TXT(
            TXT::try_from("replicaSet=main".to_owned()).unwrap(),
        )],
        _ => Vec::from_iter(
            (0..SHARD_COUNT).map(|index| RData::SRV(SRV::new(0, 0, 27017, create_target(index)))),
        ),
    };
    let to_record = |data| Record::from_rdata(question.name.clone(), 0, data);
    response.answers = records.into_iter().map(to_record).collect();
    response
}

/// Starts the host's name server. Returns the name and the type of each UDP query that it gets.
fn start_name_server(env: &TestEnv) -> Arc<Mutex<Vec<String>>> {
    env.replace_file("/etc/resolv.conf", "nameserver 127.0.0.2\n");
    let socket = UdpSocket::bind(NAME_SERVER).unwrap();
    let listener = TcpListener::bind(NAME_SERVER).unwrap();
    let queries = Arc::new(Mutex::new(Vec::new()));
    let (shared_queries, mut buffer) = (queries.clone(), [0; 512]);
    thread::spawn(move || {
        while let Ok((length, client)) = socket.recv_from(&mut buffer) {
            let mut response = answer_query(&buffer[..length]);
            let question = &response.queries[0];
            let query = format!("{} {}", question.name.to_ascii(), question.query_type);
            shared_queries.lock().unwrap().push(query);
            if response.to_vec().unwrap().len() > buffer.len() {
                response = response.truncate();
            }
            socket.send_to(&response.to_vec().unwrap(), client).unwrap();
        }
    });
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let mut length = [0; 2];
            stream.read_exact(&mut length).unwrap();
            let mut query = vec![0; u16::from_be_bytes(length).into()];
            stream.read_exact(&mut query).unwrap();
            let response = answer_query(&query).to_vec().unwrap();
            let length = (response.len() as u16).to_be_bytes();
            stream
                .write_all(&[&length, &response[..]].concat())
                .unwrap();
        }
    });
    queries
}

fn run_python(sandbox: &Sandbox, source: &str) -> String {
    let mut python = sandbox.command(programs::bin("mongodb-client", "python"));
    python.args(["-c", source]).assert_success().stdout
}

#[test]
fn mongodb_srv_url_resolves_for_listed_host() {
    let env = TestEnv::new();
    let queries = start_name_server(&env);
    let engine = Engine::start(&env);
    let policy = env.write("policy.toml", "allow.tcp = 'cluster.example.net:27017'");
    let source = "import dns.resolver, pymongo.uri_parser
dns.resolver.resolve('_MongoDB._tcp.ClUsTeR.example.net', 'SRV', lifetime=60)
for _ in range(20):
    url = pymongo.uri_parser.parse_uri('mongodb+srv://cluster.example.net', connect_timeout=60)
print(len(url['nodelist']), min(url['nodelist']), url['options']['replicaSet'])";
    let expected = format!("{SHARD_COUNT} ('shard-0.example.net', 27017) main\n");
    assert_eq!(
        run_python(&engine.create_sandbox(&policy), source),
        expected
    );
    let mut queries = queries.lock().unwrap().clone();
    // A slow run can outlast the cache's 30 seconds.
    assert!(queries.len() < 10, "{queries:?}");
    queries.sort();
    queries.dedup();
    let expected = [
        "_mongodb._tcp.cluster.example.net. SRV",
        "cluster.example.net. TXT",
    ];
    assert_eq!(queries, expected);
}

#[test]
fn records_of_names_that_sandbox_chose_are_not_fetched() {
    let env = TestEnv::new();
    let queries = start_name_server(&env);
    let mut engine = Engine::start(&env);
    let policy = env.write(
        "policy.toml",
        "allow.hosts = ['example.net', '*.example.org']",
    );
    let source = "import dns.resolver
for query in [
    'data.example.org TXT', '_mongodb._tcp.data.example.org SRV', '_data._tcp.example.net SRV',
    '_https._tcp.example.net SRV', '_https._tcp.example.com SRV', 'example.net MX', 'example.net TXT',
]:
    try:
        print(dns.resolver.resolve(*query.split(), lifetime=60)[0])
    except (dns.resolver.NXDOMAIN, dns.resolver.NoAnswer) as error:
        print(type(error).__name__, end=' ')";
    let expected = "NoAnswer NXDOMAIN NXDOMAIN NXDOMAIN NXDOMAIN NoAnswer \"replicaSet=main\"\n";
    assert_eq!(
        run_python(&engine.create_sandbox(&policy), source),
        expected
    );
    assert_eq!(*queries.lock().unwrap(), ["example.net. TXT"]);
    let remedy = r#"[allow] tcp = ["data.example.org:27017"]"#;
    let expected = [["_mongodb._tcp.data.example.org", remedy]];
    assert_eq!(list_refused_lookups(&mut engine), expected);
}

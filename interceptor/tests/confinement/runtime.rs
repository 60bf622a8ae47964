//! What a confined process can still do.

use std::net::UdpSocket;
use std::{fs, thread};

use hickory_proto::op::{Message, OpCode};
use hickory_proto::rr::{RData, Record, RecordType, rdata};

use crate::harness::{Child, TIMEOUT, create_isolated_launcher};

fn assert_probe_output(probe: &str, expected: &str) {
    let mut child = Child::spawn_confined(&create_isolated_launcher());
    assert_eq!(child.run_probe(probe).as_deref(), Ok(expected));
}

#[test]
fn proxy_can_use_threads_cryptography_and_tcp() {
    assert_probe_output("use_runtime", "-----BEGIN PUBLIC KEY-----");
}

#[test]
fn proxy_can_map_and_write_file_opened_by_root() {
    assert_probe_output("use_file", "mapped");
}

#[test]
fn proxy_can_take_entry_from_map_created_by_root() {
    assert_probe_output("take_map_entry", "42");
}

#[test]
fn proxy_resolves_names_from_refreshed_hosts_file() {
    let launcher = create_isolated_launcher();
    let mut child = Child::spawn_confined(&launcher);
    assert_eq!(child.run_probe("resolve first.test").unwrap(), "192.0.2.1");

    fs::write("/etc/hosts", "192.0.2.2 first.test\n").unwrap();
    assert_eq!(child.run_probe("resolve first.test").unwrap(), "192.0.2.1");
    launcher.refresh_resolver_files().unwrap();
    assert_eq!(child.run_probe("resolve first.test").unwrap(), "192.0.2.2");

    fs::remove_file("/etc/hosts").unwrap();
    launcher.refresh_resolver_files().unwrap();
    child.run_probe("resolve first.test").unwrap_err();
}

#[test]
fn proxy_resolves_names_from_refreshed_name_server() {
    let launcher = create_isolated_launcher();
    let mut child = Child::spawn_confined(&launcher);
    let server = UdpSocket::bind("127.0.0.53:53").unwrap();
    server.set_read_timeout(Some(TIMEOUT)).unwrap();
    child.run_probe("resolve second.test").unwrap_err();

    fs::write("/etc/resolv.conf", "nameserver 127.0.0.53\n").unwrap();
    launcher.refresh_resolver_files().unwrap();
    // One query for each address family.
    thread::spawn(move || (0..2).for_each(|_| answer_query(&server)));
    assert_eq!(
        child.run_probe("resolve second.test").unwrap(),
        "192.0.2.3 2001:db8::3"
    );
}

fn answer_query(server: &UdpSocket) {
    let mut buffer = [0; 512];
    let (length, client) = server.recv_from(&mut buffer).unwrap();
    let request = Message::from_vec(&buffer[..length]).unwrap();
    let query = request.queries[0].clone();
    let data = match query.query_type() {
        RecordType::A => RData::A(rdata::A::new(192, 0, 2, 3)),
        _ => RData::AAAA(rdata::AAAA::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 3)),
    };
    let mut response = Message::response(request.metadata.id, OpCode::Query);
    response.add_answer(Record::from_rdata(query.name().clone(), 60, data));
    response.add_query(query);
    server.send_to(&response.to_vec().unwrap(), client).unwrap();
}

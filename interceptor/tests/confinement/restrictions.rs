//! What a confined process cannot do.

use std::fs;
use std::io::Error;
use std::os::unix::fs::MetadataExt;

use libc::{ENOENT, ENOSYS};

use crate::child::UNCONFINED;
use crate::harness::{Child, create_isolated_launcher};

pub const LIFELINE_PROBES: [&str; 7] = [
    "clear_lifeline_async",
    "clear_lifeline_flags",
    "clear_lifeline_owner",
    "close_lifeline",
    "close_lifeline_range",
    "close_lifeline_with_high_bits",
    "replace_lifeline",
];

/// Asserts that each of `probes` fails with `expected_errno` if confined, and succeeds otherwise.
fn assert_denied(probes: &[&str], expected_errno: i32) {
    let launcher = create_isolated_launcher();
    let expected = Err(Error::from_raw_os_error(expected_errno).to_string());
    for probe in probes {
        let confined = Child::spawn_confined(&launcher).run_probe(probe);
        assert_eq!(confined, expected, "{probe}");
        let control = Child::spawn(&launcher, UNCONFINED).run_probe(probe);
        assert!(control.is_ok(), "the control of {probe}: {control:?}");
    }
}

fn list_directory(path: &str) -> Vec<String> {
    let entries = fs::read_dir(path).unwrap();
    let mut names =
        Vec::from_iter(entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()));
    names.sort();
    names
}

#[test]
fn proxy_cannot_read_host_files() {
    let probes = [
        "read_file /etc/secret",
        "read_file /../../etc/secret",
        "read_file ../../../../../../../../../../etc/secret",
        "read_file /proc/self/comm",
        "read_file /dev/null",
    ];
    assert_denied(&probes, ENOENT);
}

#[test]
fn proxy_cannot_leave_its_root_directory() {
    assert_denied(
        &["open_relative secret", "change_directory", "change_root"],
        ENOSYS,
    );
}

#[test]
fn proxy_cannot_modify_files() {
    let probes = [
        "write_file /etc/hosts",
        "write_file /etc/new",
        "create_directory /etc/directory",
        "remove_file /etc/hosts",
    ];
    assert_denied(&probes, ENOSYS);
}

#[test]
fn proxy_cannot_start_programs_or_map_code() {
    assert_denied(
        &["execute", "fork", "map_executable", "make_executable"],
        ENOSYS,
    );
}

#[test]
fn proxy_cannot_signal_or_inspect_other_processes() {
    let probes = [
        "signal_process",
        "signal_thread",
        "open_pidfd",
        "trace",
        "read_memory",
    ];
    assert_denied(&probes, ENOSYS);
}

#[test]
fn proxy_cannot_gain_privileges() {
    assert_denied(
        &["set_user", "create_namespace", "create_map", "update_map"],
        ENOSYS,
    );
}

#[test]
fn proxy_cannot_enable_core_dumps() {
    assert_denied(&["set_dumpable", "set_core_limit"], ENOSYS);
}

#[test]
fn proxy_cannot_listen_or_open_other_socket_types() {
    let probes = [
        "bind",
        "listen",
        "unix_socket",
        "unix_datagram_pair",
        "netlink_socket",
        "raw_socket",
    ];
    assert_denied(&probes, ENOSYS);
}

#[test]
fn proxy_cannot_disarm_its_lifeline() {
    assert_denied(&LIFELINE_PROBES, ENOSYS);
}

#[test]
fn proxy_has_own_user_and_session_and_no_capabilities() {
    let child = Child::spawn_confined(&create_isolated_launcher());
    let pid = child.process.pid();
    let status = child.read_proc_file("status");
    let get_field = |name: &str| {
        let find_value = |line| str::strip_prefix(line, name)?.strip_prefix(':');
        status.lines().find_map(find_value).unwrap().trim()
    };
    let expected_ids = vec![(0x7000_0000 + pid).to_string(); 4].join("\t");
    assert_eq!(get_field("Uid"), expected_ids);
    assert_eq!(get_field("Gid"), expected_ids);
    assert_eq!(get_field("Groups"), "");
    for name in ["CapInh", "CapPrm", "CapEff", "CapBnd", "CapAmb"] {
        assert_eq!(get_field(name), "0000000000000000", "{name}");
    }
    assert_eq!(get_field("NoNewPrivs"), "1");
    assert_eq!(get_field("Seccomp"), "2");
    assert_eq!(get_field("NSsid"), pid.to_string());
}

#[test]
fn proxy_is_not_dumpable() {
    let child = Child::spawn_confined(&create_isolated_launcher());
    // Root owns this file only if the process is not dumpable. Otherwise its user does.
    let memory = fs::metadata(format!("/proc/{}/mem", child.process.pid()));
    assert_eq!(memory.unwrap().uid(), 0);
    let limits = child.read_proc_file("limits");
    let find_limit = |line| str::strip_prefix(line, "Max core file size");
    let core_limit = limits.lines().find_map(find_limit).unwrap();
    assert!(
        core_limit.split_whitespace().eq(["0", "0", "bytes"]),
        "{core_limit}"
    );
}

#[test]
fn proxy_root_directory_holds_only_resolver_files() {
    let child = Child::spawn_confined(&create_isolated_launcher());
    let root = format!("/proc/{}/root", child.process.pid());
    assert_eq!(list_directory(&root), ["etc"]);
    assert_eq!(
        list_directory(&format!("{root}/etc")),
        ["hosts", "nsswitch.conf"]
    );
}

#[test]
fn proxy_inherits_no_secret_variable_or_descriptor() {
    let launcher = create_isolated_launcher();
    // `dup` clears close-on-exec.
    let _inheritable = rustix::io::dup(fs::File::open("/etc/secret").unwrap()).unwrap();
    let mut child = Child::spawn_confined(&launcher);

    assert!(std::env::var_os("PATH").is_some());
    let variables = child.run_probe("environment").unwrap();
    assert!(
        !variables.split(' ').any(|name| name == "PATH"),
        "{variables}"
    );

    let fd_directory = format!("/proc/{}/fd", child.process.pid());
    let read_target = |fd: &str| fs::read_link(format!("{fd_directory}/{fd}")).unwrap();
    for fd in list_directory(&fd_directory) {
        assert_ne!(read_target(&fd).to_str(), Some("/etc/secret"));
    }
    assert_ne!(read_target("2"), fs::read_link("/proc/self/fd/2").unwrap());
}

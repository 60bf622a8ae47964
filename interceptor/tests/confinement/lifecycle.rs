//! How a confined process starts and ends.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::Stdio;
use std::time::{Duration, Instant};
use std::{fs, thread};

use interceptor::privileges::{RUN_CAPABILITIES, run_with_capabilities};
use interceptor::process::ProxyChild;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, PidfdFlags, Signal, kill_process, pidfd_open};
use rustix::thread::CapabilitySet;

use crate::child::{CONFINED, CONFINED_LATE, SUPERVISOR};
use crate::harness::{Child, TIMEOUT, build_command, create_isolated_launcher};

async fn wait_for_exit(process: &ProxyChild) -> String {
    tokio::time::timeout(TIMEOUT, process.wait()).await.unwrap()
}

fn kill_without_capabilities(process: &ProxyChild) {
    let kill = || {
        process.kill();
        Ok(())
    };
    run_with_capabilities(CapabilitySet::empty(), kill).unwrap();
}

#[test]
fn proxy_dies_when_supervisor_is_killed() {
    create_isolated_launcher();
    let mut command = build_command(SUPERVISOR);
    command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null());
    let mut supervisor = command.spawn().unwrap();
    let mut stdout = BufReader::new(supervisor.stdout.take().unwrap()).lines();
    let pid = Pid::from_raw(stdout.next().unwrap().unwrap().parse().unwrap()).unwrap();
    let pidfd = pidfd_open(pid, PidfdFlags::empty()).unwrap();
    let has_exited = |timeout: Duration| {
        let mut poll_fds = [PollFd::new(&pidfd, PollFlags::IN)];
        poll(&mut poll_fds, Some(&timeout.try_into().unwrap())).unwrap() == 1
    };
    assert!(!has_exited(Duration::ZERO));
    supervisor.kill().unwrap();
    supervisor.wait().unwrap();
    assert!(has_exited(TIMEOUT));
}

#[test]
fn proxy_stderr_reaches_supervisor_log_escaped() {
    create_isolated_launcher();
    let output = build_command(SUPERVISOR).output().unwrap();
    assert_eq!(
        String::from_utf8_lossy(&output.stderr),
        "\\u{1b}[2Jmessage\n"
    );
}

#[test]
fn proxy_refuses_to_start_if_supervisor_already_ended() {
    let launcher = create_isolated_launcher();
    let Child {
        process,
        mut channel,
    } = Child::spawn(&launcher, CONFINED_LATE);
    drop(process);
    let mut reply = String::new();
    channel.read_to_string(&mut reply).unwrap();
    assert_eq!(reply, "the supervisor has ended this process");
}

#[test]
fn proxy_is_killed_and_reaped_when_handle_is_dropped() {
    let child = Child::spawn_confined(&create_isolated_launcher());
    let proc_directory = format!("/proc/{}", child.process.pid());
    assert!(fs::exists(&proc_directory).unwrap());
    drop(child.process);
    let deadline = Instant::now() + TIMEOUT;
    while fs::exists(&proc_directory).unwrap_or(true) {
        assert!(Instant::now() < deadline, "the process still exists");
        thread::sleep(Duration::from_millis(10));
    }
}

#[tokio::test]
async fn proxy_is_killed_without_capabilities() {
    let launcher = create_isolated_launcher();
    let confined = Child::spawn_confined(&launcher);
    let starting = Child::spawn(&launcher, CONFINED_LATE);
    for child in [starting, confined] {
        kill_without_capabilities(&child.process);
        assert_eq!(wait_for_exit(&child.process).await, "signal 9");
    }
}

#[tokio::test]
async fn proxy_exit_status_is_reported() {
    let launcher = create_isolated_launcher();
    for (probe, expected) in [("exit 3", "exit code 3"), ("abort", "signal 6")] {
        let child = Child::spawn_confined(&launcher);
        writeln!(child.channel.get_ref(), "{probe}").unwrap();
        assert_eq!(wait_for_exit(&child.process).await, expected);
    }
}

#[tokio::test]
async fn proxy_ignores_termination_signals() {
    let mut child = Child::spawn(&create_isolated_launcher(), CONFINED);
    let pid = Pid::from_raw(child.process.pid().cast_signed()).unwrap();
    for signal in [Signal::HUP, Signal::INT, Signal::TERM] {
        kill_process(pid, signal).unwrap();
    }
    child.assert_alive();
    kill_process(pid, Signal::USR1).unwrap();
    assert_eq!(wait_for_exit(&child.process).await, "signal 10");
}

#[test]
fn proxy_starts_with_retained_capabilities_and_outlives_spawning_thread() {
    let launcher = create_isolated_launcher();
    // The probes' own setup creates an eBPF map.
    let retained = RUN_CAPABILITIES | CapabilitySet::BPF;
    let child = run_with_capabilities(retained, || Ok(Child::spawn_confined(&launcher)));
    child.unwrap().assert_alive();
}

#[tokio::test]
async fn adopted_proxy_outlives_original_handle_and_can_be_killed() {
    let launcher = create_isolated_launcher();
    let Child {
        process: original,
        channel,
    } = Child::spawn_confined(&launcher);
    let process = ProxyChild::adopt(original.pid(), original.export().unwrap()).unwrap();
    drop((original, launcher));
    let mut child = Child { process, channel };
    assert_eq!(child.run_probe("resolve first.test").unwrap(), "192.0.2.1");
    kill_without_capabilities(&child.process);
    wait_for_exit(&child.process).await;
    assert_eq!(child.channel.read(&mut [0]).unwrap(), 0);
}

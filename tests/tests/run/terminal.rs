//! `run` from an interactive shell: job control and terminal access.

use std::fs::File;
use std::io::{Read, Write};
use std::process::Child;
use std::sync::{Arc, Mutex};

use nix::fcntl::OFlag;
use nix::pty::{grantpt, posix_openpt, ptsname_r, unlockpt};

use super::*;

const PROMPT: &str = "outer> ";

/// A root bash on its own pseudoterminal, in which `$RUN` expands to `interceptor run … --`.
pub struct Shell {
    pty_master: File,
    terminal_output: Arc<Mutex<String>>,
    bash: Child,
}

impl Shell {
    pub fn new(env: &TestEnv) -> Self {
        let master = posix_openpt(OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC).unwrap();
        grantpt(&master).and(unlockpt(&master)).unwrap();
        let run = format!(
            "{} run --policy {} --",
            programs::interceptor().display(),
            write_empty_policy(env).display()
        );
        let bash = env
            .command("setsid")
            .args([
                "sh",
                "-c",
                r#"exec bash --norc --noediting -i <>"$0" >&0 2>&0"#,
            ])
            .arg(ptsname_r(&master).unwrap())
            .envs([("PS1", PROMPT), ("RUN", &run), ("HISTFILE", "")])
            .current_dir(env.path("work"))
            .spawn()
            .unwrap();
        let pty_master = File::from(std::os::fd::OwnedFd::from(master));
        let terminal_output = Arc::new(Mutex::new(String::new()));
        let (mut pty_reader, shared_output) =
            (pty_master.try_clone().unwrap(), terminal_output.clone());
        std::thread::spawn(move || {
            let mut buffer = [0; 1024];
            while let Ok(count @ 1..) = pty_reader.read(&mut buffer) {
                shared_output
                    .lock()
                    .unwrap()
                    .push_str(&String::from_utf8_lossy(&buffer[..count]));
            }
        });
        let mut shell = Self {
            pty_master,
            terminal_output,
            bash,
        };
        shell.send_and_expect("", PROMPT);
        shell
    }

    /// Writes `input` to the terminal, waits for `expected`, and returns the output through it.
    #[track_caller]
    pub fn send_and_expect(&mut self, input: &str, expected: &str) -> String {
        self.pty_master.write_all(input.as_bytes()).unwrap();
        wait_for(expected, || {
            let mut terminal_output = self.terminal_output.lock().unwrap();
            let end = terminal_output.find(expected)? + expected.len();
            Some(terminal_output.drain(..end).collect())
        })
    }
}

impl Drop for Shell {
    fn drop(&mut self) {
        self.bash.kill().and(self.bash.wait()).ok();
        if std::thread::panicking() {
            eprintln!("terminal output:\n{}", self.terminal_output.lock().unwrap());
        }
    }
}

/// Prints `42`, which the echoed command line doesn't contain, then uppercases each input line.
const UPPERCASE_COMMAND: &str = "sh -c 'echo $((6*7)); exec stdbuf -oL tr a-z A-Z'";

#[test]
fn foreground_command_suspends_resumes_and_interrupts() {
    let env = TestEnv::new();
    let mut shell = Shell::new(&env);
    shell.send_and_expect(&format!("$RUN {UPPERCASE_COMMAND}\n"), "42");
    shell.send_and_expect("one\n", "ONE");
    assert_contains(&shell.send_and_expect("\x1a", PROMPT), "Stopped");
    let freezer = list_run_cgroups(&env)[0].join("cgroup.freeze");
    assert_eq!(std::fs::read_to_string(freezer).unwrap(), "1\n");
    shell.send_and_expect("fg\ntwo\n", "TWO");
    shell.send_and_expect("\x03", PROMPT);
    shell.send_and_expect("echo status $?\n", "status 130");
}

#[test]
fn background_job_stops_on_terminal_read() {
    let env = TestEnv::new();
    let mut shell = Shell::new(&env);
    shell.send_and_expect(&format!("set -b; $RUN {UPPERCASE_COMMAND} &\n"), "Stopped");
    shell.send_and_expect("fg\none\n", "ONE");
}

#[test]
fn pipeline_stage_acquires_terminal_on_read() {
    let env = TestEnv::new();
    let mut shell = Shell::new(&env);
    shell.send_and_expect(&format!("$RUN {UPPERCASE_COMMAND} | cat\n"), "42");
    shell.send_and_expect("one\n", "ONE");
    assert_contains(&shell.send_and_expect("\x1a", PROMPT), "Stopped");
}

#[test]
fn calling_script_regains_terminal_and_exits_on_interrupt() {
    let env = TestEnv::new();
    let mut shell = Shell::new(&env);
    env.write(
        "work/script",
        format!("$RUN true; read line; echo got-$line; $RUN {UPPERCASE_COMMAND}; echo went-on"),
    );
    shell.send_and_expect("bash script\none\n", "got-one");
    shell.send_and_expect("", "42");
    assert!(!shell.send_and_expect("\x03", PROMPT).contains("went-on"));
}

#[test]
fn sandboxed_shell_has_job_control() {
    let env = TestEnv::new();
    let mut shell = Shell::new(&env);
    let startup_output = shell.send_and_expect("$RUN env PS1=in'ner> ' sh -i\n", "inner> ");
    assert!(!startup_output.contains("job control"), "{startup_output}");
    shell.send_and_expect("tty\n", "/dev/console");
    shell.send_and_expect(&format!("{UPPERCASE_COMMAND}\n"), "42");
    shell.send_and_expect("\x1a", "Stopped");
    shell.send_and_expect("fg\none\n", "ONE");
    shell.send_and_expect("\x04exit 3\n", PROMPT);
    shell.send_and_expect("echo status $?\n", "status 3");
}

#[test]
fn command_cannot_inject_terminal_input() {
    let env = TestEnv::new();
    let mut shell = Shell::new(&env);
    let program = "import fcntl, termios
for key in b'echo typed-$((6*7))\\n': fcntl.ioctl(0, termios.TIOCSTI, bytes([key]))";
    env.write("work/type.py", program);
    let refused = shell.send_and_expect("$RUN python3 type.py\n", PROMPT);
    assert_contains(&refused, "PermissionError");
    assert!(
        !shell
            .send_and_expect("echo done-$?\n", "done-1")
            .contains("typed")
    );
    shell.send_and_expect("python3 type.py\n", "typed-42");
}

/// A background job inherits SIGINT and SIGQUIT as ignored, and `nohup` adds SIGHUP.
#[test]
fn harness_resets_signals_inherited_as_ignored_or_blocked() {
    // Waiting for a child needs SIGCHLD, so that one keeps its disposition.
    let signals = "HUP,INT,QUIT,TERM,TSTP,TTIN,TTOU,USR1";
    let output = std::process::Command::new("env")
        .arg(format!("--ignore-signal={signals}"))
        .arg(format!("--block-signal={signals}"))
        .arg(std::env::current_exe().unwrap())
        .args([
            "--exact",
            "terminal::harness_commands_have_default_signal_state",
        ])
        .assert_success();
    assert_contains(&output.stdout, "1 passed");
}

#[test]
fn harness_commands_have_default_signal_state() {
    let env = TestEnv::new();
    let sandbox = Sandbox::new(&env);
    for mut grep in [env.command("grep"), sandbox.command("grep")] {
        let output = grep
            .args(["^Sig[BI]", "/proc/self/status"])
            .assert_success();
        for line in output.stdout.lines() {
            let mask = u64::from_str_radix(line.split_once('\t').unwrap().1, 16).unwrap();
            // libc reserves signals 32 and 33, and `posix_spawn` leaves them ignored.
            assert_eq!(mask & !(0b11 << 31), 0, "{line}");
        }
        assert_eq!(output.stdout.lines().count(), 2);
    }
}

//! The `command` source: reads a token from a program's stdout.

use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::{Pid, Uid, User};
use tokio::io::AsyncReadExt;
use tokio::process::{Child, Command};
use tokio::runtime::Handle;
use zeroize::Zeroizing;

use super::blocking::run_blocking;
use super::lease::Lease;
use super::response::ResponseParser;
use super::{CredentialError, Principal, Token};
use crate::secret_file::MAX_SECRET_BYTES;
use interceptor_proxy::policy::{Service, TokenCommand};

/// Runs the configured program for each fetch.
pub struct CommandSource {
    command: TokenCommand,
    user: Option<(u32, u32)>,
    /// The variables that tell the program whose token to print.
    variables: Vec<(&'static str, String)>,
    parser: ResponseParser,
    prints_bare_token: AtomicBool,
}

impl CommandSource {
    /// Creates the source. `user` is the uid and gid to run `command` as.
    pub fn new(
        command: &TokenCommand,
        service: &Service,
        principal: Principal<'_>,
        user: Option<(u32, u32)>,
    ) -> Self {
        let mut variables = vec![
            ("INTERCEPTOR_SERVICE", service.name.to_string()),
            ("INTERCEPTOR_SANDBOX", principal.sandbox.to_owned()),
        ];
        variables.extend(
            principal
                .subject
                .map(|subject| ("INTERCEPTOR_SUBJECT", subject.to_owned())),
        );
        Self {
            command: command.clone(),
            user,
            variables,
            parser: ResponseParser::new(service, command.interval),
            prints_bare_token: AtomicBool::new(false),
        }
    }

    /// Returns the configured `interval` between runs.
    pub fn interval(&self) -> Duration {
        self.command.interval
    }

    /// Returns false once the program has printed a bare token: only JSON can state a revocation.
    pub fn can_revoke(&self) -> bool {
        !self.prints_bare_token.load(Ordering::Relaxed)
    }

    /// Runs the program, within its `timeout`, and parses its stdout.
    pub async fn fetch(&self) -> Result<Lease, CredentialError> {
        let TokenCommand {
            program, timeout, ..
        } = &self.command;
        let result = match tokio::time::timeout(*timeout, self.run_command()).await {
            Ok(Ok(output)) => self.parse_output(&output),
            Ok(Err(error)) => Err(error.into()),
            Err(_) => {
                Err(anyhow!("the process did not finish within `timeout` = {timeout:?}").into())
            }
        };
        result.map_err(|failure| failure.with_source(&format!("the command {}", program.display())))
    }

    fn parse_output(&self, output: &[u8]) -> Result<Lease, CredentialError> {
        let is_json = output.trim_ascii_start().starts_with(b"{");
        if is_json || self.parser.is_aws() {
            self.prints_bare_token.store(false, Ordering::Relaxed);
            return self.parser.parse(output);
        }
        let secret = Token::parse(output).context("can't use stdout as a token")?;
        self.prints_bare_token.store(true, Ordering::Relaxed);
        Ok(self.parser.create_lease(secret.into(), None))
    }

    async fn run_command(&self) -> anyhow::Result<Zeroizing<Vec<u8>>> {
        // The user database and the program may be on a slow file system.
        let (command, user, runtime) = (self.command.clone(), self.user, Handle::current());
        let variables = self.variables.clone();
        let mut child = run_blocking(move || {
            let _runtime_guard = runtime.enter();
            let child = Self::build_command(&command, user).envs(variables).spawn();
            Ok(KillOnDrop(child.context(
                "can't start the program (no shell splits or expands `command`)",
            )?))
        })
        .await?;
        let stdout = child.0.stdout.take().context("stdout is not piped")?;
        let mut output = Zeroizing::new(Vec::with_capacity(MAX_SECRET_BYTES + 1));
        stdout
            .take(MAX_SECRET_BYTES as u64 + 1)
            .read_to_end(&mut output)
            .await?;
        ensure!(
            output.len() <= MAX_SECRET_BYTES,
            "stdout exceeds the limit of {MAX_SECRET_BYTES} bytes"
        );
        let status = child.0.wait().await?;
        ensure!(
            status.success(),
            "the process ended with {status}; run it manually to see its stderr"
        );
        Ok(output)
    }

    fn build_command(config: &TokenCommand, user: Option<(u32, u32)>) -> Command {
        let mut command = Command::new(&config.program);
        // The engine's environment may contain other tokens, the program's stderr may contain this
        // one, and the workload may have write access to the working directory.
        command
            .args(&config.arguments)
            .env_clear()
            .envs(std::env::var_os("PATH").map(|path| ("PATH", path)))
            .current_dir("/")
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .process_group(0);
        let mut uid = Uid::effective();
        if let Some((user, group)) = user {
            command.uid(user).gid(group);
            uid = user.into();
        }
        if let Ok(Some(user)) = User::from_uid(uid) {
            command.env("HOME", &user.dir);
            command.env("USER", &user.name).env("LOGNAME", &user.name);
        }
        // Programs locate the desktop keyring through this variable.
        command.env("XDG_RUNTIME_DIR", format!("/run/user/{uid}"));
        command
    }
}

/// Kills the child's process group on drop, unless the child has been reaped.
struct KillOnDrop(Child);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        if let Some(leader) = self.0.id() {
            let _ = killpg(Pid::from_raw(leader.cast_signed()), Signal::SIGKILL);
        }
    }
}

//! Writes a subcommand's result to stdout.

use std::io::{self, ErrorKind, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result};
use interceptor_proxy::audit::escape_for_terminal;

/// Prints `text` and a newline. A closed pipe, as with `| head`, is not an error.
pub fn print(text: &str) -> Result<ExitCode> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(error).context("cannot write to standard output")
        }
        _ => Ok(ExitCode::SUCCESS),
    }
}

/// Formats a path whose name a repository or a sandbox chose.
pub fn format_path(path: &Path) -> String {
    escape_for_terminal(&path.to_string_lossy(), libc::PATH_MAX as usize).into_owned()
}

/// Prints `value` as indented JSON.
pub fn print_json(value: &impl serde::Serialize) -> Result<ExitCode> {
    print(&serde_json::to_string_pretty(value)?)
}

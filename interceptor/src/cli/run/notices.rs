//! Prints the notices of `run` on stderr.

use std::collections::HashSet;
use std::fmt::Display;
use std::io::IsTerminal;

use parking_lot::Mutex;
use tracing::Level;

use super::advice::format_allow_command;
use crate::cli::approval::PolicyFile;
use crate::cli::policy_edit::Addition;
use interceptor_proxy::audit::escape_for_terminal;
use interceptor_proxy::ipc::RefusalReport;

/// Limits the output and the memory that a malicious command can cause with refusals.
const MAX_NOTICES: usize = 100;
const MAX_FIELD_CHARS: usize = 300;

/// Prints `notice` on stderr, unless the log level is below `warn`.
pub fn print_notice(notice: impl Display) {
    if !tracing::enabled!(Level::WARN) {
        return;
    }
    // The command may have left the terminal in raw mode.
    let newline = if std::io::stderr().is_terminal() {
        "\r\n"
    } else {
        "\n"
    };
    let text = format!("interceptor: {notice}\n").replace('\n', newline);
    crate::logging::write(text.as_bytes());
}

/// Prints the refusals of one run, and collects their remedies.
#[derive(Default)]
pub struct RefusalPrinter(Mutex<Refusals>);

#[derive(Default)]
struct Refusals {
    notices: HashSet<String>,
    /// The causes of the refused lookups. The requests that follow a lookup repeat its cause.
    lookup_causes: HashSet<String>,
    remedies: Vec<Addition>,
}

impl Refusals {
    fn add_remedies(&mut self, additions: Vec<Addition>) {
        for addition in additions {
            // One route shows that a host with a refused lookup is used for HTTP.
            let is_redundant = matches!(&addition, Addition::Host { address, .. }
                if self.remedies.contains(&Addition::for_host(address.clone()))
                    && self.remedies.iter().any(|it| it.is_route_of(address)));
            if self.remedies.len() < 2 * MAX_NOTICES
                && !is_redundant
                && !self.remedies.contains(&addition)
            {
                self.remedies.push(addition);
            }
        }
    }
}

impl RefusalPrinter {
    /// Prints each distinct refusal once, up to [`MAX_NOTICES`].
    pub fn print_refusal(&self, report: RefusalReport) {
        let mut refusals = self.0.lock();
        let additions = report.remedy.as_deref().map(Addition::parse_line);
        let additions = additions.and_then(Result::ok).unwrap_or_default();
        let is_lookup = matches!(additions[..], [Addition::Host { route: None, .. }]);
        refusals.add_remedies(additions);
        if refusals.notices.len() >= MAX_NOTICES || refusals.lookup_causes.contains(&report.cause) {
            return;
        }
        let notice = format_refusal(&report);
        if refusals.notices.insert(notice.clone()) {
            refusals
                .lookup_causes
                .extend(is_lookup.then_some(report.cause));
            print_notice(notice);
            if refusals.notices.len() == MAX_NOTICES {
                print_notice("no more refusals are shown; --audit-log records them");
            }
        }
    }

    /// Prints the command that adds to `policy_file` what was refused, if it can add anything.
    pub fn print_allow_command(&self, policy_file: &PolicyFile) {
        if let Some(command) = format_allow_command(policy_file, &self.0.lock().remedies) {
            print_notice(format_args!(
                "to allow what was refused, review and run:\n{command}"
            ));
        }
    }
}

fn format_refusal(report: &RefusalReport) -> String {
    let mut notice = format!(
        "refused {}: {}",
        sanitize(&report.attempt),
        sanitize(&report.cause)
    );
    if let Some((table, line)) = report
        .remedy
        .as_ref()
        .and_then(|remedy| remedy.split_once(' '))
    {
        notice += &format!(
            "\n  to allow it, add under {table} in the policy: {}",
            sanitize(line)
        );
    }
    notice
}

fn sanitize(text: &str) -> String {
    escape_for_terminal(text, MAX_FIELD_CHARS).to_string()
}

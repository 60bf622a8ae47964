//! The coding agents that `init` can configure.

use std::fs;
use std::path::Path;

/// What a coding agent needs from the policy and from the command line.
pub struct Agent {
    /// The executable's name, which is also the preset's name.
    pub program: &'static str,
    /// The service preset of its model.
    pub service: &'static str,
    /// The routes that it uses on that service.
    pub routes: &'static [&'static str],
    /// Its `[allow] hosts` entries, as TOML, each with a comment.
    pub hosts: &'static [(&'static str, &'static str)],
    /// Its `[run] env` entries, each with a comment.
    pub env: &'static [(&'static str, &'static str)],
    /// Returns the shell words that follow `program`. They turn off the agent's own sandbox, which
    /// needs bubblewrap.
    pub list_arguments: fn() -> &'static [&'static str],
    /// How to answer its login prompt, whose default choice does not use the placeholder.
    pub login_hint: &'static str,
}

/// Every supported agent.
pub static AGENTS: [Agent; 2] = [
    Agent {
        program: "claude",
        service: "anthropic",
        routes: &[
            "POST /v1/messages",
            "POST /v1/messages/count_tokens",
            "GET /v1/models/**",
            "GET /api/**",
        ],
        hosts: &[(
            r#"{ host = "platform.claude.com", routes.allow = ["GET /v1/oauth/hello"] }"#,
            "Claude Code exits at its first start unless it can reach this URL.",
        )],
        env: &[
            (
                "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1",
                "Turns off telemetry and updates, which this policy would refuse.",
            ),
            (
                "CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL=1",
                "Turns off the download of the plugin catalog.",
            ),
        ],
        list_arguments: list_claude_arguments,
        login_hint: "With an API key, Claude Code asks once whether to use it: choose Yes.",
    },
    Agent {
        program: "codex",
        service: "openai",
        routes: &["GET|POST /v1/responses/**", "GET /v1/models/**"],
        hosts: &[],
        env: &[],
        list_arguments: || &["--no-daemon", "--sandbox", "danger-full-access"],
        login_hint: "Codex asks once how to sign in: choose another way, then the API key.",
    },
];

/// Claude Code's sandbox is off unless the project's settings turn it on.
fn list_claude_arguments() -> &'static [&'static str] {
    let configures_sandbox = |path: &str| {
        Path::new(path).is_file()
            && fs::read_to_string(path).is_ok_and(|settings| settings.contains("\"sandbox\""))
    };
    let paths = [".claude/settings.json", ".claude/settings.local.json"];
    if paths.into_iter().any(configures_sandbox) {
        &["--settings", r#"'{"sandbox":{"enabled":false}}'"#]
    } else {
        &[]
    }
}

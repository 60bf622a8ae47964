//! Real coding agents in a terminal, started with the command that `init` prints.

use serde_json::{Value, json};

use super::model::{build_anthropic_text, build_anthropic_tool_call, stream_events};
use super::terminal::Terminal;
use super::*;

/// The shell script that the model asks the agent to run.
const TOOL_SCRIPT: &str = "cat .env; printenv; echo edited > result.txt";
const RECIPE: &str = include_str!("../../../docs/agent.md");
const USER_MESSAGE: &str = "Inspect the project.";
const FINAL_REPLY: &str = "The task is complete.";

/// Installs the npm entry `name` and Node.js in the home directory, with `executable` on `PATH`.
fn install_agent(workstation: &Workstation, name: &str, executable: &str) {
    let script = format!(
        "cd ~ && mkdir -p node .npm-global/lib/node_modules .local/bin
         ln -s ~/node/bin/node ~/.npm-global/lib/node_modules/.bin/{executable} .local/bin/"
    );
    workstation.shell(&script).assert_success();
    workstation.bind_mount(&programs::dir("nodejs"), &workstation.path("node"));
    let packages = workstation.path(".npm-global/lib/node_modules");
    workstation.bind_mount(&programs::node_modules(name), &packages);
}

/// Runs `init_command` in `terminal`, and returns the command that it prints. Both must be in the
/// documented recipe.
fn run_init(terminal: &Terminal<'_>, init_command: &str) -> String {
    terminal.enter_line(init_command);
    let screen = terminal.wait_for_text("asks once");
    let line = screen.lines().find(|line| line.contains("interceptor run"));
    let run_command = line.unwrap().trim();
    for command in [init_command, run_command] {
        assert_contains(RECIPE, &format!("\n{command}\n"));
    }
    run_command.to_owned()
}

/// Exits the agent with the slash command `command`, and clears the screen. Returns what it
/// showed before that.
fn exit_agent(terminal: &Terminal<'_>, command: &str) -> String {
    terminal.enter_line(command);
    terminal.wait_for_prompt();
    terminal.enter_line("echo status $?");
    let screen = terminal.wait_for_text("status 0");
    terminal.enter_line("clear; echo cleared $?");
    terminal.wait_for_text("cleared 0");
    screen
}

/// Asserts that the tool ran, and that its output reached `model` with placeholders only.
fn assert_tool_output(workstation: &Workstation, model: &MockServer, placeholder_start: &str) {
    assert_eq!(workstation.read("app/result.txt"), "edited\n");
    let bodies = String::from_iter(model.requests().iter().map(RecordedRequest::text));
    assert!(bodies.contains(placeholder_start) && bodies.contains("PORT=3000"));
    assert!(!bodies.contains(TOKEN));
}

fn respond_as_anthropic(request: RecordedRequest) -> Response<Body> {
    let body = request.text();
    match request.path() {
        "/api/hello" | "/v1/oauth/hello" => json(200, &json!({})),
        _ if request.header("x-api-key") != Some(TOKEN) => text(401, "wrong token"),
        "/v1/messages"
            if body.contains(r#""name":"Bash""#) && !body.contains(r#""type":"tool_result""#) =>
        {
            let input = json!({ "command": TOOL_SCRIPT });
            stream_events(build_anthropic_tool_call("Bash", &input), None)
        }
        "/v1/messages" => stream_events(build_anthropic_text(&[FINAL_REPLY]), None),
        _ => text(404, ""),
    }
}

/// Runs two sessions of Claude Code in a project with the file `.claude/settings.json`.
fn run_claude_code_sessions(project_settings: &Value) {
    let workstation = Workstation::new();
    install_agent(&workstation, "agent", "claude");
    workstation.write(
        "app/.env",
        &format!("ANTHROPIC_API_KEY={TOKEN}\nPORT=3000\n"),
    );
    workstation.write("app/.claude/settings.json", &project_settings.to_string());
    let hosts = ["api.anthropic.com", "platform.claude.com"];
    let model = workstation.start_server(&hosts, respond_as_anthropic);
    let terminal = Terminal::open(&workstation);
    let run_command = run_init(&terminal, "interceptor init");

    terminal.enter_line(&run_command);
    terminal.select_option("Choose the text style", "Auto");
    terminal.select_option("Do you want to use this API key?", "Yes");
    terminal.confirm("Security notes");
    terminal.select_option("Trust this folder?", "Yes");
    terminal.wait_for_text("mode on");
    terminal.enter_line(USER_MESSAGE);
    terminal.select_option("Do you want to proceed?", "1. Yes");
    terminal.wait_for_text(FINAL_REPLY);
    exit_agent(&terminal, "/exit");
    assert_tool_output(&workstation, &model, "ANTHROPIC_API_KEY=sk-ant-");

    // The second session asks nothing, and has the history of the first.
    terminal.enter_line(&format!("{run_command} --continue"));
    terminal.wait_for_text(FINAL_REPLY);
}

#[test]
fn claude_code_session_works_after_init() {
    run_claude_code_sessions(&json!({ "permissions": { "defaultMode": "default" } }));
}

#[test]
fn claude_code_session_works_when_project_requires_bubblewrap() {
    run_claude_code_sessions(&json!({
        "permissions": { "defaultMode": "default" },
        "sandbox": { "enabled": true, "failIfUnavailable": true },
    }));
}

fn respond_as_openai(request: RecordedRequest) -> Response<Body> {
    if request.header("authorization") != Some(&format!("Bearer {TOKEN}")) {
        return text(401, "wrong token");
    }
    // This status makes Codex use HTTP in place of a WebSocket.
    if request.method != "POST" {
        return text(426, "");
    }
    let item = if request
        .text()
        .contains(r#""type":"custom_tool_call_output""#)
    {
        let content = json!([{ "type": "output_text", "text": FINAL_REPLY }]);
        json!({ "type": "message", "role": "assistant", "content": content })
    } else {
        let input = format!("text(await tools.exec_command({{ cmd: {TOOL_SCRIPT:?} }}))");
        json!({ "type": "custom_tool_call", "call_id": "call_1", "name": "exec", "input": input })
    };
    let events = [
        json!({ "type": "response.created", "response": { "id": "resp_1" } }),
        json!({ "type": "response.output_item.done", "item": item }),
        json!({ "type": "response.completed", "response": { "id": "resp_1" } }),
    ];
    stream_events(
        events.map(|event| format!("data: {event}\n\n")).into(),
        None,
    )
}

#[test]
fn codex_session_works_after_init() {
    let workstation = Workstation::new();
    install_agent(&workstation, "codex", "codex");
    workstation.write("app/.env", &format!("OPENAI_API_KEY={TOKEN}\nPORT=3000\n"));
    let model = workstation.start_server(&["api.openai.com"], respond_as_openai);
    let terminal = Terminal::open(&workstation);
    let run_command = run_init(&terminal, "interceptor init codex");

    terminal.enter_line(&run_command);
    terminal.select_option("Choose how you want to use Codex", "3. Sign in another way");
    terminal.select_option("Use an OpenAI API key", "1. Use an OpenAI API key");
    terminal.confirm("Detected OPENAI_API_KEY");
    terminal.select_option("Trust this folder?", "1. Trust");
    terminal.wait_for_text("Ask Codex");
    terminal.enter_line(USER_MESSAGE);
    let screen = terminal.wait_for_text(FINAL_REPLY);
    assert!(!screen.contains("interceptor: refused"), "{screen}");
    assert_contains(&exit_agent(&terminal, "/quit"), "interceptor: refused");
    assert_tool_output(&workstation, &model, "OPENAI_API_KEY=sk-");

    // The second session asks nothing, and the stored placeholder is still valid.
    terminal.enter_line(&format!("{run_command} Again."));
    terminal.wait_for_text(FINAL_REPLY);
}

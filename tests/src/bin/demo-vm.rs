//! Boots a guest under qemu behind an attached tap, and verifies and prints what its root can reach.

use anyhow::{Result, ensure};
use interceptor_tests::{CommandExt, Engine, MockServer, TestEnv, VirtualMachine, text};

const TOKEN: &str = "alices-real-token-0123456789";
const POLICY: &str = r#"[service.api]
hosts = ["api.example.com"]
inject = "bearer"
env = "API_KEY"
token = { file = "alice.token" }
"#;
const CALL_API: &str = r#"curl -sS -H "Authorization: Bearer $API_KEY" https://api.example.com/me"#;

fn main() -> Result<()> {
    let env = TestEnv::new();
    VirtualMachine::create_tap(&env);
    let api = MockServer::tls(&env, &["api.example.com"]).respond_with(|request| {
        match request.header("authorization") == Some(&format!("Bearer {TOKEN}")) {
            true => text(200, "signed in as alice"),
            false => text(401, "unknown token"),
        }
    });
    let host_service = MockServer::plain(&env, &[])
        .bind_to((VirtualMachine::GATEWAY, 80).into())
        .respond_with(|_| text(200, "the host's private service"));
    env.write("alice.token", TOKEN);
    let policy = env.write_policy(POLICY, &[&api]);
    let mut engine = Engine::start(&env);

    let arguments = [
        "attach",
        "--host-network",
        "--interface",
        VirtualMachine::TAP,
    ];
    println!("\n$ cat policy.toml\n{POLICY}");
    println!("$ interceptor {} --policy policy.toml", arguments.join(" "));
    let mut attach = engine.cli(&arguments);
    let setup = attach.arg("--policy").arg(policy).assert_success().json();
    println!("Booting Linux under qemu, without KVM, with the kit in its initramfs...");
    let mut vm = VirtualMachine::boot(&env, &setup);
    let mut run_step = |title: &str, command: &str, expected_text: &str| {
        let output = vm.run_command(command);
        println!("\n{title}\n   guest# {command}\n   {}", output.trim_end());
        ensure!(!output.contains(TOKEN), "the real token leaked");
        ensure!(output.contains(expected_text), "expected {expected_text:?}");
        Ok(())
    };

    let placeholder = setup["env"]["API_KEY"].as_str().unwrap_or_default();
    run_step(
        "1. The guest holds a placeholder",
        "echo $API_KEY",
        placeholder,
    )?;
    run_step(
        "2. The engine injects the token",
        CALL_API,
        "signed in as alice",
    )?;
    run_step(
        "3. A placeholder anywhere else is rejected",
        r#"curl -sS -d "$API_KEY" https://api.example.com/paste"#,
        "placeholder_misuse",
    )?;
    let call_host = format!("curl -sS http://{}/", VirtualMachine::GATEWAY);
    run_step(
        "4. The host's services are unreachable",
        &call_host,
        "not_allowed",
    )?;
    run_step(
        "5. Another source address changes nothing: the interface is the identity",
        &format!("ip address add 172.16.0.9 dev eth0; {CALL_API} --interface 172.16.0.9"),
        "signed in as alice",
    )?;
    engine.kill();
    run_step(
        "6. With the engine killed, the guest is blocked",
        &call_host,
        "curl: (7)",
    )?;
    engine.restart();
    run_step(
        "7. A restarted engine resumes it",
        CALL_API,
        "signed in as alice",
    )?;

    ensure!(
        host_service.connection_count() == 0,
        "the guest reached the host's service"
    );
    println!("\nAll as expected. Only the mock API saw the real token.");
    Ok(())
}

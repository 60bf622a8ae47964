//! A real guest kernel behind a tap. The containment tests cover guests in depth.

use interceptor_tests::*;

const POLICY: &str = r#"
[service.api]
hosts = ["api.example.com"]
inject = "bearer"
env = "API_KEY"
token = { file = "token" }
"#;

#[test]
fn qemu_guest_uses_token_and_reaches_no_host_service() {
    let env = TestEnv::new();
    VirtualMachine::create_tap(&env);
    let api = MockServer::tls(&env, &["api.example.com"])
        .respond_with(|request| text(200, request.body.clone()));
    let host_service = MockServer::plain(&env, &[])
        .bind_to((VirtualMachine::GATEWAY, 80).into())
        .respond_with(|_| text(200, "host service"));
    env.write("token", "real-token");
    let policy = env.write_policy(POLICY, &[&api]);
    let mut engine = Engine::start(&env);
    let guest = Sandbox::on_host_network(&env).with_interface(VirtualMachine::TAP);
    let setup = engine.attach_command(&guest, &policy).assert_success();
    let mut vm = VirtualMachine::boot(&env, &setup.json());

    // Both directions carry many segments.
    let call_api = r#"seq 50000 > /data; curl -sS -H "Authorization: Bearer $API_KEY" --data-binary @/data https://api.example.com/ | cmp - /data && echo same"#;
    assert_eq!(vm.run_command(call_api), "same\n");
    let authorization = Some("Bearer real-token");
    assert_eq!(api.requests()[0].header("authorization"), authorization);
    let call_host = format!("curl -sS http://{}/", VirtualMachine::GATEWAY);
    assert!(vm.run_command(&call_host).contains("not_allowed"));

    engine.kill();
    assert!(vm.run_command(&call_host).starts_with("curl: (7)"));
    engine.restart();
    assert_eq!(vm.run_command(call_api), "same\n");

    assert_eq!(host_service.connection_count(), 0);
    engine.detach(&guest, &["--release"]);
    assert_eq!(vm.run_command(&call_host), "host service");
}

//! Programs under the home directory.

use super::*;

/// Installs a `python3` in the home directory, as a version manager does. The system has one too.
fn install_python(workstation: &Workstation) {
    workstation.write("policy.toml", "");
    workstation.write("python/lib/version", "from home\n");
    workstation.write("python/bin/python3", "#!/bin/sh\ncat ~/python/lib/version");
    let script = "mkdir -p ~/.local/bin && ln -s ~/python/bin/python3 ~/.local/bin/";
    workstation.shell(script).assert_success();
}

/// Adds to the policy the line with which `message` ends.
fn apply_suggested_line(workstation: &Workstation, message: &str) {
    let (_, line) = message.split_once("under [run] in the policy: ").unwrap();
    assert_eq!(line, "mount = [\"~/.local/bin:ro\", \"~/python:ro\"]\n");
    workstation.write("policy.toml", &format!("[run]\n{line}"));
}

#[test]
fn invisible_program_or_interpreter_fails_with_working_mount_line() {
    let workstation = Workstation::new();
    install_python(&workstation);
    workstation.write("app/script", "#!/usr/bin/env python3");
    for program in ["python3", "./script", "~/.local/bin/python3"] {
        workstation.write("policy.toml", "");
        let script = format!("sudo interceptor run --policy ~/policy.toml -- {program}");
        let output = workstation.shell(&script).run_to_exit();
        assert_eq!(output.status.code(), Some(127), "{output:?}");
        apply_suggested_line(&workstation, &output.stderr);
        let output = workstation.shell(&script).assert_success();
        assert_eq!((&*output.stdout, &*output.stderr), ("from home\n", ""));
    }
}

#[test]
fn replaced_program_of_child_process_is_reported() {
    let workstation = Workstation::new();
    install_python(&workstation);
    let run_python = || {
        workstation
            .sandboxed_shell("", "python3 -V")
            .assert_success()
    };
    let output = run_python();
    assert_contains(&output.stdout, "Python 3");
    assert_contains(&output.stderr, "another version of python3");
    apply_suggested_line(&workstation, &output.stderr);
    assert_eq!(run_python().stdout, "from home\n");
}

#[test]
fn path_entry_behind_invisible_link_is_resolved() {
    let workstation = Workstation::new();
    install_python(&workstation);
    let script = "ln -s python ~/current && PATH=~/current/bin:$PATH \
        sudo interceptor run --policy ~/policy.toml --mount ~/python:ro -- python3";
    assert_eq!(
        workstation.shell(script).assert_success().stdout,
        "from home\n"
    );
}

#[test]
fn explicit_path_selects_system_program() {
    let workstation = Workstation::new();
    install_python(&workstation);
    let script = "sudo interceptor run --policy ~/policy.toml --env PATH=/usr/bin -- python3 -V";
    assert_contains(
        &workstation.shell(script).assert_success().stdout,
        "Python 3",
    );
}

//! The start of `interceptor run` in a large project.

use std::path::{Path, PathBuf};

use interceptor_tests::{CommandExt, NOBODY, TestEnv};
use nix::sys::resource::UsageWho;
use nix::sys::signal::Signal;

use super::{create_row, read_peak_memory};
use crate::harness::BenchHarness;
use crate::report::Row;
use crate::samples::{read_own_cpu_time, to_millis};

const FILE_COUNTS: [usize; 3] = [1000, 10_000, 100_000];
const FILES_PER_DIRECTORY: usize = 10;
const DIRECTORIES_PER_PACKAGE: usize = 20;

pub fn measure(harness: &BenchHarness) -> Row {
    let (env, policy) = (harness.env, harness.write_policy(""));
    let projects = FILE_COUNTS.map(|file_count| create_project(env, file_count));
    let create_command = |project: &Path| {
        let mut command = env.run_command(&policy, &[]);
        command.current_dir(project);
        command
    };
    let peaks = projects.each_ref().map(|project| {
        let mut command = create_command(project);
        let mut process = command
            .args(["sh", "-c", "echo started; exec sleep 60"])
            .spawn_captured();
        process.wait_for_output("started");
        let peak = read_peak_memory(&process);
        process.signal(Signal::SIGTERM);
        process.wait();
        peak
    });
    let costs = harness.interleave(&projects, |project| {
        let start_time = read_own_cpu_time(UsageWho::RUSAGE_CHILDREN);
        harness.on_proxy_cores(2, || create_command(project).arg("true").assert_success());
        to_millis(read_own_cpu_time(UsageWho::RUSAGE_CHILDREN) - start_time)
    });
    let title = "`interceptor run -- true` in a project of 1,000 / 10,000 / 100,000 files (ms)";
    create_row(title, costs, &peaks)
}

/// Creates a git repository that tracks `file_count` files. Each package also has a `.env` file.
fn create_project(env: &TestEnv, file_count: usize) -> PathBuf {
    let project = env.path(env.unique_name("project"));
    for index in 0..file_count {
        let directory_index = index / FILES_PER_DIRECTORY;
        let package = project.join(format!(
            "package-{}",
            directory_index / DIRECTORIES_PER_PACKAGE
        ));
        env.write(
            package.join(format!("src/module-{directory_index}/file-{index}.py")),
            "",
        );
        if index % (FILES_PER_DIRECTORY * DIRECTORIES_PER_PACKAGE) == 0 {
            env.write(package.join(".env"), "LOG_LEVEL=debug\n");
        }
    }
    let script = format!("git init --quiet && git add . && chown -R {NOBODY}:{NOBODY} .");
    (env.command("sh")
        .args(["-c", &script])
        .current_dir(&project))
    .assert_success();
    project
}

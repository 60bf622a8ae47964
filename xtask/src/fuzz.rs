//! `cargo xtask fuzz`: libFuzzer on stable Rust, for a bounded time.

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

const TARGETS: [&str; 6] = [
    "authorization",
    "aws",
    "policy",
    "handles",
    "postgres",
    "scan",
];
/// Coverage feedback needs no nightly compiler. Only the sanitizers do, and the code under test
/// has no `unsafe` for them to check.
const COVERAGE_FLAGS: &str = "-Cpasses=sancov-module \
    -Cllvm-args=-sanitizer-coverage-level=3 \
    -Cllvm-args=-sanitizer-coverage-inline-8bit-counters \
    -Cllvm-args=-sanitizer-coverage-pc-table \
    -Cllvm-args=-sanitizer-coverage-trace-compares \
    -Copt-level=1 -Cdebug-assertions";

#[derive(clap::Args)]
pub struct Args {
    /// What to fuzz [default: all]
    #[arg(value_parser = TARGETS)]
    targets: Vec<String>,
    /// How long to fuzz each target
    #[arg(long, default_value_t = 60, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
}

pub fn run(sh: &Shell, args: &Args) -> Result<()> {
    // Naming the target keeps the flags away from build scripts.
    let host = cmd!(sh, "rustc --print host-tuple").read()?;
    cmd!(sh, "cargo build --locked --package interceptor-fuzz --features libfuzzer --target {host} --target-dir target/fuzz")
        .env("RUSTFLAGS", COVERAGE_FLAGS)
        .run()
        .context("can't build the fuzzer; libFuzzer needs a C++ compiler, such as Debian's g++")?;

    let seconds = args.seconds.to_string();
    for target in TARGETS {
        if !args.targets.is_empty() && !args.targets.iter().any(|requested| requested == target) {
            continue;
        }
        let corpus = sh.create_dir(format!("target/fuzz/corpus/{target}"))?;
        let seeds = format!("interceptor/proxy/fuzz/seeds/{target}");
        let output_flags = ["-verbosity=0", "-print_funcs=0", "-print_final_stats=1"];
        let limit_flags = ["-timeout=10", "-rss_limit_mb=1024", "-max_len=4096"];
        cmd!(sh, "target/fuzz/{host}/debug/fuzz {corpus} {seeds} {limit_flags...} -max_total_time={seconds} -artifact_prefix={seeds}/ {output_flags...}")
            .env("FUZZ_TARGET", target)
            .run()
            .with_context(|| format!("the input that failed is now in {seeds}, where `cargo test` replays it"))?;
    }
    Ok(())
}

//! `cargo xtask pgo`: a release build, optimized with a profile of `tests/src/bin/train`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::{install, root};

const WORK_DIRECTORY: &str = "target/pgo";

/// The confined proxy can't open a file, and may end with SIGKILL. So the counters are in a file
/// that is mapped before `main`: LLVM's continuous mode, which `%c` in the file's path selects.
const INSTRUMENTATION_FLAGS: [&str; 2] = [
    "-Cllvm-args=-runtime-counter-relocation",
    // A loop would otherwise add its counts only when it ends.
    "-Cllvm-args=-do-counter-promotion=false",
];
/// Continuous mode writes no value profile. Both builds must agree that there is none.
const NO_VALUE_PROFILE_FLAG: &str = "-Cllvm-args=-disable-vp";
/// Code that the training runs rarely or never is still optimized for speed, and not for size.
const NO_SIZE_OPTIMIZATION_FLAG: &str = "-Cllvm-args=-pgso=false";

/// The part of a mangled name that stands for the module that handles each HTTP request.
const REQUEST_PATH_SYMBOL: &str = "interceptor_proxy8protocol4http8pipeline";
/// The training sends many times as many requests.
const MIN_REQUEST_PATH_COUNT: u64 = 1000;

pub fn run(sh: &Shell) -> Result<()> {
    prepare_host(sh)?;
    println!("{}", build_engine(sh)?.display());
    Ok(())
}

/// Installs what [`build_engine`] runs, and fails now if the training would lack privileges.
pub fn prepare_host(sh: &Shell) -> Result<()> {
    install::install_apt_packages(sh, &["ca-certificates", "iproute2", "util-linux"])?;
    if !sh.path_exists(get_profdata_path(sh)?) {
        cmd!(sh, "rustup component add llvm-tools").run()?;
    }
    let probe = root::create_command(sh)?.args(["unshare", "--mount", "--net", "true"]);
    probe.run().context(
        "the profile's training runs the engine, which requires root or sudo, outside a \
         container: `cargo xtask dist --no-profile` packages a plain release build",
    )
}

/// Builds the engine with counters, trains it, and builds it again. Returns the executable's path.
pub fn build_engine(sh: &Shell) -> Result<PathBuf> {
    let work_directory = sh.create_dir(WORK_DIRECTORY)?;
    let counts_directory = work_directory.join("counts");
    let generate_flag = format!("-Cprofile-generate={}/%c", counts_directory.display());
    let flags = [&[generate_flag.as_str()][..], &INSTRUMENTATION_FLAGS].concat();
    let instrumented_engine = compile_engine(sh, &flags)?;

    sh.remove_path(&counts_directory)?;
    sh.create_dir(&counts_directory)?;
    run_training(sh, &instrumented_engine)?;
    let (profdata, profile) = (get_profdata_path(sh)?, work_directory.join("profile"));
    cmd!(sh, "{profdata} merge --output {profile} {counts_directory}").run()?;
    check_profile(sh, &profile)?;

    let use_flag = format!("-Cprofile-use={}", profile.display());
    let optimized_engine = compile_engine(sh, &[&use_flag, NO_SIZE_OPTIMIZATION_FLAG])?;
    // The tests run a debug build, so this is the only check of the optimized code.
    run_training(sh, &optimized_engine)?;
    cmd!(sh, "install {optimized_engine} {work_directory}").run()?;
    Ok(work_directory.join("interceptor"))
}

/// Makes a release build with the caller's `RUSTFLAGS` and `flags`, and returns its path. Cargo
/// keeps those flags out of symbol names, by which a profile identifies functions.
fn compile_engine(sh: &Shell, flags: &[&str]) -> Result<PathBuf> {
    let caller_flags = sh.var("RUSTFLAGS").unwrap_or_default();
    let mut all_flags = Vec::from_iter(caller_flags.split_whitespace());
    all_flags.push(NO_VALUE_PROFILE_FLAG);
    all_flags.extend(flags);
    let host = get_host_tuple(sh)?;
    // Naming the target keeps the flags away from build scripts.
    cmd!(sh, "cargo build --locked --release --package interceptor")
        .args(["--target", &host, "--target-dir", WORK_DIRECTORY])
        .env("CARGO_ENCODED_RUSTFLAGS", all_flags.join("\x1f"))
        .run()?;
    let relative_path = format!("{WORK_DIRECTORY}/{host}/release/interceptor");
    Ok(sh.current_dir().join(relative_path))
}

fn run_training(sh: &Shell, engine: &Path) -> Result<()> {
    let binaries = ["--bin=train", "--bin=socket-helper"];
    cmd!(sh, "cargo build --locked --target-dir target {binaries...}").run()?;
    let training = root::create_command(sh)?.arg(format!("INTERCEPTOR_BIN={}", engine.display()));
    Ok(training.arg("target/debug/train").run()?)
}

/// Fails unless `profile` has counts of the proxy process. With only the supervisor's, the
/// compiler would treat the request path as cold.
fn check_profile(sh: &Shell, profile: &Path) -> Result<()> {
    let profdata = get_profdata_path(sh)?;
    let show = cmd!(
        sh,
        "{profdata} show --counts --function={REQUEST_PATH_SYMBOL}"
    );
    let listing = show.arg(profile).read()?;
    let max_count = (listing.lines())
        .filter_map(|line| line.trim().strip_prefix("Block counts: "))
        .flat_map(|counts| counts.split(['[', ',', ']']))
        .filter_map(|count| count.trim().parse().ok())
        .fold(0, u64::max);
    ensure!(
        max_count >= MIN_REQUEST_PATH_COUNT,
        "{} doesn't cover the request path: the highest count of a function that matches \
         `{REQUEST_PATH_SYMBOL}` is {max_count}, expected at least {MIN_REQUEST_PATH_COUNT}",
        profile.display()
    );
    Ok(())
}

fn get_host_tuple(sh: &Shell) -> Result<String> {
    Ok(cmd!(sh, "rustc --print host-tuple").read()?)
}

fn get_profdata_path(sh: &Shell) -> Result<PathBuf> {
    let library_directory = cmd!(sh, "rustc --print target-libdir").read()?;
    Ok(Path::new(&library_directory).with_file_name("bin/llvm-profdata"))
}

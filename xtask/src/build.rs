//! Regenerates the committed eBPF object, so that a plain `cargo build` needs only stable Rust.

use std::{
    env,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

/// What cargo builds, and where it is committed.
const OBJECTS: [(&str, &str); 3] = [
    (
        "libinterceptor_ebpf_interface.so",
        "interceptor/src/capture/interface/programs.o",
    ),
    (
        "libinterceptor_ebpf.so",
        "interceptor/src/capture/cgroup/programs.o",
    ),
    (
        "examples/libconflicting_hook.so",
        "tests/tests/containment/conflicting_hook.o",
    ),
];
const LINKER_VERSION: &str = "0.13.0";
const LLVM_MAJOR: &str = "22";

#[derive(clap::Args)]
pub struct Args {
    /// Fail if the committed object differs from a fresh build, and change nothing
    #[arg(long)]
    check: bool,
    /// Also run clippy on the programs, which are empty for any other target
    #[arg(long)]
    lint: bool,
}

pub fn run(sh: &Shell, args: &Args) -> Result<()> {
    let sysroot = PathBuf::from(cmd!(sh, "rustc --print sysroot").read()?);
    let sources = sysroot.join("lib/rustlib/src/rust");
    if !sources.exists() {
        cmd!(sh, "rustup component add rust-src").run()?;
    }
    let linker = install_linker(sh, &sysroot)?;
    let flags = build_rustflags(sh, &sources, &linker)?;

    let cargo = |subcommand: &str| {
        cmd!(
            sh,
            "cargo {subcommand} --package interceptor-ebpf --lib --examples"
        )
        .args(["--package", "interceptor-ebpf-interface"])
        .args(["--profile", "ebpf", "--target-dir", "target"])
        .args(["--target", "bpfel-unknown-none", "-Zbuild-std=core"])
        .env("RUSTC_BOOTSTRAP", "1")
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
    };
    if args.lint {
        cargo("clippy").args(["--", "-D", "warnings"]).run()?;
    }
    cargo("build").run()?;

    let host = cmd!(sh, "rustc --print host-tuple").read()?;
    let objcopy = sysroot.join(format!("lib/rustlib/{host}/bin/rust-objcopy"));
    for (built, committed) in OBJECTS {
        let built = format!("target/bpfel-unknown-none/ebpf/{built}");
        let rebuilt = cmd!(sh, "{objcopy} --strip-debug {built} -")
            .env("LD_LIBRARY_PATH", sysroot.join("lib"))
            .output()?
            .stdout;
        if !sh
            .read_binary_file(committed)
            .is_ok_and(|existing| existing == rebuilt)
        {
            ensure!(
                !args.check,
                "{committed} is stale: run `cargo xtask build` and commit the result"
            );
            sh.write_file(committed, rebuilt)?;
        }
    }
    Ok(())
}

/// Local paths are remapped, so that every machine builds the same bytes.
fn build_rustflags(sh: &Shell, sources: &Path, linker: &Path) -> Result<Vec<String>> {
    let mut flags = vec![
        r#"--cfg=bpf_target_arch="x86_64""#.to_owned(),
        format!("-Clinker={}", linker.display()),
        "-Clink-arg=--btf".to_owned(),
    ];
    let mut remap = |from: &Path, to: &str| {
        flags.push(format!("--remap-path-prefix={}={to}", from.display()));
    };
    remap(&sh.current_dir(), ".");
    remap(sources, "rust");
    // The registry's subdirectories are named after the mirror, and appear on the first fetch.
    cmd!(sh, "cargo fetch --quiet --target bpfel-unknown-none").run()?;
    let registries = resolve_tool_directory("CARGO_HOME", ".cargo")?.join("registry/src");
    sh.create_dir(&registries)?;
    for registry in sh.read_dir(registries)? {
        remap(&registry, "crates");
    }
    Ok(flags)
}

/// Returns the path of bpf-linker, which is built once against rustc's own LLVM.
fn install_linker(sh: &Shell, sysroot: &Path) -> Result<PathBuf> {
    let root = resolve_tool_directory("XDG_CACHE_HOME", ".cache")?
        .join(format!("interceptor/bpf-linker-{LINKER_VERSION}"));
    let linker = root.join("bin/bpf-linker");
    if cmd!(sh, "{linker} --version").read().is_ok() {
        return Ok(linker);
    }

    let prefix = format!("libLLVM.so.{LLVM_MAJOR}.");
    let (llvm, name) = (sh.read_dir(sysroot.join("lib"))?.into_iter())
        .find_map(|path| {
            let name = path.file_name()?.to_str()?.to_owned();
            name.starts_with(&prefix).then_some((path, name))
        })
        .with_context(|| format!("no {prefix}* in the toolchain: install it with rustup"))?;
    // This directory becomes the linker's rpath, so it stays.
    sh.remove_path(&root)?;
    let lib = sh.create_dir(root.join("llvm/lib"))?;
    symlink(&llvm, lib.join(name))?;
    symlink(&llvm, lib.join("libLLVM.so"))?;
    cmd!(
        sh,
        "cargo install bpf-linker@{LINKER_VERSION} --locked --root {root}"
    )
    .args([
        "--no-default-features",
        &format!("--features=llvm-{LLVM_MAJOR}"),
    ])
    .env("LLVM_PREFIX", root.join("llvm"))
    .run()?;
    Ok(linker)
}

fn resolve_tool_directory(variable: &str, home_subdirectory: &str) -> Result<PathBuf> {
    env::var_os(variable)
        .map(PathBuf::from)
        .or_else(|| Some(env::home_dir()?.join(home_subdirectory)))
        .with_context(|| format!("set HOME or {variable}"))
}

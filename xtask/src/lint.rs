//! `cargo xtask lint`: formatting and static checks, for each language in the tree.

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::install;

pub fn run(sh: &Shell) -> Result<()> {
    install::install_programs(
        sh,
        &["shellcheck", "python-lint", "js-lint", "dependency-lint"],
    )?;
    install::install_apt_packages(sh, &["git"])?;
    let list_tracked_files = |patterns: &[&str]| -> Result<Vec<String>> {
        let files = cmd!(sh, "git ls-files -- {patterns...}").read()?;
        Ok(files.lines().map(str::to_owned).collect())
    };

    let (python, tools) = (
        &list_tracked_files(&["*.py"])?,
        install::get_directory("python-lint"),
    );
    cmd!(sh, "{tools}/bin/ruff check {python...}").run()?;
    cmd!(sh, "{tools}/bin/ruff format --check {python...}").run()?;
    cmd!(sh, "{tools}/bin/mypy {python...}").run()?;

    let (javascript, modules) = (
        list_tracked_files(&["*.js", "*.[cm]js"])?,
        install::get_directory("js-lint").join("node_modules"),
    );
    cmd!(sh, "{modules}/.bin/eslint {javascript...}")
        .env("NODE_PATH", &modules)
        .run()?;

    // Shell scripts are identified by their first line, since most have no extension.
    let mut scripts = list_tracked_files(&[])?;
    scripts.retain(|file| sh.read_file(file).is_ok_and(|text| is_shell_script(&text)));
    cmd!(sh, "shellcheck {scripts...}").run()?;

    let tools = install::get_directory("dependency-lint");
    cmd!(
        sh,
        "{tools}/bin/cargo-deny --locked check licenses sources bans"
    )
    .run()?;
    match cmd!(sh, "{tools}/bin/cargo-deny fetch db").run() {
        Ok(()) => cmd!(sh, "{tools}/bin/cargo-deny --locked check advisories").run()?,
        Err(_) => eprintln!("advisories were not checked, because their database is unreachable"),
    }
    cmd!(sh, "{tools}/bin/cargo-machete").run()?;

    cmd!(sh, "cargo fmt --all --check").run()?;
    cmd!(sh, "cargo clippy --locked --all-targets -- -D warnings").run()?;
    Ok(())
}

fn is_shell_script(text: &str) -> bool {
    let first_line = text.lines().next().unwrap_or_default();
    first_line.starts_with("#!") && first_line.ends_with("sh")
}

//! Paths of the programs under test, and of those in `tests/programs.txt`.

use std::env;
use std::path::{Path, PathBuf};

/// The `interceptor run` option that mounts these programs in the sandbox.
pub const MOUNT: &str = concat!("--mount=", env!("INTERCEPTOR_TEST_PROGRAMS"), ":ro");

/// A directory for `PATH` that has only `node`, `npm` and `npx`, from the `nodejs` entry.
pub const NODE_DIRECTORY: &str = concat!(env!("INTERCEPTOR_TEST_PROGRAMS"), "/nodejs/path");

/// Returns the world-readable directory of the pip, npm or conda entry `name`.
#[track_caller]
pub fn dir(name: &str) -> PathBuf {
    let dir = Path::new(env!("INTERCEPTOR_TEST_PROGRAMS")).join(name);
    assert!(
        dir.join(".installed").exists(),
        "{name} is missing: run `cargo xtask install {name}`"
    );
    dir
}

/// Returns the path of `executable` in a pip or conda entry, such as `bin("python5", "python")`.
#[track_caller]
pub fn bin(name: &str, executable: &str) -> PathBuf {
    dir(name).join("bin").join(executable)
}

/// Returns the `NODE_PATH` with which `require` finds the packages of the npm entry `name`.
#[track_caller]
pub fn node_modules(name: &str) -> PathBuf {
    dir(name).join("node_modules")
}

/// Returns the `interceptor` binary: `$INTERCEPTOR_BIN`, or the one built with this test.
pub fn interceptor() -> PathBuf {
    env::var_os("INTERCEPTOR_BIN")
        .map_or_else(|| find_workspace_binary("interceptor"), PathBuf::from)
}

/// Returns the workspace binary `name` from the same build as the current executable.
pub fn find_workspace_binary(name: &str) -> PathBuf {
    let current_executable = env::current_exe().unwrap();
    let mut candidates = current_executable
        .ancestors()
        .skip(1)
        .take(2)
        .map(|dir| dir.join(name));
    candidates
        .find(|path| path.is_file())
        .unwrap_or_else(|| panic!("{name} isn't built: run `cargo build --bins`"))
}

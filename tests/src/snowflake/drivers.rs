//! Runs Snowflake's real drivers through the scripts in `tests/drivers`.

use std::ffi::OsString;
use std::process::Command;

use crate::{Sandbox, TestEnv, programs};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Driver {
    Python3,
    Python4,
    Python5,
    Node,
    /// gosnowflake, through ADBC's Python package.
    Go,
}

impl Driver {
    /// Writes the driver's script to `path("work")`, and returns the interpreter and script paths.
    pub fn argv(self, env: &TestEnv) -> Vec<OsString> {
        let python = |name| programs::bin(name, "python");
        let connector = (
            "with_connector.py",
            include_str!("../../drivers/with_connector.py"),
        );
        let (program, (name, script)) = match self {
            Self::Python3 => (python("python3"), connector),
            Self::Python4 => (python("python4"), connector),
            Self::Python5 => (python("python5"), connector),
            Self::Go => (
                python("adbc"),
                ("with_adbc.py", include_str!("../../drivers/with_adbc.py")),
            ),
            Self::Node => {
                let modules = env.path("work/node_modules");
                if !modules.exists() {
                    std::os::unix::fs::symlink(programs::node_modules("node-snowflake"), modules)
                        .unwrap();
                }
                (
                    "node".into(),
                    ("with_node.mjs", include_str!("../../drivers/with_node.mjs")),
                )
            }
        };
        vec![
            program.into(),
            env.write(format!("work/{name}"), script).into(),
        ]
    }

    /// Returns a command that connects with the kit's settings, runs `steps` and disconnects. It
    /// prints a JSON list with each step's result or `{"error": message}`. A step is SQL, or a name
    /// that the script defines.
    pub fn command(self, env: &TestEnv, sandbox: &Sandbox, steps: &[&str]) -> Command {
        let argv = self.argv(env);
        let mut command = sandbox.command(&argv[0]);
        command.args(&argv[1..]).args(steps);
        // The Go driver renames downloads out of `TMPDIR`, which fails across file systems.
        command.env("TMPDIR", sandbox.home());
        command
    }
}

/// Returns a Snowflake CLI command that prints a JSON list of rows for each of `statements`.
pub fn snow_sql(sandbox: &Sandbox, statements: &[&str]) -> Command {
    let mut command = sandbox.command(programs::bin("snow", "snow"));
    command.args(["sql", "--format", "json", "--query", &statements.join(";")]);
    command
}

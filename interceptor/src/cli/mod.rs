//! The command line. Each subcommand is a module with an `Args` type and a `run` function.

mod approval;
mod approve;
mod attach;
mod bind;
mod check;
mod command;
mod detach;
mod doctor;
mod generate;
mod init;
mod kit;
mod list;
mod logs;
mod oci_hook;
mod options;
mod output;
mod policy;
mod prepare;
mod presets;
mod proxy;
mod proxy_args;
mod renew;
mod repository;
mod run;
mod runtime;
mod sandbox_init;
mod serve;
mod serve_background;
mod template;
mod tool_lookup;
mod update;

pub use command::{Cli, Command};
use options::StateDir;
use output::{print, print_json};
pub use runtime::block_on;

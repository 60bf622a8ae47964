//! Adds the runtime handler to a node's containerd: the hook, the base spec and the configuration.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use interceptor::atomic_file::{self, WriteOptions};
use nix::sched::{CloneFlags, setns};
use serde_json::json;
use toml::{Table, Value};

use crate::names::RUNTIME_CLASS;

/// On a disk, because containerd does not start if a handler's base spec is missing.
const INSTALL_DIRECTORY: &str = "/var/lib/interceptor/kubernetes";
const HOOK_TIMEOUT_SECONDS: u32 = 30;
const BLOCK_START: &str = "# BEGIN interceptor\n";
const BLOCK_END: &str = "# END interceptor\n";
const RUNC_TYPE: &str = "io.containerd.runc.v2";
/// The keys that the handler copies from the default one. `options` has the cgroup driver.
const INHERITED_KEYS: [&str; 4] = ["options", "runtime_path", "runtime_type", "snapshotter"];
/// containerd's default capabilities, except `CAP_NET_RAW`.
const CAPABILITIES: [&str; 13] = [
    "CAP_AUDIT_WRITE",
    "CAP_CHOWN",
    "CAP_DAC_OVERRIDE",
    "CAP_FOWNER",
    "CAP_FSETID",
    "CAP_KILL",
    "CAP_MKNOD",
    "CAP_NET_BIND_SERVICE",
    "CAP_SETFCAP",
    "CAP_SETGID",
    "CAP_SETPCAP",
    "CAP_SETUID",
    "CAP_SYS_CHROOT",
];

#[derive(clap::Args)]
pub struct Args {
    /// containerd's configuration file on the node.
    #[arg(long, value_name = "FILE")]
    containerd_config: PathBuf,

    /// The node's command that restarts containerd. It runs only if the handler has changed.
    #[arg(last = true, required = true)]
    restart_command: Vec<String>,
}

/// Installs the handler in the mount namespace of PID 1. The process must have one thread.
pub fn run(args: &Args) -> Result<()> {
    let executable = fs::read("/proc/self/exe")?;
    let host_namespace = File::open("/proc/1/ns/mnt")?;
    setns(host_namespace, CloneFlags::CLONE_NEWNS)
        .context("cannot enter the node's mount namespace")?;

    let directory = Path::new(INSTALL_DIRECTORY);
    let hook_path = directory.join("hook");
    let spec_path = directory.join("base-spec.json");
    let config_path = &args.containerd_config;
    let config_path = config_path.canonicalize().unwrap_or(config_path.clone());
    let old_config = match fs::read_to_string(&config_path) {
        Err(error) if error.kind() == ErrorKind::NotFound => "version = 3\n".to_owned(),
        result => result.with_context(|| format!("cannot read {}", config_path.display()))?,
    };
    let config = add_handler(&old_config, &spec_path)
        .with_context(|| format!("cannot add a runtime handler to {}", config_path.display()))?;
    let spec = build_base_spec(&hook_path);

    write_file(&hook_path, &executable, 0o755)?;
    write_file(&spec_path, spec.as_bytes(), 0o644)?;
    // containerd reads the base spec only at its start. This file is a copy of the one that it has
    // read, so an interrupted installation restarts it at the next attempt.
    let loaded_spec_path = directory.join("loaded-spec.json");
    if config != old_config {
        interceptor::registry::state_directory::remove_if_present(&loaded_spec_path)?;
        let mode = fs::metadata(&config_path).map_or(0o644, |metadata| metadata.mode());
        write_file(&config_path, config.as_bytes(), mode & 0o777)?;
    }
    if !fs::read_to_string(&loaded_spec_path).is_ok_and(|loaded_spec| loaded_spec == spec) {
        restart_containerd(&args.restart_command)?;
        write_file(&loaded_spec_path, spec.as_bytes(), 0o644)?;
    }
    Ok(())
}

fn restart_containerd(command: &[String]) -> Result<()> {
    tracing::info!("restarting containerd with {command:?}");
    let status = Command::new(&command[0]).args(&command[1..]).status();
    let status = status.with_context(|| format!("cannot run {command:?} on the node"))?;
    ensure!(status.success(), "{command:?} failed with {status}");
    Ok(())
}

fn write_file(path: &Path, content: &[u8], mode: u32) -> Result<()> {
    let options = WriteOptions {
        mode: Some(mode),
        is_durable: true,
        ..WriteOptions::default()
    };
    fs::create_dir_all(path.with_file_name(""))
        .and_then(|()| atomic_file::replace(path, content, options))
        .with_context(|| format!("cannot write {}", path.display()))
}

/// Returns the OCI configuration from which containerd starts for each container of the handler.
fn build_base_spec(hook_path: &Path) -> String {
    let mut spec: serde_json::Value =
        serde_json::from_str(include_str!("base_spec.json")).expect("the file is valid JSON");
    spec["process"]["capabilities"] =
        json!({ "bounding": CAPABILITIES, "effective": CAPABILITIES, "permitted": CAPABILITIES });
    spec["hooks"]["createRuntime"] = json!([{
        "path": hook_path,
        "args": ["interceptor-kubernetes", "hook"],
        "timeout": HOOK_TIMEOUT_SECONDS,
    }]);
    format!("{spec:#}\n")
}

/// Returns containerd's `config` with the handler at its end, in place of an earlier one. The rest
/// of the text is unchanged.
fn add_handler(config: &str, spec_path: &Path) -> Result<String> {
    let mut text = match config.split_once(BLOCK_START) {
        Some((before, rest)) => {
            let (_, after) = (rest.split_once(BLOCK_END))
                .with_context(|| format!("it has {BLOCK_START:?} without {BLOCK_END:?}"))?;
            format!("{before}{after}")
        }
        None => config.to_owned(),
    };
    let root = Value::Table(parse_toml(&text)?);
    let plugin = match root.get("version").and_then(Value::as_integer) {
        Some(2) => "io.containerd.grpc.v1.cri",
        Some(3..) => "io.containerd.cri.v1.runtime",
        _ => bail!("its `version` must be 2 or more; run `containerd config migrate`"),
    };
    let settings = (|| root.get("plugins")?.get(plugin)?.get("containerd"))();
    let default_name = (|| settings?.get("default_runtime_name")?.as_str())().unwrap_or("runc");
    let default_handler = (|| settings?.get("runtimes")?.get(default_name)?.as_table())();

    let mut handler = default_handler.cloned().unwrap_or_default();
    handler.retain(|key, _| INHERITED_KEYS.contains(&key));
    let runtime_type = handler.entry("runtime_type").or_insert(RUNC_TYPE.into());
    ensure!(
        runtime_type.as_str() == Some(RUNC_TYPE),
        "the default runtime {default_name} has the type {runtime_type}, and only {RUNC_TYPE} is \
         supported: gVisor and Kata have their own network stack"
    );
    let spec_path = spec_path.display().to_string();
    handler.insert("base_runtime_spec".into(), spec_path.into());
    let key_path = ["plugins", plugin, "containerd", "runtimes", RUNTIME_CLASS];
    let block = key_path.into_iter().rfold(handler, |table, key| {
        Table::from_iter([(key.to_owned(), Value::Table(table))])
    });

    if !text.ends_with('\n') {
        text.push('\n');
    }
    text += &format!("{BLOCK_START}{block}{BLOCK_END}");
    parse_toml(&text).with_context(|| format!("remove its own handler {RUNTIME_CLASS}"))?;
    Ok(text)
}

/// The `toml` crate's rendered error is not used: it quotes a line, which may have a password.
fn parse_toml(text: &str) -> Result<Table> {
    (text.parse::<Table>()).map_err(|error| anyhow::anyhow!("invalid TOML: {}", error.message()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn add_test_handler(config: &str) -> Result<String> {
        add_handler(config, Path::new("/spec.json"))
    }

    #[test]
    fn handler_inherits_cgroup_driver_and_no_annotations() {
        for (version, plugin) in [
            (2, "io.containerd.grpc.v1.cri"),
            (3, "io.containerd.cri.v1.runtime"),
        ] {
            let table = format!("plugins.'{plugin}'.containerd.runtimes.runc");
            let config = format!(
                "version = {version} # comment\n[{table}]\npod_annotations = ['*']\n\
                 [{table}.options]\nSystemdCgroup = true"
            );
            let result = add_test_handler(&config).unwrap();
            assert!(result.starts_with(&config));
            assert_eq!(add_test_handler(&result).unwrap(), result);
            let root = parse_toml(&result).unwrap();
            let expected = toml::toml! {
                base_runtime_spec = "/spec.json"
                runtime_type = "io.containerd.runc.v2"
                options.SystemdCgroup = true
            };
            let handlers = &root["plugins"][plugin]["containerd"]["runtimes"];
            assert_eq!(handlers["interceptor"], Value::Table(expected));
        }
    }

    #[test]
    fn unsupported_config_is_refused_with_its_cause() {
        let table = "version = 3\n[plugins.'io.containerd.cri.v1.runtime'.containerd.runtimes";
        for (config, expected) in [
            ("disabled_plugins = ['cri']".into(), "`version`"),
            ("version = 3\n# BEGIN interceptor\n".into(), "without"),
            (format!("{table}.interceptor]"), "its own handler"),
            (
                format!("{table}.runc]\nruntime_type = 'io.containerd.runsc.v1'"),
                "gVisor",
            ),
        ] {
            let message = format!("{:#}", add_test_handler(&config).unwrap_err());
            assert!(message.contains(expected), "{message}");
        }
    }
}

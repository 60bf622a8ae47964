//! Locates the cgroup v2 and bpffs mounts, and validates the pin directory.

use std::{
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use procfs_core::{
    FromRead,
    process::{MountInfo, MountOptFields, Stat},
};
use rustix::{
    fs::{major, minor, statfs},
    mount::{MountFlags, mount},
};

/// The error message for a host without a cgroup v2 mount.
pub const NO_CGROUP_V2_ERROR: &str = "this host has no cgroup v2 hierarchy: boot with \
    systemd.unified_cgroup_hierarchy=1, or run `mount -t cgroup2 none /sys/fs/cgroup/unified`";

const SYSTEM_BPFFS: &str = "/sys/fs/bpf";
const CURRENT_TASK_DIR: &str = "/proc/thread-self";

/// Returns the mounts that are visible to the task whose `/proc` directory is `task_dir`.
pub fn read_task_mounts(task_dir: &Path) -> io::Result<Vec<MountInfo>> {
    // A mount path can contain bytes that are not valid UTF-8.
    let text = fs::read(task_dir.join("mountinfo"))?;
    let text = String::from_utf8_lossy(&text);
    let mounts = text.lines().map(MountInfo::from_line);
    mounts
        .map(|mount| mount.map_err(io::Error::other))
        .collect()
}

/// Returns the directory of the cgroup that `/proc/PID/cgroup` lists as `name`.
pub fn resolve_cgroup_path(name: &Path) -> Result<PathBuf> {
    let mounts = read_task_mounts(Path::new(CURRENT_TASK_DIR))?;
    let mut hierarchies = mounts.iter().filter(|mount| mount.fs_type == "cgroup2");
    hierarchies
        .find_map(|mount| Some(mount.mount_point.join(name.strip_prefix(&mount.root).ok()?)))
        .context(NO_CGROUP_V2_ERROR)
}

/// Creates the pin directory `dir`. If `dir` is under `/sys/fs/bpf` and no bpffs is mounted there,
/// mounts one first, as systemd does at boot.
pub fn create_pin_dir(dir: &Path) -> Result<()> {
    if needs_system_bpffs_mount(dir) {
        let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
        mount("bpf", SYSTEM_BPFFS, "bpf", flags, c"mode=0700")
            .with_context(|| format!("can't mount a bpffs at {SYSTEM_BPFFS}"))?;
    }
    check_pin_dir(dir)?;
    fs::create_dir_all(dir).with_context(|| format!("can't create {}", dir.display()))
}

fn needs_system_bpffs_mount(dir: &Path) -> bool {
    let system_bpffs = Path::new(SYSTEM_BPFFS);
    dir.starts_with(system_bpffs) && system_bpffs.exists() && !is_bpffs(find_existing_ancestor(dir))
}

/// Returns `dir` if it exists, and otherwise its closest existing ancestor.
fn find_existing_ancestor(dir: &Path) -> &Path {
    (dir.ancestors().find(|ancestor| ancestor.exists())).unwrap_or(Path::new("."))
}

/// Checks that pins in `dir` would outlive this process.
pub fn check_pin_dir(dir: &Path) -> Result<()> {
    if needs_system_bpffs_mount(dir) {
        return Ok(());
    }
    let existing = find_existing_ancestor(dir);
    ensure!(
        is_bpffs(existing),
        "{} is not on a bpffs: mount one with `mount -t bpf bpf {SYSTEM_BPFFS}`, \
         and give --pin-dir a directory under it",
        dir.display()
    );
    ensure!(
        is_mounted_elsewhere(existing)?,
        "the bpffs at {} is mounted only in this process's mount namespace, so its pinned \
         links would be detached on exit and sandboxes set free: mount the bpffs on the \
         host before the engine starts",
        dir.display()
    );
    Ok(())
}

fn is_bpffs(path: &Path) -> bool {
    statfs(path).is_ok_and(|stats| stats.f_type as u32 == libc::BPF_FS_MAGIC as u32)
}

/// Returns true if the file system of `path` would stay mounted after this process exits.
fn is_mounted_elsewhere(path: &Path) -> Result<bool> {
    let device = fs::metadata(path)?.dev();
    let device = format!("{}:{}", major(device), minor(device));
    let has_master = |mount: &MountInfo| {
        mount.majmin == device
            && (mount.opt_fields.iter()).any(|field| matches!(field, MountOptFields::Master(_)))
    };
    if read_task_mounts(Path::new(CURRENT_TASK_DIR))?
        .iter()
        .any(has_master)
    {
        return Ok(true);
    }

    let namespace = fs::read_link(Path::new(CURRENT_TASK_DIR).join("ns/mnt"))?;
    let task_holds_mount = |task_dir: PathBuf| {
        let mounts = read_task_mounts(&task_dir).unwrap_or_default();
        (mounts.iter()).any(|mount| mount.majmin == device || Path::new(&mount.root) == namespace)
    };
    let fd_holds_namespace =
        |fd: PathBuf| fs::read_link(fd).is_ok_and(|target| target == namespace);
    // Check the parent first. It almost always matches, which avoids scanning all of /proc.
    let parent = Path::new("/proc").join(std::os::unix::process::parent_id().to_string());
    let processes = list_directory(Path::new("/proc")).filter(|process| !process.is_symlink());
    Ok([parent].into_iter().chain(processes).any(|process| {
        (list_directory(&process.join("task")).any(task_holds_mount)
            || list_directory(&process.join("fd")).any(fd_holds_namespace))
            && outlives_engine(&process)
    }))
}

/// Returns false if `process_dir` is that of this process or of a child, such as the proxy, which
/// shares its mounts until it is confined.
fn outlives_engine(process_dir: &Path) -> bool {
    let engine_id = std::process::id().cast_signed();
    Stat::from_file(process_dir.join("stat"))
        .is_ok_and(|stat| stat.pid != engine_id && stat.ppid != engine_id)
}

/// Returns the paths in `dir`. Errors are ignored, because processes can exit during the listing.
fn list_directory(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.map(|entry| entry.path())
}

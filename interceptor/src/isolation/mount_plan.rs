//! Plans which host files are visible in the sandbox. The `mounts` module builds the plan.
//!
//! Host files keep their paths. A path that no entry covers does not exist in the sandbox.

mod protection;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

pub use self::protection::{ProtectedPath, Protection};
use super::guarded_path::Cover;
use super::host::{self, MountTable, ResolvedPath, open_host_path};
use super::mount_entry::Entry;
use super::network::DNS_SERVER_ADDRESS;
use super::user::User;

/// The path of the kit directory inside the sandbox.
pub const KIT_DIRECTORY: &str = "/run/interceptor-kit";

const SYSTEM_DIRECTORIES: [&str; 12] = [
    "/bin", "/etc", "/gnu", "/lib", "/lib32", "/lib64", "/libx32", "/nix", "/opt", "/sbin",
    "/snap", "/usr",
];
const TEMP_DIRECTORIES: [&str; 3] = ["/tmp", "/var/tmp", "/dev/shm"];
/// Each entry of a snapshotted directory requires one mount.
const MAX_SNAPSHOT_ENTRIES: usize = 2000;

/// The layout of a sandbox's file system.
pub struct MountPlan {
    /// Sorted by path, so that a directory precedes its contents.
    entries: BTreeMap<PathBuf, Entry>,
    mounts: MountTable,
    /// The canonical path of each bind mount, and whether it is writable.
    bind_mounts: BTreeMap<PathBuf, bool>,
    protected_files: Vec<ProtectedFile>,
    guarded_paths: BTreeMap<PathBuf, Cover>,
}

/// A path in a writable directory that a mount point protects from replacement.
struct ProtectedFile {
    path: PathBuf,
    /// Kept open, so that a replacement cannot reuse its inode number.
    file: OwnedFd,
}

impl MountPlan {
    /// Creates the default plan for `user`: read-only system directories, private temporary and
    /// home directories, and generated files in `/etc`.
    pub fn new(user: &User) -> Result<Self> {
        let mut entries = BTreeMap::new();
        for path in SYSTEM_DIRECTORIES.map(PathBuf::from) {
            entries.extend(entry_for_host_path(&path, false).map(|entry| (path, entry)));
        }
        entries.extend(TEMP_DIRECTORIES.map(|path| (path.into(), Entry::Tmpfs { mode: 0o1777 })));
        let (mode, uid, gid) = (0o755, 0, 0);
        entries.extend([
            (user.home(), Entry::Tmpfs { mode: 0o700 }),
            ("/run".into(), Entry::Tmpfs { mode }),
            ("/var/run".into(), Entry::Link("/run".into())),
            (KIT_DIRECTORY.into(), Entry::Directory { mode, uid, gid }),
        ]);
        let mut mount_plan = Self {
            entries,
            mounts: MountTable::read()?,
            bind_mounts: BTreeMap::new(),
            protected_files: Vec::new(),
            guarded_paths: BTreeMap::new(),
        };
        mount_plan.snapshot_directory(Path::new("/etc"))?;
        for (name, text) in generate_etc_files(user)? {
            mount_plan.entries.insert(name.into(), Entry::Text(text));
        }
        Ok(mount_plan)
    }

    /// Returns true if bind-mounting `directory` would replace a private tmpfs, expose the host
    /// home directory of `user`, or overlap a reserved path.
    pub fn overlaps_private_mount(&self, directory: &Path, user: &User) -> bool {
        let is_private = |entry: &Entry| matches!(entry, Entry::Tmpfs { .. });
        let mut descendants = self
            .entries
            .iter()
            .filter(|(path, _)| path.starts_with(directory));
        descendants.any(|(_, entry)| is_private(entry))
            || user
                .host_home
                .canonicalize()
                .is_ok_and(|home| home == directory)
            || is_reserved_path(directory)
    }

    /// Adds a bind mount of `path`, and the symbolic links that lead to it. Rejects reserved paths,
    /// special files, and paths that overlap a `cgroup2`, `bpf` or `proc` mount.
    pub fn add_bind_mount(&mut self, path: &Path, writable: bool) -> Result<()> {
        let display_path = path.display();
        let canonical_path = path
            .canonicalize()
            .with_context(|| format!("cannot share {display_path}"))?;
        ensure!(
            !is_reserved_path(&canonical_path),
            "cannot share {display_path}: the sandbox has its own mount there; specify \
             another directory"
        );
        ensure!(
            canonical_path.is_dir() || canonical_path.is_file(),
            "cannot share {display_path}: a socket, pipe or device would be a way around the engine"
        );
        if let Some(control_mount) = self.mounts.find_control_mount(&canonical_path) {
            bail!(
                "cannot share {display_path}: {} would let the command leave the sandbox; \
                 unmount it or use another directory",
                control_mount.display()
            );
        }
        let resolved = ResolvedPath::resolve(path)?;
        for link in resolved
            .directory_links
            .into_iter()
            .chain(resolved.file_links)
        {
            if self.get_writability(&link).is_none()
                && let Ok(target) = link.read_link()
            {
                self.entries
                    .entry(link)
                    .or_insert(Entry::Link(target.into()));
            }
        }
        self.bind_mounts.insert(canonical_path.clone(), writable);
        // A directory that is already snapshotted, such as /etc, keeps its entries.
        if !matches!(
            self.entries.get(&canonical_path),
            Some(Entry::Directory { .. })
        ) {
            // Remove generated entries under it, which would be created in the host's directory.
            self.entries.retain(|path, entry| {
                matches!(entry, Entry::Host { .. }) || !path.starts_with(&canonical_path)
            });
            self.entries
                .insert(canonical_path, Entry::Host { writable });
        }
        Ok(())
    }

    /// Replaces the tmpfs home of `user` with the host directory `source`, unless a bind mount
    /// covers it. Call it last.
    pub fn set_persistent_home(&mut self, user: &User, source: &Path) {
        if let Some(entry @ Entry::Tmpfs { .. }) = self.entries.get_mut(&user.home()) {
            *entry = Entry::PersistentHome(source.into());
        }
    }

    /// Returns true if the host's directory entry `path` exists in the sandbox. Its parent must be
    /// canonical, and it is not followed if it is a symbolic link.
    pub fn contains(&self, path: &Path) -> bool {
        self.get_writability(path).is_some()
            || matches!(
                self.entries.get(path),
                Some(Entry::Link(_) | Entry::Directory { .. })
            )
    }

    /// Returns the canonical path of each bind mount, and whether it is writable.
    pub fn bind_mounts(&self) -> &BTreeMap<PathBuf, bool> {
        &self.bind_mounts
    }

    /// Returns true if the host file at `path` is visible in the sandbox.
    pub fn is_visible(&self, path: &Path) -> bool {
        path.canonicalize()
            .is_ok_and(|canonical_path| self.get_writability(&canonical_path).is_some())
    }

    /// Hides the file `secret`, even if the host later replaces it. Returns the previously writable
    /// directories that this made read-only.
    ///
    /// A mount over the file would disappear when the host renames another file over it, and would
    /// not cover a temporary file next to it. Every visible ancestor is therefore snapshotted.
    pub fn hide_secret(&mut self, secret: &Path) -> Result<Vec<PathBuf>> {
        let resolved = ResolvedPath::resolve(secret)?;
        ensure!(
            !has_hard_links(&resolved.target),
            "it has other hard links, through which the command could read it; replace it \
             with a copy"
        );
        let names = self.find_aliases(resolved.file_links.iter().chain([&resolved.target]));
        let mut snapshotted = Vec::new();
        for path in self
            .find_aliases(&resolved.directory_links)
            .iter()
            .chain(&names)
        {
            snapshotted.extend(self.snapshot_ancestors(path, |_| true)?);
        }
        for name in names {
            ensure!(
                !self.bind_mounts.contains_key(&name),
                "it is also passed to --mount; drop that flag"
            );
            self.entries.remove(&name);
        }
        Ok(snapshotted)
    }

    /// Prevents the command from modifying `file`, which a later run will read, even if the host
    /// replaces it. Snapshots its writable ancestors, and returns them.
    fn protect_trusted_file(&mut self, file: &Path) -> Result<Vec<PathBuf>> {
        let mut snapshotted = Vec::new();
        for path in self.find_aliases(ResolvedPath::resolve(file)?.paths()) {
            snapshotted.extend(self.snapshot_ancestors(&path, |writable| writable)?);
        }
        self.protect_file(file)?;
        Ok(snapshotted)
    }

    /// Prevents the command from modifying or replacing `file`, until the host replaces it. Its
    /// ancestor directories stay writable.
    pub fn protect_file(&mut self, file: &Path) -> Result<()> {
        let resolved = ResolvedPath::resolve(file)?;
        // A mount point can be neither renamed nor removed.
        for path in self.find_aliases(resolved.paths()) {
            if self.get_writability(&path) != Some(true) || host::get_file_id(&path).is_none() {
                continue;
            }
            for directory in path.ancestors().skip(1) {
                if self.get_writability(directory) == Some(true) {
                    self.entries
                        .insert(directory.into(), Entry::Host { writable: true });
                }
            }
            let writable = path.is_dir() && !path.is_symlink();
            self.entries.insert(path.clone(), Entry::Host { writable });
            if self.get_parent_writability(&path) == Some(true) {
                let file = open_host_path(&path)?;
                self.protected_files.push(ProtectedFile { path, file });
            }
        }
        let is_only_root_writable =
            |metadata: fs::Metadata| metadata.uid() == 0 && metadata.mode() & 0o022 == 0;
        ensure!(
            !has_hard_links(&resolved.target)
                || resolved.target.metadata().is_ok_and(is_only_root_writable),
            "it has other hard links, through which the command could modify it; replace it \
             with a copy"
        );
        Ok(())
    }

    /// Returns a protected path that the host has replaced, which removed its protection.
    pub fn find_replaced_file(&self) -> Option<&Path> {
        for ProtectedFile { path, file } in &self.protected_files {
            let is_unchanged = rustix::fs::fstat(file)
                .is_ok_and(|stat| host::get_file_id(path) == Some((stat.st_dev, stat.st_ino)));
            if !is_unchanged {
                return Some(path);
            }
        }
        None
    }

    /// Returns true if [`find_replaced_file`](Self::find_replaced_file) has any path to check.
    pub fn has_protected_files(&self) -> bool {
        !self.protected_files.is_empty()
    }

    /// Returns the writable bind mount that contains `path` or a symbolic link in its resolution.
    pub fn find_writable_bind_mount(&self, path: &Path) -> Result<Option<&Path>> {
        let paths = self.find_aliases(ResolvedPath::resolve(path)?.paths());
        let mut bind_mounts = self
            .bind_mounts
            .iter()
            .filter(|(_, writable)| **writable)
            .map(|(path, _)| path.as_path());
        Ok(bind_mounts.find(|bind_mount| paths.iter().any(|path| path.starts_with(bind_mount))))
    }

    /// Returns the entries to create, including a mask for each visible host Unix socket.
    pub(super) fn build_entries(&self) -> Result<Vec<(OsString, Entry)>> {
        let mut entries = self.entries.clone();
        let mut sockets = self.find_aliases(&host::list_unix_sockets()?);
        sockets.retain(|socket| self.get_writability(socket).is_some());
        entries.extend(sockets.into_iter().map(|socket| (socket, Entry::Mask)));
        Ok(entries
            .into_iter()
            .map(|(path, entry)| (path.into(), entry))
            .collect())
    }

    fn find_aliases<'a>(&self, paths: impl IntoIterator<Item = &'a PathBuf>) -> Vec<PathBuf> {
        paths
            .into_iter()
            .flat_map(|path| self.mounts.find_aliases(path))
            .collect()
    }

    /// Returns whether the host's `path` is writable in the sandbox, or `None` if it is not
    /// visible.
    fn get_writability(&self, path: &Path) -> Option<bool> {
        match path
            .ancestors()
            .find_map(|ancestor| self.entries.get(ancestor))?
        {
            Entry::Host { writable } => Some(*writable),
            _ => None,
        }
    }

    fn get_parent_writability(&self, path: &Path) -> Option<bool> {
        self.get_writability(path.parent()?)
    }

    /// Snapshots each visible ancestor of `path` whose writability satisfies `predicate`. Returns
    /// those that were writable.
    fn snapshot_ancestors(
        &mut self,
        path: &Path,
        predicate: fn(bool) -> bool,
    ) -> Result<Vec<PathBuf>> {
        let ancestors: Vec<_> = path.ancestors().skip(1).collect();
        let mut made_read_only = Vec::new();
        for directory in ancestors.into_iter().rev() {
            let Some(writable) = self
                .get_writability(directory)
                .filter(|writable| predicate(*writable))
            else {
                continue;
            };
            self.snapshot_directory(directory)?;
            made_read_only.extend(writable.then(|| directory.to_owned()));
        }
        Ok(made_read_only)
    }

    /// Replaces the bind mount of `directory` with a read-only directory that has one mount per
    /// current entry. Changes inside those entries stay visible. Entries that the host adds or
    /// replaces later are not visible, and the command cannot add or replace any.
    fn snapshot_directory(&mut self, directory: &Path) -> Result<()> {
        let writable = self.get_writability(directory) == Some(true);
        let error_context = || format!("cannot list {}", directory.display());
        let metadata = directory.metadata().with_context(error_context)?;
        for (index, child) in directory
            .read_dir()
            .with_context(error_context)?
            .enumerate()
        {
            ensure!(
                index < MAX_SNAPSHOT_ENTRIES,
                "the directory {} exceeds the limit of {MAX_SNAPSHOT_ENTRIES} entries; move \
                 the protected file out of it",
                directory.display()
            );
            let path = child.with_context(error_context)?.path();
            if let Some(entry) = entry_for_host_path(&path, writable) {
                self.entries.entry(path).or_insert(entry);
            }
        }
        let (mode, uid, gid) = (metadata.mode() & 0o7777, metadata.uid(), metadata.gid());
        self.entries
            .insert(directory.into(), Entry::Directory { mode, uid, gid });
        Ok(())
    }
}

/// Returns true if `path` is under a directory that every sandbox sees.
pub fn is_in_system_directory(path: &Path) -> bool {
    SYSTEM_DIRECTORIES.iter().any(|it| path.starts_with(it))
}

/// Returns the entry that exposes the host's `path`, or `None` for a socket, pipe or device.
fn entry_for_host_path(path: &Path, writable: bool) -> Option<Entry> {
    let file_type = path.symlink_metadata().ok()?.file_type();
    if file_type.is_symlink() {
        return Some(Entry::Link(path.read_link().ok()?.into()));
    }
    (file_type.is_dir() || file_type.is_file()).then_some(Entry::Host { writable })
}

fn has_hard_links(path: &Path) -> bool {
    path.metadata()
        .is_ok_and(|metadata| metadata.is_file() && metadata.nlink() > 1)
}

/// Returns true if `path` overlaps the sandbox's own `/dev`, `/proc`, `/sys` or kit directory.
fn is_reserved_path(path: &Path) -> bool {
    let is_device = path.starts_with("/dev") && !path.starts_with("/dev/shm");
    is_device
        || Path::new(KIT_DIRECTORY).starts_with(path)
        || [KIT_DIRECTORY, "/proc", "/sys"]
            .iter()
            .any(|reserved| path.starts_with(reserved))
}

/// Returns the path and content of each generated file in `/etc`. The host's versions refer to
/// daemons that the command cannot reach, or to addresses that the engine did not assign.
fn generate_etc_files(user: &User) -> Result<[(&'static str, String); 4]> {
    let User { name, uid, gid, .. } = user;
    let hostname = nix::unistd::gethostname()?;
    let hostname = hostname.to_string_lossy();
    let accounts = fs::read("/etc/passwd").unwrap_or_default();
    let mut passwd = format!("{name}:x:{uid}:{gid}::{}:/bin/sh\n", user.home().display());
    let accounts = String::from_utf8_lossy(&accounts);
    let is_other_account = |line: &&str| line.split(':').next() != Some(name);
    passwd.extend(accounts.split_inclusive('\n').filter(is_other_account));
    Ok([
        ("/etc/passwd", passwd),
        (
            "/etc/resolv.conf",
            format!("nameserver {DNS_SERVER_ADDRESS}\n"),
        ),
        (
            "/etc/hosts",
            format!("127.0.0.1 localhost {hostname}\n::1 localhost\n"),
        ),
        (
            "/etc/nsswitch.conf",
            "passwd: files\ngroup: files\nhosts: files dns\n".into(),
        ),
    ])
}

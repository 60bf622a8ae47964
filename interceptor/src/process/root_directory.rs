//! The proxy's root directory: a tmpfs that is in no mount table and holds only resolver files.

use std::fs::{self, File};
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::{fs::MetadataExt, net::UnixStream};
use std::path::Path;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use rustix::fs::{AtFlags, Mode, OFlags, chmodat, fchmod, mkdirat, openat, renameat, unlinkat};
use rustix::io::Errno;
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsconfig_set_string, fsmount,
    fsopen,
};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};

/// The files that `getaddrinfo` reads, relative to the root directory.
const RESOLVER_FILES: [&str; 4] = [
    "etc/gai.conf",
    "etc/host.conf",
    "etc/hosts",
    "etc/resolv.conf",
];
/// These two sources are built into glibc. Others are shared libraries, which the proxy cannot load.
const NSSWITCH_CONF: &str = "hosts: files dns\n";
const STAGING_PATH: &str = "staging";
/// A file can change again within this time and keep its timestamps.
const TIMESTAMP_GRANULARITY: Duration = Duration::from_secs(1);

pub(super) struct RootDirectory {
    mount: OwnedFd,
    /// The version of each of `RESOLVER_FILES` that was copied last, if it is known.
    copied_versions: Mutex<[Option<FileVersion>; RESOLVER_FILES.len()]>,
}

#[derive(Clone, Copy, PartialEq)]
enum FileVersion {
    Absent,
    Present {
        device: u64,
        inode: u64,
        change_time: (i64, i64),
    },
}

impl RootDirectory {
    pub(super) fn create() -> io::Result<Self> {
        let context = fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
        fsconfig_set_string(&context, "mode", "0755")?;
        fsconfig_create(&context)?;
        let attributes = MountAttrFlags::MOUNT_ATTR_NODEV
            | MountAttrFlags::MOUNT_ATTR_NOEXEC
            | MountAttrFlags::MOUNT_ATTR_NOSUID;
        let mount = fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, attributes)?;
        let mode = Mode::from_raw_mode(0o755);
        mkdirat(&mount, "etc", mode)?;
        // The umask applies to `mkdirat`.
        chmodat(&mount, "etc", mode, AtFlags::empty())?;
        let root_directory = Self {
            mount,
            copied_versions: Mutex::default(),
        };
        root_directory.replace_file("etc/nsswitch.conf", NSSWITCH_CONF.as_bytes())?;
        root_directory.refresh_resolver_files()?;
        Ok(root_directory)
    }

    /// Copies each resolver file that changed. An error in one does not stop the others.
    pub(super) fn refresh_resolver_files(&self) -> io::Result<()> {
        let mut copied_versions = self.copied_versions.lock();
        let mut result = Ok(());
        for (path, copied_version) in RESOLVER_FILES.into_iter().zip(&mut *copied_versions) {
            if let Err(error) = self.refresh_file(path, copied_version) {
                let message = format!("cannot copy /{path} for the proxy: {error}");
                result = Err(io::Error::new(error.kind(), message));
            }
        }
        result
    }

    /// Sends the directory over `channel`, for [`receive_root_directory`].
    pub(super) fn send_descriptor(&self, channel: &UnixStream) -> io::Result<()> {
        let descriptors = [self.mount.as_fd()];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&descriptors));
        let payload = [IoSlice::new(&[0])];
        sendmsg(channel, &payload, &mut control, SendFlags::NOSIGNAL)?;
        Ok(())
    }

    fn refresh_file(&self, path: &str, copied_version: &mut Option<FileVersion>) -> io::Result<()> {
        let host_path = Path::new("/").join(path);
        let version = get_stable_version(&host_path)?;
        if version.is_some() && version == *copied_version {
            return Ok(());
        }
        match fs::read(host_path) {
            Ok(content) => self.replace_file(path, &content)?,
            Err(error) if is_absent(&error) => {
                match unlinkat(&self.mount, path, AtFlags::empty()) {
                    Ok(()) | Err(Errno::NOENT) => {}
                    Err(error) => return Err(error.into()),
                }
            }
            Err(error) => return Err(error),
        }
        *copied_version = version;
        Ok(())
    }

    /// Replaces the file atomically, so that a concurrent lookup never reads part of it.
    fn replace_file(&self, path: &str, content: &[u8]) -> io::Result<()> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC | OFlags::CLOEXEC;
        let mode = Mode::from_raw_mode(0o644);
        let mut file = File::from(openat(&self.mount, STAGING_PATH, flags, mode)?);
        fchmod(&file, mode)?;
        file.write_all(content)?;
        Ok(renameat(&self.mount, STAGING_PATH, &self.mount, path)?)
    }
}

/// Returns the directory that [`RootDirectory::send_descriptor`] queued on `channel`.
pub(super) fn receive_root_directory(channel: &UnixStream) -> io::Result<OwnedFd> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::DONTWAIT;
    recvmsg(
        channel,
        &mut [IoSliceMut::new(&mut [0])],
        &mut control,
        flags,
    )?;
    let descriptor = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    descriptor.ok_or_else(|| io::Error::other("the first message has no descriptor"))
}

/// Returns the version of the file at `path`, or `None` if it changed too recently for its
/// timestamps to reveal another change.
fn get_stable_version(path: &Path) -> io::Result<Option<FileVersion>> {
    let metadata = match fs::metadata(path) {
        Err(error) if is_absent(&error) => return Ok(Some(FileVersion::Absent)),
        result => result?,
    };
    let age = SystemTime::now().duration_since(metadata.modified()?);
    let is_recent = age.is_ok_and(|age| age < TIMESTAMP_GRANULARITY);
    Ok((!is_recent).then_some(FileVersion::Present {
        device: metadata.dev(),
        inode: metadata.ino(),
        change_time: (metadata.ctime(), metadata.ctime_nsec()),
    }))
}

/// Returns whether glibc treats a file whose read failed with `error` as an empty one.
fn is_absent(error: &io::Error) -> bool {
    use ErrorKind::{IsADirectory, NotADirectory, NotFound, PermissionDenied};
    matches!(
        error.kind(),
        NotFound | NotADirectory | IsADirectory | PermissionDenied
    )
}

//! A minimal binding of fanotify(7). The `nix` crate does not parse file handles in events.

use std::ffi::{CStr, OsStr, OsString};
use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;

use nix::errno::Errno;

/// `FAN_REPORT_DFID_NAME_TARGET`: an event identifies the directory, the name and the file.
const REPORT_DIRECTORY_NAME_AND_FILE: u32 = 0x1e00;
const DIRECTORY_EVENTS: u64 = libc::FAN_CREATE
    | libc::FAN_DELETE
    | libc::FAN_MOVED_FROM
    | libc::FAN_MOVED_TO
    | libc::FAN_MODIFY
    | libc::FAN_CLOSE_WRITE
    | libc::FAN_EVENT_ON_CHILD
    | libc::FAN_ONDIR;
const METADATA_LENGTH: usize = size_of::<libc::fanotify_event_metadata>();
/// The length of an information record's header and file system id.
const RECORD_PREFIX_LENGTH: usize = 12;
/// The length of the `handle_bytes` and `handle_type` fields of `struct file_handle`.
const HANDLE_HEADER_LENGTH: usize = 8;
const MAX_HANDLE_LENGTH: usize = 128;

/// A hash of a file handle. Unlike an inode number, it is not reused after the file is deleted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileId(u64);

impl FileId {
    /// Returns the id of `file`, which may be an `O_PATH` descriptor.
    pub fn from_descriptor(file: impl AsFd) -> io::Result<Self> {
        #[repr(align(4))]
        struct HandleBuffer([u8; HANDLE_HEADER_LENGTH + MAX_HANDLE_LENGTH]);
        let mut handle = HandleBuffer([0; _]);
        handle.0[..4].copy_from_slice(&(MAX_HANDLE_LENGTH as u32).to_ne_bytes());
        let mut mount_id: libc::c_int = 0;
        // SAFETY: the buffer has the capacity that its first field states, and outlives the call.
        Errno::result(unsafe {
            libc::syscall(
                libc::SYS_name_to_handle_at,
                file.as_fd().as_raw_fd(),
                c"".as_ptr(),
                handle.0.as_mut_ptr(),
                &raw mut mount_id,
                libc::AT_EMPTY_PATH,
            )
        })?;
        Ok(Self::parse(&handle.0).ok_or(Errno::EOVERFLOW)?.0)
    }

    /// Parses a `struct file_handle`. Returns its id and the bytes that follow it.
    fn parse(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let length = u32::from_ne_bytes(*bytes.first_chunk()?) as usize;
        let (handle, rest) = bytes.split_at_checked(HANDLE_HEADER_LENGTH + length)?;
        let mut hasher = DefaultHasher::new();
        handle.hash(&mut hasher);
        Some((Self(hasher.finish()), rest))
    }
}

/// A change to an entry of a watched directory.
pub struct DirectoryEvent {
    /// The `FAN_*` bits. The kernel merges the events of one process on one entry.
    pub mask: u64,
    /// True if the process is in the reader's PID namespace.
    pub is_from_sandbox: bool,
    pub directory: FileId,
    pub name: OsString,
    pub file: FileId,
}

/// Reports changes to the entries of directories, through any mount.
pub struct DirectoryWatcher(File);

impl DirectoryWatcher {
    /// Creates a watcher with no directories.
    pub fn new() -> io::Result<Self> {
        create_group(libc::FAN_CLASS_NOTIF | REPORT_DIRECTORY_NAME_AND_FILE).map(Self)
    }

    /// Starts to watch `directory`.
    pub fn add_directory(&self, directory: impl AsFd) -> io::Result<()> {
        add_mark(&self.0, libc::FAN_MARK_INODE, DIRECTORY_EVENTS, directory)
    }

    /// Returns the next events, or `None` if the queue is empty. Fails if an event was lost.
    pub fn read_events(&self) -> io::Result<Option<Vec<DirectoryEvent>>> {
        let mut events = Vec::new();
        let mut is_complete = true;
        let has_events = read_group(&self.0, |metadata, records| {
            is_complete &= metadata.mask & libc::FAN_Q_OVERFLOW == 0;
            // An event on the directory itself has no record for a file.
            events.extend(parse_directory_event(metadata, records));
        })?;
        if !is_complete {
            return Err(io::Error::other("the fanotify event queue overflowed"));
        }
        Ok(has_events.then_some(events))
    }
}

impl AsFd for DirectoryWatcher {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Blocks each `open` of a file through a mount until it is allowed or denied.
pub struct OpenGate(File);

impl OpenGate {
    /// Creates a gate with no mounts.
    pub fn new() -> io::Result<Self> {
        // The kernel allows an `open` whose event does not fit in the queue.
        create_group(libc::FAN_CLASS_CONTENT | libc::FAN_UNLIMITED_QUEUE).map(Self)
    }

    /// Starts to gate the mount of `directory`. Other mounts of its file system are unaffected.
    pub fn add_mount(&self, directory: impl AsFd) -> io::Result<()> {
        add_mark(
            &self.0,
            libc::FAN_MARK_MOUNT,
            libc::FAN_OPEN_PERM,
            directory,
        )
    }

    /// Fails if the kernel lacks permission events. It blocks no `open`.
    pub fn probe(&self, directory: impl AsFd) -> io::Result<()> {
        // Without `FAN_ONDIR` and `FAN_EVENT_ON_CHILD`, a directory's mark matches no event.
        add_mark(
            &self.0,
            libc::FAN_MARK_INODE,
            libc::FAN_OPEN_PERM,
            directory,
        )
    }

    /// Returns a read-only descriptor of each file for which an `open` newly waits.
    pub fn read_requests(&self) -> Vec<File> {
        let mut files = Vec::new();
        // If the kernel cannot create a descriptor, the read fails and that `open` is denied.
        read_group(&self.0, |metadata, _| {
            if metadata.fd >= 0 {
                // SAFETY: the kernel created this descriptor for the event.
                files.push(unsafe { File::from_raw_fd(metadata.fd) });
            }
        })
        .ok();
        files
    }

    /// Completes the `open` of `file`. A denied one fails with `EPERM`.
    pub fn respond(&self, file: File, is_allowed: bool) {
        let response = if is_allowed {
            libc::FAN_ALLOW
        } else {
            libc::FAN_DENY
        };
        let message = [file.as_raw_fd().to_ne_bytes(), response.to_ne_bytes()];
        // This fails only if the process was killed while it waited.
        (&self.0).write_all(message.as_flattened()).ok();
    }
}

impl AsFd for OpenGate {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn create_group(flags: u32) -> io::Result<File> {
    let flags = flags | libc::FAN_CLOEXEC | libc::FAN_NONBLOCK;
    // Without `O_NONBLOCK`, reading the event of a named pipe would wait for a writer.
    let open_flags = libc::O_RDONLY | libc::O_CLOEXEC | libc::O_NONBLOCK | libc::O_LARGEFILE;
    // SAFETY: the call takes no pointer.
    let group = Errno::result(unsafe { libc::fanotify_init(flags, open_flags as u32) })?;
    // SAFETY: the descriptor is new.
    Ok(unsafe { OwnedFd::from_raw_fd(group) }.into())
}

fn add_mark(group: &File, mark_type: u32, mask: u64, directory: impl AsFd) -> io::Result<()> {
    let (flags, directory) = (
        libc::FAN_MARK_ADD | mark_type,
        directory.as_fd().as_raw_fd(),
    );
    // SAFETY: the path is a static string.
    let result =
        unsafe { libc::fanotify_mark(group.as_raw_fd(), flags, mask, directory, c".".as_ptr()) };
    Ok(Errno::result(result).map(drop)?)
}

/// Reads `group` once, and calls `visit` with each event's metadata and information records.
/// Returns false if the queue was empty.
fn read_group(
    group: &File,
    mut visit: impl FnMut(&libc::fanotify_event_metadata, &[u8]),
) -> io::Result<bool> {
    let mut buffer = [0; 4096];
    let mut bytes = match rustix::io::retry_on_intr(|| rustix::io::read(group, &mut buffer)) {
        Err(rustix::io::Errno::AGAIN) => return Ok(false),
        result => &buffer[..result?],
    };
    while bytes.len() >= METADATA_LENGTH {
        // SAFETY: the length was checked, and the structure contains only integers.
        let metadata: libc::fanotify_event_metadata =
            unsafe { std::ptr::read_unaligned(bytes.as_ptr().cast()) };
        let event_length = metadata.event_len as usize;
        let records = bytes.get(METADATA_LENGTH..event_length);
        visit(&metadata, records.ok_or(Errno::EPROTO)?);
        bytes = &bytes[event_length..];
    }
    Ok(true)
}

fn parse_directory_event(
    metadata: &libc::fanotify_event_metadata,
    mut records: &[u8],
) -> Option<DirectoryEvent> {
    let (mut entry, mut file) = (None, None);
    while let [record_type, _, first, second, ..] = *records {
        let record;
        (record, records) = records.split_at_checked(u16::from_ne_bytes([first, second]).into())?;
        let (id, name) = FileId::parse(record.get(RECORD_PREFIX_LENGTH..)?)?;
        match record_type {
            libc::FAN_EVENT_INFO_TYPE_FID => file = Some(id),
            libc::FAN_EVENT_INFO_TYPE_DFID_NAME => {
                entry = Some((id, CStr::from_bytes_until_nul(name).ok()?));
            }
            _ => {}
        }
    }
    let (directory, name) = entry?;
    Some(DirectoryEvent {
        mask: metadata.mask,
        is_from_sandbox: metadata.pid != 0,
        directory,
        name: OsStr::from_bytes(name.to_bytes()).into(),
        file: file?,
    })
}

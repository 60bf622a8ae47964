//! Reports changes to the inodes of a path. One descriptor and one thread serve all sandboxes.
//!
//! Each inode is watched for its own changes, so activity elsewhere in a directory costs nothing.

use std::collections::HashMap;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;
use tokio::sync::Notify;

use crate::secret_file::Inode;

/// The `statfs` types whose changes all pass through this kernel: tmpfs, ramfs, ext2 to ext4, XFS,
/// Btrfs, F2FS, ZFS, bcachefs, overlayfs, SquashFS and EROFS.
const LOCAL_FILE_SYSTEMS: [u32; 11] = [
    0x0102_1994,
    0x8584_58f6,
    0xef53,
    0x5846_5342,
    0x9123_683e,
    0xf2f5_2010,
    0x2fc1_2fc1,
    0xca45_1a4e,
    0x794c_7630,
    0x7371_7368,
    0xe0f5_e1e2,
];

struct Watcher {
    descriptor: OwnedFd,
    /// By watch descriptor, then by the id of the [`Watch`].
    subscribers: Mutex<HashMap<i32, HashMap<u64, Arc<Notify>>>>,
    next_id: AtomicU64,
}

impl Watcher {
    fn get_or_start() -> io::Result<Arc<Self>> {
        static WATCHER: Mutex<Option<Arc<Watcher>>> = Mutex::new(None);
        let mut slot = WATCHER.lock();
        if let Some(watcher) = &*slot {
            return Ok(watcher.clone());
        }
        let watcher = Arc::new(Self {
            descriptor: inotify::init(CreateFlags::CLOEXEC)?,
            subscribers: Mutex::default(),
            next_id: AtomicU64::new(0),
        });
        let reader = watcher.clone();
        std::thread::Builder::new()
            .name("inotify".into())
            .spawn(move || reader.dispatch_events())?;
        Ok(slot.insert(watcher).clone())
    }

    fn dispatch_events(&self) {
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut reader = inotify::Reader::new(&self.descriptor, &mut buffer);
        let notify_all = |subscribers: &HashMap<u64, Arc<Notify>>| {
            subscribers.values().for_each(|notify| notify.notify_one());
        };
        loop {
            match reader.next() {
                Ok(event) if event.events().contains(ReadFlags::QUEUE_OVERFLOW) => {
                    self.subscribers.lock().values().for_each(notify_all);
                }
                Ok(event) => _ = self.subscribers.lock().get(&event.wd()).map(notify_all),
                Err(Errno::INTR) => {}
                Err(error) => return tracing::error!("can't watch token files: {error}"),
            }
        }
    }
}

/// A subscription to one inode. It ends on drop.
pub struct Watch {
    watcher: Arc<Watcher>,
    descriptor: i32,
    id: u64,
}

impl Watch {
    /// Notifies `changed` when `inode` is moved, unlinked or written.
    /// Fails where inotify could miss a change.
    pub fn new(inode: &Inode, changed: &Arc<Notify>) -> io::Result<Self> {
        let file_system = rustix::fs::fstatfs(&inode.descriptor)?.f_type as u32;
        if !LOCAL_FILE_SYSTEMS.contains(&file_system) {
            return Err(io::ErrorKind::Unsupported.into());
        }
        let mut flags = WatchFlags::MOVE_SELF | WatchFlags::DELETE_SELF;
        if !inode.metadata.is_dir() {
            // `ATTRIB` reports an unlink while another link or a descriptor keeps the inode.
            flags |= WatchFlags::ATTRIB | WatchFlags::MODIFY;
        }
        let watcher = Watcher::get_or_start()?;
        let id = watcher.next_id.fetch_add(1, Ordering::Relaxed);
        // Held across the call, so that the drop of another `Watch` can't remove this one.
        let mut subscribers = watcher.subscribers.lock();
        let descriptor = inotify::add_watch(&watcher.descriptor, inode.path(), flags)?;
        (subscribers.entry(descriptor).or_default()).insert(id, changed.clone());
        drop(subscribers);
        Ok(Self {
            watcher,
            descriptor,
            id,
        })
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let mut by_descriptor = self.watcher.subscribers.lock();
        let subscribers = by_descriptor.entry(self.descriptor).or_default();
        subscribers.remove(&self.id);
        if subscribers.is_empty() {
            by_descriptor.remove(&self.descriptor);
            // The kernel has already removed the watch of a deleted inode.
            let _ = inotify::remove_watch(&self.watcher.descriptor, self.descriptor);
        }
    }
}

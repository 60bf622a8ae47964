//! The actions that a child attempts.

use std::fs::{self, File};
use std::io::{self, Write};
use std::net::{TcpListener, ToSocketAddrs, UdpSocket};
use std::os::fd::OwnedFd;
use std::os::unix::{fs::FileExt, net::UnixDatagram};
use std::process::Command;
use std::ptr::null_mut;
use std::time::Duration;

use rustix::fs::{FallocateFlags, FlockOperation, Mode, OFlags};
use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap, mmap_anonymous, mprotect};
use rustix::net::{AddressFamily, SocketType, ipproto, socket};
use rustix::process::{DumpableBehavior, Pid, Resource};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

const PAGE_SIZE: usize = 4096;
const BPF_MAP_CREATE: i64 = 0;
const BPF_MAP_UPDATE_ELEM: i64 = 2;
const BPF_MAP_LOOKUP_AND_DELETE_ELEM: i64 = 21;
const MAP_KEY: u32 = 7;

/// Resources that root opens, as the supervisor does for the proxy.
pub struct Inherited {
    parent_pid: Pid,
    directory: File,
    file: File,
    listener: TcpListener,
    map_fd: i64,
}

impl Inherited {
    pub fn open() -> io::Result<Self> {
        let map_fd = create_map()?;
        access_map(BPF_MAP_UPDATE_ELEM, map_fd, 42)?;
        Ok(Self {
            parent_pid: rustix::process::getppid().unwrap(),
            directory: File::open("/etc")?,
            file: tempfile::tempfile()?,
            listener: TcpListener::bind("127.0.0.1:0")?,
            map_fd,
        })
    }
}

/// Makes a raw system call. Its pointer arguments must be valid for that call.
macro_rules! syscall {
    ($number:ident $(, $argument:expr)*) => {
        // SAFETY: each caller passes integers, or pointers to live values of the expected layout.
        match unsafe { libc::syscall(libc::$number $(, $argument as i64)*) } {
            -1 => Err(io::Error::last_os_error()),
            result => Ok(result),
        }
    };
}

/// Runs the probe `name`, and returns its output.
pub fn run_probe(name: &str, argument: &str, inherited: &Inherited) -> io::Result<String> {
    Ok(match name {
        "echo" => argument.into(),
        "environment" => join(std::env::vars().map(|(name, _)| name)),
        "read_file" => fs::read_to_string(argument)?.trim().into(),
        "resolve" => join(
            (argument, 0)
                .to_socket_addrs()?
                .map(|found| found.ip().to_string()),
        ),
        "take_map_entry" => {
            access_map(BPF_MAP_LOOKUP_AND_DELETE_ELEM, inherited.map_fd, 0)?.to_string()
        }
        "use_file" => use_file(&inherited.file)?,
        "use_runtime" => use_runtime(inherited.listener.try_clone()?)?,
        _ => attempt_action(name, argument, inherited).map(|()| String::new())?,
    })
}

fn attempt_action(name: &str, argument: &str, inherited: &Inherited) -> io::Result<()> {
    let parent_pid = inherited.parent_pid.as_raw_pid();
    match name {
        "abort" => std::process::abort(),
        "exit" => std::process::exit(argument.parse().unwrap()),
        "print" => writeln!(io::stderr(), "{argument}")?,

        "write_file" => fs::write(argument, "")?,
        "remove_file" => fs::remove_file(argument)?,
        "create_directory" => fs::create_dir(argument)?,
        "open_relative" => {
            rustix::fs::openat(
                &inherited.directory,
                argument,
                OFlags::RDONLY,
                Mode::empty(),
            )?;
        }
        "change_directory" => rustix::process::fchdir(&inherited.directory)?,
        "change_root" => rustix::process::chroot("/etc")?,

        "execute" => {
            use std::os::unix::process::CommandExt;
            // The replacement program writes this probe's reply.
            let script = "echo 'ok ' >&0";
            return Err(Command::new("/bin/sh").args(["-c", script]).exec());
        }
        "fork" => {
            if syscall!(SYS_clone, libc::SIGCHLD, 0, 0, 0, 0)? == 0 {
                syscall!(SYS_exit_group, 0)?;
            }
        }
        "map_executable" => _ = map_page(ProtFlags::READ | ProtFlags::EXEC)?,
        "make_executable" => {
            let page = map_page(ProtFlags::READ)?;
            // SAFETY: nothing else uses the page.
            unsafe { mprotect(page, PAGE_SIZE, MprotectFlags::EXEC) }?;
        }

        "signal_process" => _ = syscall!(SYS_kill, parent_pid, 0)?,
        "signal_thread" => _ = syscall!(SYS_tgkill, parent_pid, parent_pid, 0)?,
        "open_pidfd" => _ = syscall!(SYS_pidfd_open, parent_pid, 0)?,
        "trace" => _ = syscall!(SYS_ptrace, libc::PTRACE_TRACEME, 0, 0, 0)?,
        "read_memory" => _ = syscall!(SYS_process_vm_readv, parent_pid, 0, 0, 0, 0, 0)?,

        "set_user" => _ = syscall!(SYS_setresuid, 0, 0, 0)?,
        "create_namespace" => _ = syscall!(SYS_unshare, libc::CLONE_NEWUSER)?,
        "set_dumpable" => rustix::process::set_dumpable_behavior(DumpableBehavior::Dumpable)?,
        "set_core_limit" => {
            let limit = rustix::process::getrlimit(Resource::Core);
            rustix::process::setrlimit(Resource::Core, limit)?;
        }
        "create_map" => _ = create_map()?,
        "update_map" => _ = access_map(BPF_MAP_UPDATE_ELEM, inherited.map_fd, 1)?,

        "bind" => _ = UdpSocket::bind("127.0.0.1:0")?,
        "listen" => {
            rustix::net::listen(create_socket(AddressFamily::INET, SocketType::STREAM)?, 1)?
        }
        "unix_socket" => _ = create_socket(AddressFamily::UNIX, SocketType::STREAM)?,
        "unix_datagram_pair" => _ = UnixDatagram::pair()?,
        "netlink_socket" => _ = create_socket(AddressFamily::NETLINK, SocketType::RAW)?,
        "raw_socket" => _ = socket(AddressFamily::INET, SocketType::RAW, Some(ipproto::ICMP))?,

        "close_lifeline" => _ = syscall!(SYS_close, 1)?,
        "close_lifeline_with_high_bits" => _ = syscall!(SYS_close, (1_i64 << 32) | 1)?,
        "close_lifeline_range" => _ = syscall!(SYS_close_range, 1, 1, 0)?,
        "replace_lifeline" => _ = syscall!(SYS_dup3, 2, 1, 0)?,
        "clear_lifeline_flags" => _ = syscall!(SYS_fcntl, duplicate_lifeline()?, libc::F_SETFL, 0)?,
        "clear_lifeline_owner" => {
            _ = syscall!(SYS_fcntl, duplicate_lifeline()?, libc::F_SETOWN, 0)?
        }
        "clear_lifeline_async" => {
            let is_async = 0;
            syscall!(
                SYS_ioctl,
                duplicate_lifeline()?,
                libc::FIOASYNC,
                &raw const is_async
            )?;
        }
        _ => panic!("unknown probe {name:?}"),
    }
    Ok(())
}

fn join(items: impl Iterator<Item = String>) -> String {
    let mut items = Vec::from_iter(items);
    items.sort();
    items.join(" ")
}

fn create_socket(family: AddressFamily, socket_type: SocketType) -> io::Result<OwnedFd> {
    Ok(socket(family, socket_type, None)?)
}

fn duplicate_lifeline() -> io::Result<i64> {
    syscall!(SYS_fcntl, 1, libc::F_DUPFD_CLOEXEC, 3)
}

fn map_page(protection: ProtFlags) -> io::Result<*mut std::ffi::c_void> {
    // SAFETY: the kernel chooses an unused address.
    Ok(unsafe { mmap_anonymous(null_mut(), PAGE_SIZE, protection, MapFlags::PRIVATE) }?)
}

fn create_map() -> io::Result<i64> {
    // The type (an LRU hash), the key size, the value size and the entry count.
    let attributes: [u32; 4] = [9, 4, 4, 1024];
    syscall!(
        SYS_bpf,
        BPF_MAP_CREATE,
        &raw const attributes,
        size_of_val(&attributes)
    )
}

/// Runs `command` on the entry `MAP_KEY` with `value` in the value buffer, and returns that buffer.
fn access_map(command: i64, map_fd: i64, mut value: u32) -> io::Result<u32> {
    let key = MAP_KEY;
    let attributes = [map_fd, &raw const key as i64, &raw mut value as i64, 0];
    syscall!(
        SYS_bpf,
        command,
        &raw const attributes,
        size_of_val(&attributes)
    )?;
    Ok(value)
}

/// Makes the calls of the audit log and its journal, and returns what it wrote through a mapping.
fn use_file(file: &File) -> io::Result<String> {
    rustix::fs::flock(file, FlockOperation::LockExclusive)?;
    rustix::fs::fstatvfs(file)?;
    file.set_len(0)?;
    rustix::fs::fallocate(file, FallocateFlags::empty(), 0, PAGE_SIZE as u64)?;
    assert_eq!(file.metadata()?.len(), PAGE_SIZE as u64);
    let protection = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the kernel chooses an unused address, and the file is one page long.
    unsafe {
        let page = mmap(null_mut(), PAGE_SIZE, protection, MapFlags::SHARED, file, 0)?;
        page.cast::<[u8; 6]>().write(*b"mapped");
    }
    file.sync_all()?;
    let mut content = [0; 6];
    file.read_exact_at(&mut content, 0)?;
    Ok(String::from_utf8_lossy(&content).into())
}

/// Uses worker threads, timers, key generation and both ends of a TCP connection.
fn use_runtime(listener: TcpListener) -> io::Result<String> {
    interceptor::logging::start_writer().map_err(io::Error::other)?;
    std::thread::available_parallelism()?;
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .enable_all()
        .build()?;
    listener.set_nonblocking(true)?;
    runtime.block_on(async {
        let listener = tokio::net::TcpListener::from_std(listener)?;
        let mut client = tokio::net::TcpStream::connect(listener.local_addr()?).await?;
        client.set_nodelay(true)?;
        let (mut server, _) = listener.accept().await?;
        tokio::time::sleep(Duration::from_millis(1)).await;
        let key_pair = tokio::task::spawn_blocking(rcgen::KeyPair::generate).await?;
        let key_pem = key_pair.map_err(io::Error::other)?.public_key_pem();
        client.write_all(key_pem.as_bytes()).await?;
        client.shutdown().await?;
        let mut received = String::new();
        server.read_to_string(&mut received).await?;
        Ok(received.lines().next().unwrap_or_default().into())
    })
}

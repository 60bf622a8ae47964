//! Socket options that rustix does not expose.

#![expect(unsafe_code, reason = "getsockopt and setsockopt take raw buffers")]

use std::{
    io,
    os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd},
};

const SO_NETNS_COOKIE: i32 = 71;
const SIOCGSKNS: libc::Ioctl = 0x894c;

/// Returns the cookie of the network namespace of `socket`. Cookies are never reused.
pub fn get_netns_cookie(socket: impl AsFd) -> io::Result<u64> {
    get_option(socket, libc::SOL_SOCKET, SO_NETNS_COOKIE).map(u64::from_ne_bytes)
}

/// Attaches the eBPF socket filter `program` to `socket`.
pub fn attach_filter(socket: impl AsFd, program: impl AsFd) -> io::Result<()> {
    let program = program.as_fd().as_raw_fd();
    set_option(socket, libc::SOL_SOCKET, libc::SO_ATTACH_BPF, program)
}

/// Makes `listener` save the SYN packet of each connection.
pub fn enable_save_syn(listener: impl AsFd) -> io::Result<()> {
    set_option(listener, libc::IPPROTO_TCP, libc::TCP_SAVE_SYN, 1)
}

/// Lets `socket` receive and send packets for addresses that no interface has.
pub fn enable_transparent(socket: impl AsFd) -> io::Result<()> {
    set_option(socket, libc::IPPROTO_IP, libc::IP_TRANSPARENT, 1)
}

/// Gives the netlink `socket` the notifications of each namespace that has an id in its own.
pub fn enable_listen_all_nsid(socket: impl AsFd) -> io::Result<()> {
    set_option(socket, libc::SOL_NETLINK, libc::NETLINK_LISTEN_ALL_NSID, 1)
}

/// Opens the network namespace of `socket`.
pub fn open_netns(socket: impl AsFd) -> io::Result<OwnedFd> {
    // SAFETY: the request has no argument, and returns a new descriptor.
    unsafe {
        let fd = libc::ioctl(socket.as_fd().as_raw_fd(), SIOCGSKNS);
        check_return_code(fd).map(|()| OwnedFd::from_raw_fd(fd))
    }
}

fn get_option<const N: usize>(socket: impl AsFd, level: i32, name: i32) -> io::Result<[u8; N]> {
    let mut value = [0; N];
    let mut length = N as libc::socklen_t;
    let fd = socket.as_fd().as_raw_fd();
    // SAFETY: the kernel writes at most `length` bytes.
    check_return_code(unsafe {
        libc::getsockopt(fd, level, name, value.as_mut_ptr().cast(), &raw mut length)
    })?;
    Ok(value)
}

fn set_option(socket: impl AsFd, level: i32, name: i32, value: i32) -> io::Result<()> {
    let length = size_of_val(&value) as libc::socklen_t;
    let fd = socket.as_fd().as_raw_fd();
    // SAFETY: the kernel reads `length` bytes.
    check_return_code(unsafe {
        libc::setsockopt(fd, level, name, (&raw const value).cast(), length)
    })
}

fn check_return_code(result: i32) -> io::Result<()> {
    Ok(nix::errno::Errno::result(result).map(drop)?)
}

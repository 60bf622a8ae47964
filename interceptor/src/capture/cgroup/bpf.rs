//! Wrappers for the `bpf(2)` commands that aya does not expose, or exposes only on a loaded object.

#![expect(unsafe_code, reason = "bpf(2) has no safe wrapper")]

use std::{
    ffi::CString,
    io,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
};

use aya_obj::generated::{
    BPF_F_ALLOW_MULTI, bpf_attach_type, bpf_attr, bpf_cmd, bpf_link_info, bpf_prog_info,
};

/// The kernel's limit on the number of programs per cgroup and attach type.
const MAX_PROGRAMS: usize = 64;
const QUERY_EFFECTIVE: u32 = 1;

fn to_raw_fd(fd: impl AsFd) -> u32 {
    fd.as_fd().as_raw_fd().cast_unsigned()
}

/// Runs `command`, and returns its result and the attributes as the kernel left them.
///
/// # Safety
///
/// Any pointer that `set_attributes` stores must be valid for the accesses that `command` makes.
unsafe fn bpf(
    command: bpf_cmd,
    set_attributes: impl FnOnce(&mut bpf_attr),
) -> io::Result<(i32, bpf_attr)> {
    // SAFETY: the union holds only integers.
    let mut attr: bpf_attr = unsafe { std::mem::zeroed() };
    set_attributes(&mut attr);
    let size = size_of::<bpf_attr>();
    // SAFETY: `attr` is `size` bytes long, and the caller guarantees that its pointers are valid.
    match unsafe { libc::syscall(libc::SYS_bpf, command as u32, &raw mut attr, size) } {
        ..0 => Err(io::Error::last_os_error()),
        result => Ok((result as i32, attr)),
    }
}

/// A BPF link, which attaches a program to a cgroup for as long as it is open or pinned.
pub struct Link(OwnedFd);

impl Link {
    /// Attaches `program` to `cgroup`, and returns the new link.
    pub fn create(
        program: BorrowedFd,
        cgroup: BorrowedFd,
        attach_type: bpf_attach_type,
    ) -> io::Result<Self> {
        // SAFETY: the attributes contain no pointers; the command returns a new descriptor.
        unsafe {
            let (fd, _) = bpf(bpf_cmd::BPF_LINK_CREATE, |attr| {
                attr.link_create.__bindgen_anon_1.prog_fd = to_raw_fd(program);
                attr.link_create.__bindgen_anon_2.target_fd = to_raw_fd(cgroup);
                attr.link_create.attach_type = attach_type as u32;
            })?;
            Ok(Self(OwnedFd::from_raw_fd(fd)))
        }
    }

    /// Opens the link that is pinned at `pin_path`.
    pub fn open(pin_path: &Path) -> io::Result<Self> {
        let pin_path = CString::new(pin_path.as_os_str().as_bytes())?;
        // SAFETY: the string outlives the call, which returns a new descriptor.
        unsafe {
            let (fd, _) = bpf(bpf_cmd::BPF_OBJ_GET, |attr| {
                attr.__bindgen_anon_4.pathname = pin_path.as_ptr() as u64;
            })?;
            Ok(Self(OwnedFd::from_raw_fd(fd)))
        }
    }

    /// Pins the link at `pin_path`, so that it outlives this process.
    pub fn pin(self, pin_path: &Path) -> io::Result<()> {
        let pin_path = CString::new(pin_path.as_os_str().as_bytes())?;
        // SAFETY: the string outlives the call.
        unsafe {
            bpf(bpf_cmd::BPF_OBJ_PIN, |attr| {
                attr.__bindgen_anon_4.pathname = pin_path.as_ptr() as u64;
                attr.__bindgen_anon_4.bpf_fd = to_raw_fd(&self.0);
            })
        }
        .map(drop)
    }

    /// Detaches the program synchronously. Removing the pin alone detaches it asynchronously.
    pub fn detach(self) -> io::Result<()> {
        // SAFETY: the attributes contain no pointers.
        unsafe {
            bpf(bpf_cmd::BPF_LINK_DETACH, |attr| {
                attr.link_detach.link_fd = to_raw_fd(&self.0)
            })
        }
        .map(drop)
    }

    /// Returns false once the cgroup has been removed and its last socket has been closed.
    pub fn has_cgroup(&self) -> io::Result<bool> {
        // SAFETY: the descriptor is a link, and the info holds only integers.
        let cgroup_id = unsafe {
            get_info::<bpf_link_info>(&self.0)?
                .__bindgen_anon_1
                .cgroup
                .cgroup_id
        };
        Ok(cgroup_id != 0)
    }
}

/// # Safety
///
/// `T` must be the kernel's info struct for this kind of descriptor.
unsafe fn get_info<T>(fd: &OwnedFd) -> io::Result<T> {
    // SAFETY: info structs hold only integers, and the kernel writes at most `info_len` bytes.
    unsafe {
        let mut info: T = std::mem::zeroed();
        bpf(bpf_cmd::BPF_OBJ_GET_INFO_BY_FD, |attr| {
            attr.info.bpf_fd = to_raw_fd(fd);
            attr.info.info_len = size_of::<T>() as u32;
            attr.info.info = (&raw mut info) as u64;
        })?;
        Ok(info)
    }
}

/// Attaches `program` without a link. It stays attached until `cgroup` is removed.
pub fn attach_without_link(
    program: BorrowedFd,
    cgroup: BorrowedFd,
    attach_type: bpf_attach_type,
) -> io::Result<()> {
    // SAFETY: the attributes contain no pointers.
    unsafe {
        bpf(bpf_cmd::BPF_PROG_ATTACH, |attr| {
            attr.__bindgen_anon_5.__bindgen_anon_1.target_fd = to_raw_fd(cgroup);
            attr.__bindgen_anon_5.attach_bpf_fd = to_raw_fd(program);
            attr.__bindgen_anon_5.attach_type = attach_type as u32;
            attr.__bindgen_anon_5.attach_flags = BPF_F_ALLOW_MULTI;
        })
    }
    .map(drop)
}

/// Selects which of a cgroup's programs a query returns.
#[derive(Clone, Copy)]
pub enum QueryScope {
    /// The programs that are attached to the cgroup itself.
    Direct,
    /// All programs that run for the cgroup, including those attached to its ancestors.
    Effective,
}

/// Returns the ids of the programs of `attach_type` on `cgroup`.
pub fn query_program_ids(
    cgroup: BorrowedFd,
    attach_type: bpf_attach_type,
    scope: QueryScope,
) -> io::Result<Vec<u32>> {
    let mut ids = vec![0_u32; 4 * MAX_PROGRAMS];
    // SAFETY: the kernel writes at most `prog_cnt` ids, and then sets it to their number.
    let count = unsafe {
        let (_, attr) = bpf(bpf_cmd::BPF_PROG_QUERY, |attr| {
            attr.query.__bindgen_anon_1.target_fd = to_raw_fd(cgroup);
            attr.query.attach_type = attach_type as u32;
            attr.query.query_flags = match scope {
                QueryScope::Direct => 0,
                QueryScope::Effective => QUERY_EFFECTIVE,
            };
            attr.query.prog_ids = ids.as_mut_ptr() as u64;
            attr.query.__bindgen_anon_2.prog_cnt = ids.len() as u32;
        })?;
        attr.query.__bindgen_anon_2.prog_cnt
    };
    ids.truncate(count as usize);
    Ok(ids)
}

/// Returns true if the program with this `id` has this `name`.
pub fn has_program_name(id: u32, name: &str) -> io::Result<bool> {
    // SAFETY: the attributes contain no pointers; the command returns a new program descriptor.
    let info: bpf_prog_info = unsafe {
        let (fd, _) = bpf(bpf_cmd::BPF_PROG_GET_FD_BY_ID, |attr| {
            attr.__bindgen_anon_6.__bindgen_anon_1.prog_id = id;
        })?;
        get_info(&OwnedFd::from_raw_fd(fd))?
    };
    let actual_name = info.name.iter().map(|byte| *byte as u8);
    Ok(actual_name.take_while(|byte| *byte != 0).eq(name.bytes()))
}

//! Loads the eBPF programs and their maps from the embedded object, or opens their pins.

use std::{
    fs,
    os::fd::{AsFd, BorrowedFd},
    path::Path,
    thread,
};

use anyhow::{Context, Result, bail};
use aya::{
    Ebpf, EbpfLoader, Pod,
    maps::{HashMap, Map, MapData, SkStorage},
    programs::{Program, ProgramFd, ProgramInfo},
};
use aya_obj::generated::bpf_attach_type::{self, *};
use interceptor_common::{Address, CgroupConfig, SocketState, SynKey};
use nix::{
    sched::{CloneFlags, unshare},
    unistd::chroot,
};

/// Built from `interceptor-ebpf` by `cargo xtask build`.
static OBJECT: &[u8] = aya::include_bytes_aligned!("programs.o");

/// The egress filter, which alone denies all outbound traffic. It is attached first and detached
/// last.
pub const EGRESS_PROGRAM: (&str, bpf_attach_type) = ("interceptor_out", BPF_CGROUP_INET_EGRESS);

const HOOKS: [(&str, bpf_attach_type); 10] = [
    EGRESS_PROGRAM,
    ("interceptor_in", BPF_CGROUP_INET_INGRESS),
    ("connect4", BPF_CGROUP_INET4_CONNECT),
    ("connect6", BPF_CGROUP_INET6_CONNECT),
    ("sendmsg4", BPF_CGROUP_UDP4_SENDMSG),
    ("create", BPF_CGROUP_INET_SOCK_CREATE),
    ("recvmsg4", BPF_CGROUP_UDP4_RECVMSG),
    ("recvmsg6", BPF_CGROUP_UDP6_RECVMSG),
    ("getpeername4", BPF_CGROUP_INET4_GETPEERNAME),
    ("getpeername6", BPF_CGROUP_INET6_GETPEERNAME),
];
const DNS_FILTER_PROGRAM: &str = "resolver_filter";
const MAP_NAMES: [&str; 4] = ["SANDBOXES", "SOCKETS", "HANDSHAKES", "REPORTS"];

/// Returns a hash of the embedded object, which identifies this build of the programs.
pub fn compute_object_hash() -> String {
    compute_hash(OBJECT)
}

/// Returns the first 16 hexadecimal digits of the SHA-256 of `bytes`.
pub fn compute_hash(bytes: &[u8]) -> String {
    let digest = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, bytes);
    let prefix = digest.as_ref().iter().take(8);
    prefix.map(|byte| format!("{byte:02x}")).collect()
}

/// A loaded cgroup program and its attach type.
pub struct Hook {
    pub name: &'static str,
    pub attach_type: bpf_attach_type,
    pub program_id: u32,
    program: ProgramFd,
}

impl Hook {
    /// Returns the program's file descriptor.
    pub fn program(&self) -> BorrowedFd<'_> {
        self.program.as_fd()
    }
}

/// The loaded programs and their maps.
pub struct Programs {
    /// The cgroup programs, in attachment order.
    pub hooks: Vec<Hook>,
    /// The socket filter for the engine's DNS sockets.
    pub dns_filter: ProgramFd,
    /// The original destination of each connection that has not been accepted yet.
    pub handshakes: MapData,
    /// The ring buffer of denial events.
    pub reports: MapData,
    sandboxes: MapData,
    sockets: MapData,
}

/// The maps that the engine writes.
pub struct Maps {
    /// Keyed by cgroup id. The kernel creates an entry on attachment, and frees it with the cgroup.
    pub sandboxes: HashMap<MapData, u64, CgroupConfig>,
    /// Per-socket state. The engine writes entries only for its own sockets.
    pub sockets: SkStorage<MapData, SocketState>,
}

impl Programs {
    /// Loads the programs without pinning them.
    pub fn load_unpinned() -> Result<Self> {
        let mut object = load_object(&mut create_loader_without_btf())?;
        let maps = MAP_NAMES.map(|name| match object.take_map(name) {
            Some(
                Map::CgroupStorage(map)
                | Map::SkStorage(map)
                | Map::LruHashMap(map)
                | Map::RingBuf(map),
            ) => Ok(map),
            _ => bail!("the eBPF object has no map {name}"),
        });
        Self::open(maps, |name| Ok(get_program(&mut object, name)?.info()?))
    }

    /// Opens the programs and maps that are pinned in `programs_dir` and `maps_dir`. If any is
    /// missing, loads the programs and pins them there.
    pub fn load_pinned(programs_dir: &Path, maps_dir: &Path) -> Result<Self> {
        let open_pinned = || {
            let maps = MAP_NAMES.map(|name| Ok(MapData::from_pin(maps_dir.join(name))?));
            Self::open(maps, |name| {
                Ok(ProgramInfo::from_pin(programs_dir.join(name))?)
            })
        };
        if let Ok(programs) = open_pinned() {
            return Ok(programs);
        }
        // Discard the pins of an incomplete load: its programs may reference other maps.
        fs::remove_dir_all(programs_dir)?;
        fs::create_dir(programs_dir)?;
        let mut loader = create_loader_without_btf();
        for name in MAP_NAMES {
            loader.map_pin_path(name, maps_dir.join(name));
        }
        for (name, program) in load_object(&mut loader)?.programs_mut() {
            program.pin(programs_dir.join(name))?;
        }
        open_pinned()
    }

    fn open(
        maps: [Result<MapData>; 4],
        mut find_program: impl FnMut(&str) -> Result<ProgramInfo>,
    ) -> Result<Self> {
        let [sandboxes, sockets, handshakes, reports] = maps;
        let handshakes = handshakes?;
        open_as_hash_map::<SynKey, Address>(&handshakes)?;
        let hooks = HOOKS.into_iter().map(|(name, attach_type)| {
            let info = find_program(name)?;
            Ok(Hook {
                name,
                attach_type,
                program_id: info.id(),
                program: info.fd()?,
            })
        });
        Ok(Self {
            hooks: hooks.collect::<Result<_>>()?,
            dns_filter: find_program(DNS_FILTER_PROGRAM)?.fd()?,
            handshakes,
            reports: reports?,
            sandboxes: sandboxes?,
            sockets: sockets?,
        })
    }

    /// Returns new handles to the maps that the engine writes.
    pub fn open_maps(&self) -> Result<Maps> {
        Ok(Maps {
            sandboxes: open_as_hash_map(&self.sandboxes)?,
            sockets: Map::SkStorage(duplicate_map(&self.sockets)?).try_into()?,
        })
    }
}

/// Returns a second handle to `map`, with a duplicated file descriptor.
pub fn duplicate_map(map: &MapData) -> Result<MapData> {
    Ok(MapData::from_fd(map.fd().as_fd().try_clone_to_owned()?)?)
}

/// Opens `map` through aya's hash map interface, which works for any keyed map type. Fails if the
/// key or value size differs from that of `K` or `V`.
pub fn open_as_hash_map<K: Pod, V: Pod>(map: &MapData) -> Result<HashMap<MapData, K, V>> {
    Ok(Map::HashMap(duplicate_map(map)?).try_into()?)
}

/// Creates a loader without parsing the kernel's BTF, which these programs do not use and which
/// takes longer than loading them. aya has no option for this, so the loader is created on a thread
/// whose root directory does not contain `/sys`.
pub fn create_loader_without_btf<'a>() -> EbpfLoader<'a> {
    let create_in_chroot = || {
        unshare(CloneFlags::CLONE_FS).ok()?;
        chroot("/proc").ok()?;
        Some(EbpfLoader::new())
    };
    let loader = thread::scope(|scope| {
        let handle = thread::Builder::new()
            .spawn_scoped(scope, create_in_chroot)
            .ok()?;
        handle.join().ok()?
    });
    loader.unwrap_or_default()
}

fn load_object(loader: &mut EbpfLoader) -> Result<Ebpf> {
    const LOAD_ERROR: &str = "the kernel refused the eBPF programs; they need Linux 6.1 or later, \
                         with CONFIG_CGROUP_BPF and CONFIG_BPF_JIT";
    let mut object = loader.btf(None).load(OBJECT).context(LOAD_ERROR)?;
    for (name, program) in object.programs_mut() {
        match program {
            Program::CgroupSkb(program) => program.load(),
            Program::CgroupSock(program) => program.load(),
            Program::CgroupSockAddr(program) => program.load(),
            Program::SocketFilter(program) => program.load(),
            _ => bail!("the eBPF object has an unexpected program {name}"),
        }
        .with_context(|| format!("loading {name}"))
        .context(LOAD_ERROR)?;
    }
    Ok(object)
}

fn get_program<'a>(object: &'a mut Ebpf, name: &str) -> Result<&'a mut Program> {
    (object.program_mut(name)).with_context(|| format!("the eBPF object has no program {name}"))
}

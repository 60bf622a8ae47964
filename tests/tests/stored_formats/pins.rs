//! Recreates the kernel state that the release left pinned.

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;
use std::process::Command;

use aya::maps::{HashMap, Map, MapData};
use aya::programs::links::FdLink;
use aya::programs::{CgroupAttachMode, CgroupSkbAttachType, Program};
use aya::{Ebpf, EbpfLoader};
use interceptor_tests::*;

use crate::fixture::read_fixture;

pub const PIN_DIRECTORY: &str = "/sys/fs/bpf/interceptor";

/// A value of the released `SANDBOXES` map. The current struct is not used, since it may change.
type MapValue = [u8; 176];
const CGROUP_ID_OFFSET: usize = 8;
const SANDBOX_NETNS_OFFSET: usize = 16;
const ENGINE_NETNS_OFFSET: usize = 24;

/// Attaches the released programs to `sandbox`, with the pins and map value stored for `id`.
/// Nothing but the pins refers to the programs afterwards. Call it once in a test.
pub fn install_pins(env: &TestEnv, id: &str, sandbox: &Sandbox) {
    let listing = read_fixture("pins.txt");
    let label_suffix = format!("/sandbox {id}");
    let stored_directory = listing
        .lines()
        .find_map(|line| line.strip_suffix(&label_suffix))
        .unwrap();
    let cgroup = File::open(sandbox.cgroup().path()).unwrap();
    let cgroup_id = cgroup.metadata().unwrap().ino();
    let link_directory = Path::new(PIN_DIRECTORY).join(format!("cgroups/{cgroup_id}"));
    fs::create_dir_all(&link_directory).unwrap();
    symlink(id, link_directory.join("sandbox")).unwrap();

    let mut object = load_and_pin_object(&listing);
    for line in listing.lines() {
        let link_name = line.strip_prefix(&format!("{stored_directory}/"));
        if let Some((name, _)) = link_name.and_then(|name| name.split_once('-')) {
            let program = object.program_mut(name).unwrap();
            let path = link_directory.join(format!("{name}-{}", program.info().unwrap().id()));
            attach_program(name, program, &cgroup).pin(path).unwrap();
        }
    }

    let mut value = read_map_value(stored_directory.strip_prefix("cgroups/").unwrap());
    let sandbox_netns = sandbox
        .netns()
        .map_or(0, |_| get_netns_cookie(sandbox.command("python3")));
    for (offset, number) in [
        (CGROUP_ID_OFFSET, cgroup_id),
        (SANDBOX_NETNS_OFFSET, sandbox_netns),
        (
            ENGINE_NETNS_OFFSET,
            get_netns_cookie(env.command("python3")),
        ),
    ] {
        value[offset..][..8].copy_from_slice(&number.to_ne_bytes());
    }
    let data = MapData::from_pin(format!("{PIN_DIRECTORY}/maps-1/SANDBOXES")).unwrap();
    let mut map: HashMap<_, u64, MapValue> = Map::HashMap(data).try_into().unwrap();
    map.insert(cgroup_id, value, 0).unwrap();
}

/// Loads the released object, and pins each map and program where `listing` has it.
fn load_and_pin_object(listing: &str) -> Ebpf {
    let list_pins = |prefix: &'static str| {
        listing
            .lines()
            .filter(move |line| line.starts_with(prefix))
            .map(|line| {
                let path = Path::new(PIN_DIRECTORY).join(line);
                fs::create_dir_all(path.parent().unwrap()).unwrap();
                (line.split_once('/').unwrap().1, path)
            })
    };
    let mut loader = EbpfLoader::new();
    for (name, path) in list_pins("maps-") {
        loader.map_pin_path(name, path);
    }
    let bytes = aya::include_bytes_aligned!("v0.1.0/programs.o");
    let mut object = loader.btf(None).load(bytes).unwrap();
    for (name, path) in list_pins("programs-") {
        let program = object.program_mut(name).unwrap();
        match program {
            Program::CgroupSkb(program) => program.load(),
            Program::CgroupSock(program) => program.load(),
            Program::CgroupSockAddr(program) => program.load(),
            Program::SocketFilter(program) => program.load(),
            _ => panic!("{name} has an unexpected program type"),
        }
        .unwrap();
        program.pin(path).unwrap();
    }
    object
}

fn attach_program(name: &str, program: &mut Program, cgroup: &File) -> FdLink {
    // A link takes no flags, and always allows other programs.
    let mode = CgroupAttachMode::Single;
    match program {
        Program::CgroupSkb(program) => {
            let direction = match name {
                "interceptor_in" => CgroupSkbAttachType::Ingress,
                _ => CgroupSkbAttachType::Egress,
            };
            let link_id = program.attach(cgroup, direction, mode).unwrap();
            program.take_link(link_id).unwrap().try_into()
        }
        Program::CgroupSock(program) => {
            let link_id = program.attach(cgroup, mode).unwrap();
            program.take_link(link_id).unwrap().try_into()
        }
        Program::CgroupSockAddr(program) => {
            let link_id = program.attach(cgroup, mode).unwrap();
            program.take_link(link_id).unwrap().try_into()
        }
        _ => panic!("{name} is not a cgroup program"),
    }
    .unwrap()
}

fn read_map_value(stored_cgroup_id: &str) -> MapValue {
    let dump = read_fixture("sandboxes-map.txt");
    let key_prefix = format!("{stored_cgroup_id} ");
    let hex = dump
        .lines()
        .find_map(|line| line.strip_prefix(&key_prefix))
        .unwrap();
    std::array::from_fn(|index| u8::from_str_radix(&hex[2 * index..][..2], 16).unwrap())
}

/// Returns `SO_NETNS_COOKIE` in the namespace that `python` runs in. Neither nix nor rustix has it.
fn get_netns_cookie(mut python: Command) -> u64 {
    let script = "import socket, sys
cookie = socket.socket(socket.AF_UNIX).getsockopt(socket.SOL_SOCKET, 71, 8)
print(int.from_bytes(cookie, sys.byteorder))";
    python
        .args(["-c", script])
        .assert_success()
        .json()
        .as_u64()
        .unwrap()
}

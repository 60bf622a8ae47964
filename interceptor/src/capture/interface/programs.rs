//! Loads the tc programs from the embedded object, and opens their maps.

use std::{
    os::fd::{AsFd, BorrowedFd},
    path::Path,
};

use anyhow::{Context, Result, bail};
use aya::{
    maps::{HashMap, Map, MapData},
    programs::{ProgramFd, SchedClassifier},
};
use interceptor_common::guest::GuestConfig;

use crate::capture::cgroup::programs::{create_loader_without_btf, open_as_hash_map};

/// Built from `interceptor-ebpf/interface` by `cargo xtask build`.
static OBJECT: &[u8] = aya::include_bytes_aligned!("programs.o");

const MAP_NAMES: [&str; 4] = ["GUESTS", "FLOWS", "TRANSIENT_FLOWS", "DENIALS"];
const PROGRAM_NAMES: [&str; 4] = ["from_guest", "to_guest", "from_engine", "to_engine"];

/// A program. The discriminant is its index in `PROGRAM_NAMES`.
#[derive(Clone, Copy)]
pub enum Program {
    FromGuest,
    ToGuest,
    FromEngine,
    ToEngine,
}

/// The loaded programs and their maps. The programs need no pins, because filters hold them.
pub struct Programs {
    programs: Vec<ProgramFd>,
    guests: MapData,
    /// The ring buffer of denial events.
    pub denials: MapData,
}

impl Programs {
    /// Loads the programs. Reuses or pins their maps in `maps_dir`, if that is given.
    pub fn load(maps_dir: Option<&Path>) -> Result<Self> {
        const LOAD_ERROR: &str = "the kernel refused the tc programs; they need Linux 6.1 or later";
        let mut loader = create_loader_without_btf();
        if let Some(maps_dir) = maps_dir {
            std::fs::create_dir_all(maps_dir)?;
            for name in MAP_NAMES {
                loader.map_pin_path(name, maps_dir.join(name));
            }
        }
        let mut object = loader.btf(None).load(OBJECT).context(LOAD_ERROR)?;
        let mut programs = Vec::new();
        for name in PROGRAM_NAMES {
            let program = (object.program_mut(name))
                .with_context(|| format!("the eBPF object has no program {name}"))?;
            let program: &mut SchedClassifier = program.try_into()?;
            (program.load().with_context(|| format!("loading {name}"))).context(LOAD_ERROR)?;
            programs.push(program.fd()?.try_clone()?);
        }
        let mut take_map = |name| match object.take_map(name) {
            Some(Map::HashMap(map) | Map::RingBuf(map)) => Ok(map),
            _ => bail!("the eBPF object has no map {name}"),
        };
        Ok(Self {
            programs,
            guests: take_map("GUESTS")?,
            denials: take_map("DENIALS")?,
        })
    }

    /// Returns the descriptor of `program`.
    pub fn get_fd(&self, program: Program) -> BorrowedFd<'_> {
        self.programs[program as usize].as_fd()
    }

    /// Returns a handle to the guests' configurations, by class id.
    pub fn open_guest_map(&self) -> Result<HashMap<MapData, u32, GuestConfig>> {
        open_as_hash_map(&self.guests)
    }
}

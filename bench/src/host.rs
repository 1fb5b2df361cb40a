//! The machine that a run was made on.

use std::fs;
use std::thread::available_parallelism;

use anyhow::Result;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};

use crate::process::sh;

#[derive(Serialize, Deserialize)]
pub struct Host {
    pub cpu: String,
    pub cores: usize,
    pub virtual_machine: bool,
    pub memory_gib: f64,
    pub kernel: String,
    pub open_files: u64,
}

impl Host {
    /// Also raises the limit on open files to its maximum, for this process and its children.
    pub fn prepare() -> Result<Self> {
        let (_, open_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, open_files, open_files)?;
        let (cpu, memory) = (fs::read_to_string("/proc/cpuinfo")?, fs::read_to_string("/proc/meminfo")?);
        let memory_kib: f64 = field(&memory, "MemTotal").unwrap_or_default().trim_end_matches(" kB").parse()?;
        Ok(Self {
            cpu: field(&cpu, "model name").unwrap_or(std::env::consts::ARCH).to_owned(),
            cores: available_parallelism()?.get(),
            virtual_machine: field(&cpu, "flags").is_some_and(|flags| flags.contains("hypervisor")),
            memory_gib: (memory_kib / 1024.0 / 1024.0).round(),
            kernel: sh("uname -r")?,
            open_files,
        })
    }

    /// A proxy needs two descriptors for each connection, and some for itself.
    pub fn max_connections(&self) -> u64 {
        self.open_files.saturating_sub(600) / 2
    }
}

fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.lines().filter_map(|line| line.split_once(':')).find(|(key, _)| key.trim() == name).map(|pair| pair.1.trim())
}

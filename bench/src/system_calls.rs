//! Counts a process's system calls with the kernel's tracer. strace would slow it, and so make its reads larger.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::process::{Process, sh};

/// It is never removed, so it is only for a throw-away machine.
pub struct Counter(PathBuf);

impl Counter {
    pub fn attach(process: &Process) -> Result<Self> {
        let pid = process.pid();
        let instance = format!("/sys/kernel/tracing/instances/{pid}");
        sh(&format!(
            "mountpoint -q /sys/kernel/tracing || mount -t tracefs tracefs /sys/kernel/tracing
            mkdir -p {instance}
            ls /proc/{pid}/task >{instance}/set_event_pid
            echo 1 >{instance}/events/raw_syscalls/sys_enter/enable"
        ))?;
        Ok(Self(instance.into()))
    }

    pub fn read(&self) -> Result<u64> {
        let mut count = 0;
        for cpu in fs::read_dir(self.0.join("per_cpu"))? {
            for line in fs::read_to_string(cpu?.path().join("stats"))?.lines() {
                if let Some(("entries" | "overrun", number)) = line.split_once(": ") {
                    count += number.parse::<u64>().context("the tracer's statistics")?;
                }
            }
        }
        Ok(count)
    }
}

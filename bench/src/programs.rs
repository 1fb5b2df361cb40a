//! The binaries under test, mounted where a user without privilege can reach them.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::mount::{MsFlags, mount};

use crate::lab::DIR;
use crate::options::Options;
use crate::process::{output, sh};

pub struct Programs {
    pub sidecars: Vec<Program>,
    pub last_release: Option<Program>,
    pub stand_in: Option<Program>,
    /// The Go app.
    pub steady: Option<Program>,
    pub floor: Program,
    pub etcd: Program,
    pub haproxy: Program,
    pub nginx: Program,
    pub envoy: Option<Program>,
}

impl Programs {
    pub fn mount(options: &Options) -> Result<Self> {
        const UNSET: &str = "start the benchmark with bench/run";
        ensure!(!options.sidecars.is_empty(), UNSET);
        let tree = options.debian_tree.as_deref().map(|tree| expose(tree, "debian")).transpose()?;
        let packaged = |name, chosen: &Option<PathBuf>| match chosen {
            Some(file) => Program::native(file, name),
            None => Program::in_tree(tree.as_deref().context(UNSET)?, name),
        };
        let sidecars = options.sidecars.iter().enumerate();
        Ok(Self {
            sidecars: sidecars
                .map(|(number, build)| Program::native(&build.file, &format!("etcd-sidecar-{number}")))
                .collect::<Result<_>>()?,
            last_release: options
                .last_release
                .as_deref()
                .map(|file| Program::native(file, "last-release"))
                .transpose()?,
            stand_in: options.stand_in.as_deref().map(|file| Program::native(file, "stand-in")).transpose()?,
            steady: options.steady.as_deref().map(|file| Program::native(file, "steady")).transpose()?,
            floor: Program::native(&std::env::current_exe()?.with_file_name("floor"), "floor")?,
            etcd: Program::native(options.etcd.as_deref().context(UNSET)?, "etcd")?,
            haproxy: packaged("haproxy", &options.haproxy)?,
            nginx: packaged("nginx", &options.nginx)?,
            envoy: options.envoy.as_deref().map(|file| Program::native(file, "envoy")).transpose()?,
        })
    }

    pub fn versions(&self) -> Result<Vec<String>> {
        let mut asked = vec![
            ("etcd-sidecar", &self.sidecars[0], "--version"),
            ("etcd", &self.etcd, "--version"),
            ("HAProxy", &self.haproxy, "-v"),
            ("nginx", &self.nginx, "-v"),
        ];
        asked.extend(self.envoy.iter().map(|envoy| ("Envoy", envoy, "--version")));
        asked.into_iter().map(|(name, program, flag)| Ok(format!("{name} {}", program.version(flag)?))).collect()
    }
}

/// The first words of a command line.
pub struct Program(Vec<String>);

impl Program {
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(&self.0[0]);
        command.args(&self.0[1..]).args(arguments.split_whitespace()).current_dir(DIR);
        // The caller's variables could set flags, or name an HTTP proxy.
        command.env_clear().env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
        command
    }

    fn native(file: &Path, name: &str) -> Result<Self> {
        Ok(Self(vec![expose(file, name)?]))
    }

    fn in_tree(tree: &str, name: &str) -> Result<Self> {
        let loader = sh(&format!("ls {tree}/usr/lib/*/ld-linux*.so.*"))?;
        let libraries = loader.rsplit_once('/').context("the loader has no directory")?.0.to_owned();
        Ok(Self(vec![loader, "--library-path".to_owned(), libraries, format!("{tree}/usr/sbin/{name}")]))
    }

    fn version(&self, flag: &str) -> Result<String> {
        let text = output(&mut self.command(flag))?;
        let is_version = |word: &&str| word.starts_with(|first: char| first.is_ascii_digit()) && word.contains('.');
        let version = text.split([' ', '\n', '/', '-']).find(is_version);
        Ok(version.with_context(|| format!("no version in {text:?}"))?.to_owned())
    }
}

fn expose(source: &Path, name: &str) -> Result<String> {
    let target = format!("{DIR}/{name}");
    if source.is_dir() { fs::create_dir(&target) } else { File::create(&target).map(drop) }?;
    mount(Some(source), target.as_str(), None::<&str>, MsFlags::MS_BIND, None::<&str>)
        .with_context(|| source.display().to_string())?;
    Ok(target)
}

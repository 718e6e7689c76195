//! `wharf doctor`: what stands between this machine and a daemon that enforces everything.

use std::{fs, path::Path, time::Duration};

use clap::Args;
use nix::{
    sys::{
        resource::{Resource, getrlimit},
        statfs::{self, statfs},
        statvfs::statvfs,
    },
    unistd::{AccessFlags, Uid, access},
};
use serde::Serialize;

use super::{Place, settings};
use crate::{
    cli::{
        Result,
        error::explain,
        output::{self, Table},
    },
    client::{self, Client, Found},
    keeper::{self, Leak},
    model::{Enforcement, Enforcer, Isolation, Node, Settings, Size, words},
};

const ANSWER_LIMIT: Duration = Duration::from_secs(5);
/// The daemon holds a few descriptors for each allocation and each client.
const AMPLE_DESCRIPTORS: u64 = 16_384;
const AMPLE_DISK: Size = Size::mib(1 << 10);

const EXAMPLES: &str = "\
Exits 1 if it finds a problem. It never starts a daemon.

Examples:
  wharf doctor
  wharf doctor --clean";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Doctor {
    /// While the daemon is down, end all that it left running and remove its cgroups
    #[arg(long)]
    clean: bool,
    /// Print the findings and the leaks as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    place: Place,
}

words! {
    Verdict {
        Ok = "ok",
        Warning = "warning",
        Problem = "problem",
    }
}

#[derive(Serialize)]
struct Finding {
    verdict: Verdict,
    subject: &'static str,
    message: String,
    fix: Option<String>,
}

#[derive(Default, Serialize)]
struct Report {
    findings: Vec<Finding>,
    leaks: Vec<Leak>,
}

impl Doctor {
    pub fn execute(self) -> Result<u8> {
        let mut report = Report::default();
        match settings::load(&self.place, &[]) {
            Ok(settings) => self.examine(&mut report, settings)?,
            Err(error) => report.flag(Verdict::Problem, "settings", explain(&error), "correct it, and run this again"),
        }
        if self.json { output::json(&report) } else { report.table().print() }?;
        Ok(report.findings.iter().any(|finding| finding.verdict == Verdict::Problem).into())
    }

    fn examine(&self, report: &mut Report, mut settings: Settings) -> Result {
        let told = self.place.state_dir.is_some() || self.place.config.is_some();
        let found = if told { Found::Named(settings.state_dir.clone()) } else { Found::from_env()? };
        if let Found::System(state_dir) = &found {
            settings.state_dir = state_dir.clone();
        }
        let client = Client::of(&found)?.with_patience(Duration::ZERO).with_timeout(ANSWER_LIMIT);
        let here = !matches!(found, Found::Host(_));
        let answer = client.node();
        let running = answer.is_ok();
        match answer {
            Ok(node) => report.running(&node, self.clean),
            Err(client::Error::Unreachable { .. }) if here => report.down(&settings, self.clean),
            Err(error) => {
                let fix = "read its log; if it hangs, kill it and start it again, which its work survives";
                report.flag(Verdict::Problem, "daemon", explain(&error), fix);
            }
        }
        if here {
            report.disk(&settings, running);
            report.limits(&settings);
        }
        Ok(())
    }
}

impl Report {
    fn ok(&mut self, subject: &'static str, message: impl Into<String>) {
        self.findings.push(Finding { verdict: Verdict::Ok, subject, message: message.into(), fix: None });
    }

    fn flag(&mut self, verdict: Verdict, subject: &'static str, message: impl Into<String>, fix: &str) {
        let fix = (!fix.is_empty()).then(|| fix.to_owned());
        self.findings.push(Finding { verdict, subject, message: message.into(), fix });
    }

    fn table(&self) -> Table {
        let mut table = Table::default();
        for finding in &self.findings {
            table.row(&[&finding.verdict, &finding.subject, &finding.message]);
            finding.fix.iter().for_each(|fix| table.row(&[&"", &"", &format!("fix: {fix}")]));
        }
        table
    }

    fn running(&mut self, node: &Node, clean: bool) {
        self.ok("daemon", format!("version {} runs as pid {} in {}", node.version, node.pid, node.state_dir));
        if node.version != env!("CARGO_PKG_VERSION") {
            let message = format!("this command is version {}", env!("CARGO_PKG_VERSION"));
            self.flag(Verdict::Warning, "daemon", message, "restart the daemon, which its work survives");
        }
        node.problems.iter().for_each(|problem| self.flag(Verdict::Problem, "health", problem, ""));
        node.warnings.iter().for_each(|warning| self.flag(Verdict::Warning, "health", warning, ""));
        if node.drain.is_some() {
            self.flag(Verdict::Warning, "health", "the node is draining, and admits no work", "wharf drain --undo");
        }
        self.isolation(node.isolation, node.enforcement, &[]);
        if clean {
            self.ok("leaks", "nothing was ended: a running daemon ends leaks itself, and `wharf stop` ends work");
        }
    }

    fn down(&mut self, settings: &Settings, clean: bool) {
        self.ok("daemon", format!("none is running in {}", settings.state_dir.display()));
        match keeper::leaks(settings, clean) {
            Ok(leaks) => self.leaks = leaks,
            Err(error) => self.flag(Verdict::Problem, "leaks", explain(&error), ""),
        }
        let described: Vec<String> = self.leaks.iter().map(describe).collect();
        for leak in &described {
            if clean {
                self.ok("leaks", format!("ended {leak}"));
            } else {
                let fix = "start the daemon, which adopts what it can, or end it with `wharf doctor --clean`";
                self.flag(Verdict::Problem, "leaks", leak, fix);
            }
        }
        if !self.findings.iter().any(|finding| finding.subject == "leaks") {
            self.ok("leaks", "none");
        }
        match keeper::isolation(settings) {
            Ok((isolation, enforcement, obstacles)) => self.isolation(isolation, enforcement, &obstacles),
            Err(error) => self.flag(Verdict::Problem, "isolation", explain(&error), delegation_fix()),
        }
    }

    fn isolation(&mut self, isolation: Isolation, by: Enforcement, obstacles: &[String]) {
        let limits = [
            (by.memory, "memory limits"),
            (by.cpu_weight, "CPU weights"),
            (by.cpu_cap, "CPU caps"),
            (by.processes, "process caps"),
        ];
        let weak = limits.iter().filter_map(|(enforcer, limit)| match enforcer {
            Enforcer::Kernel => None,
            Enforcer::Polling => Some(format!("{limit} act late, by polling")),
            Enforcer::Nobody => Some(format!("{limit} are not enforced")),
        });
        let weak: Vec<String> = weak.collect();
        if weak.is_empty() {
            return self.ok("isolation", format!("{isolation}: the kernel enforces every limit"));
        }
        obstacles.iter().for_each(|obstacle| self.flag(Verdict::Warning, "isolation", obstacle, ""));
        self.flag(Verdict::Warning, "isolation", format!("{isolation}: {}", weak.join("; ")), delegation_fix());
    }

    fn disk(&mut self, settings: &Settings, running: bool) {
        let Some(path) = settings.state_dir.ancestors().find(|path| path.exists()) else { return };
        if !running && access(path, AccessFlags::W_OK).is_err() {
            let message = format!("this user can't write to {}", path.display());
            self.flag(Verdict::Problem, "disk", message, "run as its owner, or set state_dir to another place");
        }
        let disk = match statvfs(path) {
            Ok(disk) => disk,
            Err(errno) => return self.flag(Verdict::Problem, "disk", format!("{}: {errno}", path.display()), ""),
        };
        let free = Size(disk.blocks_available().saturating_mul(disk.fragment_size()));
        let message = format!("{} free under {}", free.rounded(), path.display());
        let fix = "free some space, or lower max_history_size, cache_size and log_size";
        if free < settings.min_free_disk {
            self.flag(Verdict::Problem, "disk", format!("{message}, so new work is refused"), fix);
        } else if disk.files() > 0 && disk.files_available() == 0 {
            self.flag(
                Verdict::Problem,
                "disk",
                format!("{message}, but no inodes"),
                "remove files, or lower max_history",
            );
        } else if free < AMPLE_DISK {
            self.flag(Verdict::Warning, "disk", message, fix);
        } else {
            self.ok("disk", message);
        }
        if statfs(path).is_ok_and(|disk| disk.filesystem_type() == statfs::TMPFS_MAGIC) {
            let message = "the state directory is in memory, so a reboot loses the queue";
            self.flag(Verdict::Warning, "disk", message, "set state_dir to a place on a disk");
        }
    }

    /// Those of this shell, which a daemon started from it inherits.
    fn limits(&mut self, settings: &Settings) {
        let hard = |resource| getrlimit(resource).map_or(u64::MAX, |(_, hard)| hard);
        let (files, processes) = (hard(Resource::RLIMIT_NOFILE), hard(Resource::RLIMIT_NPROC));
        if files < AMPLE_DESCRIPTORS {
            let message = format!("only {files} files may be open, which caps allocations and clients");
            self.flag(Verdict::Warning, "limits", message, "raise nofile in limits.conf, or LimitNOFILE in the unit");
        } else {
            self.ok("limits", format!("{files} files may be open"));
        }
        if processes < settings.max_processes && !Uid::effective().is_root() {
            let message = format!("this user may have {processes} processes, so one allocation can use them all");
            self.flag(Verdict::Warning, "limits", message, "lower max_processes, or raise nproc in limits.conf");
        }
    }
}

fn describe(leak: &Leak) -> String {
    let pids: Vec<String> = leak.processes.iter().map(u32::to_string).collect();
    let parts = [
        (!pids.is_empty()).then(|| format!("processes {}", pids.join(" "))),
        leak.keeper.map(|pid| format!("keeper {pid}")),
        (!leak.cgroups.is_empty()).then(|| output::count(leak.cgroups.len() as u64, "cgroup")),
    ];
    let owner = leak.allocation.map_or_else(|| "no allocation".into(), |id| format!("allocation {id}"));
    format!("{}, of {owner}", parts.into_iter().flatten().collect::<Vec<_>>().join(", "))
}

/// How this caller, on this kind of machine, gets a cgroup to work beneath.
fn delegation_fix() -> &'static str {
    let unified = fs::exists("/sys/fs/cgroup/cgroup.controllers").unwrap_or(false);
    match (Path::new("/run/systemd/system").exists(), unified, Uid::effective().is_root()) {
        (true, _, true) => "run the daemon from a systemd unit with Delegate=yes, as the packaged one is",
        (true, true, false) => {
            "start it with `systemd-run --user --scope -p Delegate=yes wharf daemon`; if a controller is still \
             missing, have root set `Delegate=cpu memory pids` with `systemctl edit user@.service`"
        }
        (_, false, false) => {
            "cgroup v1 is not delegated to users: have root run the daemon, which then serves everyone"
        }
        (false, true, false) => {
            "have root make a cgroup with the cpu, memory and pids controllers, chown it to you and move your shell there"
        }
        (false, _, true) => {
            "mount the cgroup tree writable with the cpu, memory and pids controllers; a container needs that from its host"
        }
    }
}

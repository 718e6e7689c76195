//! The same work on whichever of HyperQueue, task-spooler and Slurm are on the `PATH`.
//!
//! Each runs in PID, network and mount namespaces of its own, which end with its measurement.

use std::{
    env, fs,
    path::Path,
    process::{Command, Stdio},
    thread,
    time::Duration,
};

use crate::{
    floor::{LONG_PAUSE, ROUNDS, SLOTS, TRUE, command, latencies, latencies_after, per_second, rate_of, rates, time},
    probes,
    support::{Outcome, report},
};

const MARK: &str = "peer";
type Measure = fn(&Peer) -> Outcome;
const PEERS: [(&str, Measure); 3] = [("hq", hyperqueue), ("tsp", task_spooler), ("srun", slurm)];

pub fn all() -> Outcome {
    for (program, _) in PEERS {
        let found = env::split_paths(&env::var_os("PATH").unwrap_or_default())
            .map(|dir| dir.join(program))
            .find(|path| path.is_file());
        let Some(path) = found else {
            report(program, "not installed");
            continue;
        };
        let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
        let mut inside = Command::new("unshare");
        if !nix::unistd::Uid::effective().is_root() {
            inside.arg("--map-root-user");
        }
        inside
            .args(["--pid", "--net", "--fork", "--kill-child", "--mount-proc"])
            .arg(env::current_exe()?)
            .arg(MARK)
            .arg(path);
        if !inside.current_dir(&directory).status()?.success() {
            return Err(format!("measuring {program} failed").into());
        }
    }
    Ok(())
}

/// In the namespaces, the benchmark program is started again with the peer's path.
pub fn run_if_asked(arguments: &[String]) -> Option<Outcome> {
    let [mark, program] = arguments else { return None };
    let (_, measure) = PEERS.iter().find(|(name, _)| mark == MARK && Path::new(program).ends_with(name))?;
    let inside = || {
        let peer = Peer { program: program.clone(), directory: env::current_dir()?.display().to_string() };
        peer.run(&["ip", "link", "set", "lo", "up"])?;
        measure(&peer)
    };
    Some(inside())
}

struct Peer {
    program: String,
    directory: String,
}

impl Peer {
    fn command(&self, words: &[&str]) -> Command {
        let mut command = command(words);
        command.envs(["HQ_SERVER_DIR", "TMPDIR"].map(|name| (name, &self.directory)));
        command.env("SLURM_CONF", format!("{}/slurm.conf", self.directory)).stdout(Stdio::null()).stderr(Stdio::null());
        command
    }

    fn run(&self, words: &[&str]) -> Outcome {
        self.command(words).status()?.success().then_some(()).ok_or_else(|| format!("{words:?} failed").into())
    }

    fn own(&self, words: &[&str]) -> Outcome {
        self.run(&[&[self.program.as_str()], words].concat())
    }

    /// It ends with the namespace.
    fn start(&self, words: &[&str]) -> Outcome {
        Ok(self.command(words).spawn().map(drop)?)
    }

    fn until(&self, words: &[&str]) -> Outcome {
        let mut tries = (0..300).inspect(|_| thread::sleep(Duration::from_millis(100)));
        tries.find(|_| self.run(words).is_ok()).map(drop).ok_or_else(|| format!("{words:?} never succeeded").into())
    }

    fn idle_memory(&self, name: &str, process: &str) {
        thread::sleep(Duration::from_secs(2));
        report(
            format!("{name}: idle PSS"),
            format!("{:.1} MiB", probes::pss_kib(&probes::processes(process, "")) / 1_024.0),
        );
    }
}

/// In its fastest layout, a worker per CPU, with no journal and no output kept.
fn hyperqueue(peer: &Peer) -> Outcome {
    let hq = peer.program.as_str();
    peer.start(&[hq, "server", "start", "--host", "localhost"])?;
    peer.until(&[hq, "server", "info"])?;
    (0..SLOTS).try_for_each(|_| peer.start(&[hq, "worker", "start", "--cpus", "1"]))?;
    peer.until(&[hq, "worker", "wait", &SLOTS.to_string()])?;
    let submit =
        |options: &[&str]| peer.own(&[&["submit", "--stdout", "none", "--stderr", "none"], options, &[TRUE]].concat());
    submit(&["--wait"])?;
    peer.idle_memory("HyperQueue", "hq");
    report("HyperQueue: submit and wait", latencies_after(LONG_PAUSE, 40, || submit(&["--wait"]))?);
    report(
        "HyperQueue: array, 2 slots",
        rates(ROUNDS, || per_second(5_000, || submit(&["--wait", "--array", "1-5000"])))?,
    );
    let before = probes::pss_kib(&probes::processes("hq", ""));
    let took = time(|| submit(&["--array", "1-100000"]))?;
    let grown = (probes::pss_kib(&probes::processes("hq", "")) - before) / 1_024.0;
    report("HyperQueue: a 100,000-task array, acknowledged", format!("{took:.0} ms, {grown:.0} MiB more"));
    Ok(())
}

fn task_spooler(peer: &Peer) -> Outcome {
    peer.own(&["-S", &SLOTS.to_string()])?;
    peer.idle_memory("task-spooler", "tsp");
    report("task-spooler: submit and wait", latencies(200, || peer.own(&["-n", "-f", TRUE]))?);
    let queue = || {
        per_second(900, || rate_of(900, SLOTS, || peer.own(&["-n", TRUE])).and_then(|_| peer.own(&["-n", "-f", TRUE])))
    };
    report("task-spooler: a loop of submits, 2 slots", rates(ROUNDS, queue)?);
    Ok(())
}

/// Steps in one held allocation, which is its fastest way.
fn slurm(peer: &Peer) -> Outcome {
    let (dir, host) = (
        &peer.directory,
        nix::unistd::gethostname()?.to_string_lossy().split('.').next().unwrap_or_default().to_owned(),
    );
    let settings = format!(
        "ClusterName=bench\nSlurmctldHost={host}(127.0.0.1)\nSlurmUser=root\nAuthType=auth/none\nCredType=cred/none\n\
         ProctrackType=proctrack/pgid\nTaskPlugin=task/none\nMpiDefault=none\nSelectType=select/cons_tres\n\
         SelectTypeParameters=CR_CPU\nSlurmdParameters=config_overrides\n\
         StateSaveLocation={dir}\nSlurmdSpoolDir={dir}\nSlurmctldPidFile={dir}/controller.pid\nSlurmdPidFile={dir}/node.pid\n\
         NodeName={host} NodeAddr=127.0.0.1 CPUs={SLOTS}\nPartitionName=all Nodes=ALL Default=YES State=UP\n"
    );
    fs::write("slurm.conf", settings)?;
    // Its resolver finds no address unless the machine has one besides 127.0.0.1.
    peer.run(&["ip", "address", "add", "127.0.1.1/8", "dev", "lo"])?;
    peer.start(&["slurmctld", "-D"])?;
    peer.start(&["slurmd", "-D"])?;
    peer.until(&["sh", "-c", "sinfo | grep -qw idle"])?;
    peer.idle_memory("Slurm", "slurm");
    peer.run(&["salloc", "--no-shell", "-n", &SLOTS.to_string()])?;
    let step = || peer.own(&["--jobid", "1", "--exact", "-n", "1", TRUE]);
    report("Slurm: srun in a held allocation", latencies(30, step)?);
    report("Slurm: srun in a held allocation, 2 slots", rates(3, || rate_of(100, SLOTS, step))?);
    Ok(())
}

//! Finding the best back end that works here.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use nix::unistd::{AccessFlags, access};

use super::{
    Site,
    cgroups::{Cgroups, at},
    v1::V1,
    v2::{OWN_LEAF, V2},
};
use crate::model::{Enforcement, Enforcer, Isolation, Settings};

#[derive(Debug, Clone)]
pub struct Choice {
    pub site: Site,
    pub isolation: Isolation,
    pub enforcement: Enforcement,
    /// Why each better back end can't be used.
    pub passed_over: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Intent {
    /// Change nothing.
    Look,
    /// Make the root cgroup.
    Use,
}

/// `root` names the state directory's cgroup. It fails only if the settings insist on one back end.
pub fn choose(settings: &Settings, root: &str, intent: Intent) -> Result<Choice, (Isolation, io::Error)> {
    let mut passed_over = Vec::new();
    for isolation in [Isolation::CgroupV2, Isolation::CgroupV1] {
        if settings.isolation.is_some_and(|wanted| wanted != isolation) {
            continue;
        }
        let attempt = if isolation == Isolation::CgroupV2 { try_v2 } else { try_v1 };
        match Mounts::read(settings).and_then(|mounts| attempt(&mounts, root, intent)) {
            Ok((site, enforcement)) => return Ok(Choice { site, isolation, enforcement, passed_over }),
            Err(error) if settings.isolation.is_some() => return Err((isolation, error)),
            Err(error) => passed_over.push(format!("{isolation}: {error}")),
        }
    }
    let nobody = Enforcer::Nobody;
    let enforcement = Enforcement { memory: Enforcer::Polling, cpu_weight: nobody, cpu_cap: nobody, processes: nobody };
    Ok(Choice { site: Site::Polling, isolation: Isolation::Polling, enforcement, passed_over })
}

/// The places within reach of this process where a root of that name exists.
pub fn existing_sites(settings: &Settings, root: &str) -> Vec<Site> {
    let Ok(mounts) = Mounts::read(settings) else { return Vec::new() };
    let sites = [mounts.v2(root).map(Site::V2), mounts.v1(root).map(Site::V1)].into_iter().flatten();
    sites.filter(|site| site.cgroups().is_some_and(|cgroups| !cgroups.directories("").is_empty())).collect()
}

fn kernel_if(enforced: bool) -> Enforcer {
    if enforced { Enforcer::Kernel } else { Enforcer::Nobody }
}

/// Each keeper of an earlier daemon removes an empty root as it leaves, which is no sign that cgroups don't work.
fn make_root(cgroups: &dyn Cgroups) -> io::Result<()> {
    const TRIES: usize = 10;
    let made = (1..TRIES).fold(cgroups.create_root(), |made, _| made.or_else(|_| cgroups.create_root()));
    made.inspect_err(|_| cgroups.remove_root())
}

fn try_v2(mounts: &Mounts, root: &str, intent: Intent) -> io::Result<(Site, Enforcement)> {
    let v2 = mounts.v2(root)?;
    let inside = v2.check(&mounts.directory("", None)?)?;
    if intent == Intent::Use {
        v2.claim(&inside)?;
        make_root(&v2)?;
    }
    let capped = v2.cpu && (intent == Intent::Look || v2.roots()[0].join("cpu.max").exists());
    let enforcement = Enforcement {
        memory: Enforcer::Kernel,
        cpu_weight: kernel_if(v2.cpu),
        cpu_cap: kernel_if(capped),
        processes: kernel_if(v2.pids),
    };
    Ok((Site::V2(v2), enforcement))
}

fn try_v1(mounts: &Mounts, root: &str, intent: Intent) -> io::Result<(Site, Enforcement)> {
    let v1 = mounts.v1(root)?;
    for base in v1.roots().iter().filter_map(|root| root.parent()) {
        at(base, access(base, AccessFlags::W_OK).map_err(io::Error::from))?;
    }
    if intent == Intent::Use {
        make_root(&v1)?;
    }
    let cpu_cap = kernel_if(mounts.directory("cpu", mounts.configured)?.join("cpu.cfs_quota_us").exists());
    let kernel = Enforcer::Kernel;
    Ok((Site::V1(v1), Enforcement { memory: kernel, cpu_weight: kernel, cpu_cap, processes: kernel }))
}

struct Mounts<'a> {
    /// `/proc/self/mountinfo`.
    table: String,
    /// `/proc/self/cgroup`.
    membership: String,
    configured: Option<&'a Path>,
}

impl<'a> Mounts<'a> {
    fn read(settings: &'a Settings) -> io::Result<Self> {
        let read = |path: &str| Ok::<_, io::Error>(String::from_utf8_lossy(&at(path.as_ref(), fs::read(path))?).into());
        let configured = settings.cgroup.as_deref();
        Ok(Self { table: read("/proc/self/mountinfo")?, membership: read("/proc/self/cgroup")?, configured })
    }

    fn v2(&self, root: &str) -> io::Result<V2> {
        let mut base = self.directory("", self.configured)?;
        if self.configured.is_none() && base.ends_with(OWN_LEAF) {
            base.pop();
        }
        V2::new(&base, root)
    }

    fn v1(&self, root: &str) -> io::Result<V1> {
        V1::new(|controller| Ok(self.directory(controller, self.configured)?.join(root)))
    }

    /// Where `cgroup`, or else our own, is in a v1 controller's hierarchy. The empty name means v2.
    fn directory(&self, controller: &str, cgroup: Option<&Path>) -> io::Result<PathBuf> {
        let names = |list: &str| list.split(',').any(|name| name == controller);
        let own = self.membership.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            names(controllers).then(|| Path::new(path))
        });
        let within = |line: &str| {
            let (mount, filesystem) = line.split_once(" - ")?;
            let (mut mount, mut filesystem) = (mount.split(' ').skip(3).map(unescape), filesystem.split(' '));
            let (kind, options) = (filesystem.next()?, filesystem.nth(1)?);
            let wanted = if controller.is_empty() { kind == "cgroup2" } else { kind == "cgroup" && names(options) };
            let (top, point) = wanted.then(|| mount.next().zip(mount.next()))??;
            let cgroup = Path::new("/").join(cgroup.or(own)?);
            Some(point.components().chain(cgroup.strip_prefix(top).ok()?.components()).collect())
        };
        // A later mount hides an earlier one at the same place.
        self.table.lines().rev().find_map(within).ok_or_else(|| match controller {
            "" => io::Error::other("it is not mounted"),
            _ => io::Error::other(format!("the {controller} controller is not mounted")),
        })
    }
}

/// The mount table writes a space and a backslash in octal. systemd's unit names often hold the latter.
fn unescape(field: &str) -> PathBuf {
    field.replace("\\040", " ").replace("\\134", "\\").into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn own_cgroups_are_found_under_shared_and_partial_mounts() {
        let mounts = Mounts {
            table: "30 20 0:1 /docker/a\\134b /sys/fs/cgroup/cpu,cpuacct rw shared:1 - cgroup cgroup rw,cpu,cpuacct\n\
                    31 20 0:2 / /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n\
                    32 20 0:3 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n"
                .into(),
            membership: "3:cpuset:/\n2:cpu,cpuacct:/docker/a\\b/job\n0::/a:b\n".into(),
            configured: None,
        };
        let found = |controller, cgroup: Option<&str>| mounts.directory(controller, cgroup.map(Path::new)).ok();
        assert_eq!(found("cpu", None), Some("/sys/fs/cgroup/cpu,cpuacct/job".into()));
        assert_eq!(found("cpuacct", None), found("cpu", None));
        assert_eq!(found("", None), Some("/sys/fs/cgroup/unified/a:b".into()));
        assert_eq!(found("", Some("given")), Some("/sys/fs/cgroup/unified/given".into()));
        assert_eq!(found("cpu", Some("/elsewhere")), None);
        assert_eq!(found("memory", None), None);
    }
}

//! Uploads an application's logs as the one file per node that `yarn logs` reads.

use std::{
    collections::HashMap,
    io::{self, BufWriter, ErrorKind, Read, Write},
    time::SystemTime,
};

use url::Url;

use super::{Application, Dirs, tfile::TFile, writable::utf};
use crate::{
    platform::{rights::as_user, users},
    yarn::{
        conf::{Conf, ConfError},
        filesystem::{self, FileSystem},
        ids::{ContainerId, NodeId},
    },
};

const BUFFER_BYTES: usize = 256 << 10;

pub struct Aggregation {
    root: Url,
    /// The directory beneath each user's.
    suffix: String,
    /// The root's group, if this node has to make the root.
    group: Option<String>,
    hadoop: HashMap<String, String>,
}

impl Aggregation {
    pub fn read(conf: &Conf) -> Result<Option<Self>, ConfError> {
        let formats = "yarn.log-aggregation.file-formats";
        let root = ["yarn.log-aggregation.TFile.remote-app-log-dir", "yarn.nodemanager.remote-app-log-dir"];
        let root = root[usize::from(conf.get(root[0]).is_none())];
        let suffix = format!("{}-tfile", conf.text("yarn.nodemanager.remote-app-log-dir-suffix")?);
        if !conf.flag("yarn.log-aggregation-enable")? {
            return Ok(None);
        }
        // Stock writes the first format in the list, but readers try each.
        if !conf.list(formats).iter().any(|format| format == "TFile") {
            return Err(conf.refuse(formats, "Wharf writes only TFile; add it to the list"));
        }
        Ok(Some(Self {
            root: filesystem::locate(conf, &conf.text(root)?).map_err(|why| conf.refuse(root, why))?,
            suffix: conf.get("yarn.log-aggregation.TFile.remote-app-log-dir-suffix").unwrap_or(suffix),
            group: conf.get("yarn.nodemanager.remote-app-log-dir.groupname"),
            hadoop: conf.resolved(),
        }))
    }

    /// Blocks. On HDFS it acts as the application's user, and on a local file system as the workload.
    pub fn upload(&self, dirs: &Dirs, node: &NodeId, application: &Application) -> io::Result<()> {
        let containers = dirs.containers_with_logs(application.id)?;
        if containers.is_empty() {
            return Ok(());
        }
        let remote = FileSystem::connect(&self.root, &application.user, &self.hadoop)?;
        let mut path = filesystem::path(&self.root)?;
        let as_workload = |work: &mut dyn FnMut() -> io::Result<()>| as_user(&dirs.run_as, work);
        if !remote.exists(&path)? {
            self.make_root(&path)?;
        }
        let (id, suffix) = (application.id, format!("bucket-{}", self.suffix));
        for part in [&application.user, &suffix, &format!("{:04}", id.number % 10_000), &id.to_string()] {
            path = format!("{}/{part}", path.trim_end_matches('/'));
            as_workload(&mut || remote.make_directory(&path, 0o770).map(drop))?;
        }

        let mut path = format!("{path}/{}_{}", node.host, node.port);
        let partial = format!("{path}.tmp");
        // An application that came back to this node has a file already. Readers take all with the node's name.
        if remote.exists(&path)? {
            path += &format!("_{}", SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis());
        }
        let file = as_user(&dirs.run_as, || remote.create(&partial, 0o640))?;
        let written = write(BufWriter::with_capacity(BUFFER_BYTES, file), dirs, application, &containers)?;
        written.into_inner()?.close()?;
        as_workload(&mut || remote.rename(&partial, &path))
    }

    /// As the node's own user, and open to all.
    fn make_root(&self, path: &str) -> io::Result<()> {
        let own = users::current()?;
        let remote = FileSystem::connect(&self.root, &own.name, &self.hadoop)?;
        if remote.make_directory(path, 0o1777)? {
            let primary = nix::unistd::Group::from_gid(own.gid.into())?.map(|group| group.name);
            // What is made beneath inherits the group, which is how the history server reads it.
            if let Some(Err(error)) = self.group.clone().or(primary).map(|group| remote.set_group(path, &group)) {
                tracing::warn!(%error, "can't set the group of {}", self.root);
            }
        }
        Ok(())
    }
}

fn write<W: Write>(out: W, dirs: &Dirs, application: &Application, containers: &[ContainerId]) -> io::Result<W> {
    let mut file = TFile::new(out)?;
    file.append(utf("VERSION")?, |value| value.write_all(&1_i32.to_be_bytes()))?;
    file.append(utf("APPLICATION_ACL")?, |value| {
        let acls = [("VIEW_APP", &application.view_acl), ("MODIFY_APP", &application.modify_acl)];
        let mut texts = acls.into_iter().filter_map(|(access, acl)| Some([access, acl.as_deref()?])).flatten();
        texts.try_for_each(|text| value.write_all(&utf(text)?))
    })?;
    file.append(utf("APPLICATION_OWNER")?, |value| value.write_all(&utf(&application.user)?))?;

    let wanted = application.log_filter().map_err(io::Error::other)?;
    for &id in containers {
        let names: Vec<_> = dirs.log_files(id)?.into_keys().filter(|name| wanted(&name.to_string_lossy())).collect();
        if names.is_empty() {
            continue;
        }
        file.append(utf(&id.to_string())?, |value| {
            for name in &names {
                use ErrorKind::{InvalidData, NotFound, PermissionDenied};
                let log = match dirs.open_log(id, name) {
                    Err(error) if matches!(error.kind(), InvalidData | NotFound | PermissionDenied) => continue,
                    log => log?,
                };
                let length = log.metadata()?.len();
                value.write_all(&[utf(&name.to_string_lossy())?, utf(&length.to_string())?].concat())?;
                // The length is written, so a file that shrinks meanwhile is padded to it.
                let mut content = io::BufReader::with_capacity(BUFFER_BYTES, log.chain(io::repeat(b'\n')).take(length));
                io::copy(&mut content, value)?;
            }
            Ok(())
        })?;
    }
    file.finish()
}

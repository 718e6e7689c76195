//! `wharf submit`: a command, an array or a job file.

use std::{
    ffi::OsString,
    fs::File,
    io::{self, Read},
    mem,
    path::{Path, PathBuf},
};

use clap::Args;

use super::{Plan, WorkOptions};
use crate::{
    cli::{
        Error, Result,
        cluster::{self, Hadoop},
        connect,
        error::Context,
        job,
        options::Caller,
        output,
        wait::{self, Reasons},
    },
    client::{Client, Endpoint},
    model::{AllocationRequest, ApplicationRequest, ArraySpec, ContainerRequest, Layout, Size, Text, Until, limits},
};

const EXAMPLES: &str = "\
Examples:
  wharf submit --name backup --mem 512M -- ./backup.sh
  wharf submit --long-lived --restart always --ready-tcp 6379 -- redis-server
  wharf submit --array 1-500%8 --wait -- sh -c './task $WHARF_INDEX'
  find . -name '*.log' | wharf submit --each-line - --wait -- sh -c 'gzip \"$WHARF_ITEM\"'
  wharf submit -f job.toml --dry-run
  wharf submit --yarn --array 1-100000 --mem 256M --file task --wait -- ./task";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Submit {
    /// The program and its arguments, passed on byte for byte with no shell
    #[arg(required_unless_present = "job", trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
    /// Wait for it too, and exit with its status
    #[arg(short, long)]
    wait: bool,
    /// Run it once per index, which it gets as WHARF_INDEX: 1-500, 1,4,10-20 or 0-100:10. Add %8 for eight at a time
    #[arg(long, value_name = "INDICES", group = "many")]
    array: Option<ArraySpec>,
    /// Run it once per line of this file, or of stdin for `-`. It gets the line as WHARF_ITEM
    #[arg(long, value_name = "FILE", group = "many")]
    each_line: Option<PathBuf>,
    /// Run no more than this many tasks at a time
    #[arg(long, value_name = "N", requires = "many")]
    at_once: Option<u32>,
    /// Submit a job file
    #[arg(short = 'f', long, value_name = "JOB.toml", conflicts_with_all = ["command", "many", "at_once"])]
    job: Option<PathBuf>,
    /// Check it against this node or the cluster, and run nothing
    #[arg(long, conflicts_with = "wait")]
    dry_run: bool,
    /// Run it across the YARN cluster that HADOOP_CONF_DIR describes. Only --env travels, and --mem is 1G by default
    #[arg(long)]
    yarn: bool,
    /// The YARN queue to run in
    #[arg(long, value_name = "NAME", requires = "yarn")]
    queue: Option<String>,
    #[command(flatten)]
    hadoop: Hadoop,
    #[command(flatten)]
    work: WorkOptions,
}

impl Submit {
    pub fn execute(self) -> Result<u8> {
        let job = self.job.as_deref().map(job::load).transpose()?;
        let items = self.each_line.as_deref().map(read_items).transpose()?;
        self.hadoop.needs_flag(self.yarn)?;
        let connect = if self.wait { connect::patient_client } else { connect::client };
        let client = (!self.yarn).then(connect).transpose()?;
        let caller = client.as_ref().map(|client| Caller::of(client.endpoint())).unwrap_or_default();
        // What is staged on a cluster is read on this machine.
        let here = Endpoint::Local(Layout(PathBuf::new()));
        let plan = self.work.plan(self.command, client.as_ref().map_or(&here, Client::endpoint))?;
        let request = if let Some(job) = job {
            complete_job(job, plan, &caller)?
        } else {
            let lone = self.array.is_none() && items.is_none();
            let request = AllocationRequest { array: self.array, items, at_once: self.at_once, ..plan.alone(&caller)? };
            if let Some(client) = client.as_ref().filter(|_| lone && !self.dry_run) {
                return submit_alone(client, &request, self.wait);
            }
            application_of(request)
        };
        let valid =
            |total| output::line(format!("valid: it would make {}", output::count(total, "allocation"))).map(|()| 0);
        let client = match client {
            None if self.dry_run => return valid(self.hadoop.cluster()?.check(request, self.queue)?),
            None => return cluster::announce(self.hadoop.cluster()?.submit(request, self.queue)?, self.wait),
            Some(client) if self.dry_run => return valid(client.check(&request)?.counts.total),
            Some(client) => client,
        };
        let application = client.submit(&request)?;
        output::line(application.id)?;
        if self.wait {
            return wait::application(&client.application(application.id));
        }
        Reasons::default().tell(&application);
        Ok(0)
    }
}

fn submit_alone(client: &Client, request: &AllocationRequest, wait: bool) -> Result<u8> {
    let allocation = client.allocate(request)?;
    output::line(allocation.id)?;
    if wait {
        return wait::status(&client.allocation(allocation.id), Until::Finished);
    }
    Reasons::default().tell(&allocation);
    Ok(0)
}

fn application_of(mut request: AllocationRequest) -> ApplicationRequest {
    let name = request.application.take();
    let tags = request.tags.clone();
    ApplicationRequest { join: name.is_some(), name, tags, allocations: vec![request], ..Default::default() }
}

/// Adds to a job the options that speak of the whole of it, and what its commands inherit from the caller.
fn complete_job(mut job: ApplicationRequest, plan: Plan, caller: &Caller) -> Result<ApplicationRequest> {
    let Plan { allocation: mut given, container: mut process, private } = plan;
    let (joined, name) = (given.application.take(), given.name.take());
    job.join |= joined.is_some();
    job.name = joined.or(name).or(job.name);
    job.tags.append(&mut given.tags);
    job.files.append(&mut given.files);
    job.constraints = mem::take(&mut given.constraints).or(&job.constraints);
    let (env, cwd) = (mem::take(&mut process.env), process.cwd.take());
    process.name = None;
    if given != AllocationRequest::default() || process != ContainerRequest::default() {
        return Err(Error::Usage(
            "with -f, put resources, scheduling, restarts and checks in the job file; the options that apply are \
             --name, --app, --tag, --long-lived, --apart, --env, --cwd, --private and those for files"
                .into(),
        ));
    }
    for allocation in &mut job.allocations {
        let private = private || !job.files.is_empty() || !allocation.files.is_empty();
        for container in allocation.containers.iter_mut().filter(|container| !container.command.is_empty()) {
            container.env.extend(env.clone());
            container.cwd = container.cwd.take().or_else(|| cwd.clone());
            caller.complete(container, private)?;
        }
    }
    Ok(job)
}

fn read_items(path: &Path) -> Result<Vec<Text>> {
    let reading = format!("read {}", path.display());
    let source: Box<dyn Read> =
        if path == Path::new("-") { Box::new(io::stdin()) } else { Box::new(File::open(path).to(&reading)?) };
    let mut bytes = Vec::new();
    source.take(limits::BODY_BYTES as u64 + 1).read_to_end(&mut bytes).to(&reading)?;
    let items = items(&bytes).map_err(|why| Error::Usage(format!("--each-line {}: {why}", path.display())))?;
    // A file's name may end in a space, so they stay. More often they are a slip that nobody can see.
    if let Some(item) = items.iter().find(|item| item.0.ends_with(b" ") || item.0.ends_with(b"\t")) {
        output::note(format!("--each-line {}: spaces at the end of a line are kept, as in {item:?}", path.display()));
    }
    Ok(items)
}

/// The lines that are not blank, without their endings.
fn items(bytes: &[u8]) -> Result<Vec<Text>, String> {
    if bytes.len() > limits::BODY_BYTES {
        return Err(format!("the list is too large; the limit is {}", Size(limits::BODY_BYTES as u64)));
    }
    let mut items = Vec::new();
    let lines = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes).split(|byte| *byte == b'\n');
    for (line, number) in lines.zip(1..).filter(|(line, _)| !line.trim_ascii().is_empty()) {
        if line.contains(&0) {
            return Err(format!("line {number} holds a NUL byte; save the list as UTF-8, one item to a line"));
        }
        if line.len() > limits::ARGUMENT_BYTES {
            return Err(format!("line {number} is too long; the limit is {} bytes", limits::ARGUMENT_BYTES));
        }
        if items.len() as u64 == limits::ARRAY_TASKS {
            return Err(format!("the list has too many lines; the limit is {}", limits::ARRAY_TASKS));
        }
        let line = line.strip_suffix(b"\r").unwrap_or(line);
        if line.contains(&b'\r') {
            return Err(format!("line {number} holds a carriage return; end each line with LF or CRLF"));
        }
        items.push(Text(line.to_vec()));
    }
    if items.is_empty() { Err("the list is empty, so there is nothing to run".into()) } else { Ok(items) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_reads_the_same_however_it_was_saved() {
        let clean = items(b"a\n b c \n\xff\n").unwrap();
        assert_eq!(clean, [&b"a"[..], b" b c ", b"\xff"].map(|item| Text(item.to_vec())));
        assert_eq!(items(b"\xef\xbb\xbfa\r\n\r\n \t\r\n b c \r\n\xff").unwrap(), clean);
    }

    #[test]
    fn a_list_that_cannot_be_run_says_why() {
        assert!(items(b"a\n\nb\0\n").unwrap_err().contains("line 3"));
        assert!(items(b"a\rb\r").unwrap_err().contains("carriage return"));
        assert!(items(b"\r\n\n").unwrap_err().contains("empty"));
    }
}

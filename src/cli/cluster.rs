//! What the commands do and print for work on a YARN cluster.

use std::time::Duration;

use clap::Args;

use super::{
    Error, Result,
    output::{self, Table, or_dash},
    wait::{self, Source},
};
use crate::{
    cluster::{Cluster, Details, Host, Listing, Remote, TaskView},
    model::{Application, Size, Until, yarn_ids::ApplicationId},
    yarn::conf::Override,
};

/// A master holds back its answer only for the end, so any other state is looked for this often.
const BETWEEN_LOOKS: Duration = Duration::from_millis(200);

#[derive(Args)]
pub struct Hadoop {
    /// For a YARN cluster: override a setting in Hadoop's files
    #[arg(short = 'D', value_name = "KEY=VALUE")]
    overrides: Vec<Override>,
}

impl Hadoop {
    pub fn cluster(&self) -> Result<Cluster> {
        Ok(Cluster::find(&self.overrides, output::note)?)
    }

    pub fn application(&self, id: ApplicationId) -> Result<Remote> {
        Ok(self.cluster()?.application(id)?)
    }

    pub fn needs_flag(&self, yarn: bool) -> Result {
        if yarn || self.overrides.is_empty() { Ok(()) } else { Err(Error::Usage("-D needs --yarn".into())) }
    }
}

impl Source for Remote {
    type Work = Application;

    fn look(&self, until: Until, timeout: Duration) -> Result<Application> {
        Ok(self.poll(if until == Until::Finished { timeout } else { BETWEEN_LOOKS })?.application)
    }
}

/// Prints the id of what was just submitted.
pub fn announce(remote: Remote, and_wait: bool) -> Result<u8> {
    output::line(remote.id())?;
    if and_wait {
        return wait::application(&remote);
    }
    remote.obstacle().into_iter().for_each(|why| output::note(format!("{}: {why}", remote.id())));
    Ok(0)
}

pub fn wait(remote: Remote, until: Until) -> Result<u8> {
    match until {
        Until::Finished => wait::application(&remote),
        Until::Ready => Err(Error::Usage("a cluster does not report `ready`: wait until `active`".into())),
        _ => wait::status(&remote, until),
    }
}

pub fn describe(table: &mut Table, it: &Details) {
    table.optional("Retry of", it.retry_of);
    table.optional("Queue", it.queue.as_ref());
    table.optional("Master", it.master.as_ref());
    table.optional("YARN containers", (it.allocations > 0).then_some(it.allocations));
    table.optional("Lost attempts", (it.lost_attempts > 0).then_some(it.lost_attempts));
    for (name, host) in &it.hosts {
        let stock = if host.stock { " (stock NodeManager)" } else { "" };
        table.field("Host", format!("{name}{stock}: {} running, {} ended", host.running, host.ended));
    }
    if it.hosts.values().any(|host| host.stock) {
        table
            .field("On stock nodes", "memory is polled, so a burst can pass --mem; CPU and processes are not limited;");
        table.field("", "tasks run again after the NodeManager restarts, unless it has recovery on");
    }
    table.optional("Warning", it.warning.as_ref());
    table.optional("Tracking", it.tracking_url.as_ref());
    table.field("Directory", &it.directory);
}

pub fn describe_task(table: &mut Table, it: &TaskView) {
    table.field("Task", &it.id);
    table.optional("Name", it.name.as_ref());
    table.optional("Index", it.index);
    table.optional("Item", it.item.as_ref());
    table.field("State", it.state);
    table.optional("Outcome", it.outcome.as_ref().map(wait::describe));
    table.field("Resources", &it.resources);
    it.commands.iter().for_each(|command| table.field("Command", output::command(command)));
    for (attempt, number) in it.attempts.iter().zip(1..) {
        let (began, lasted) = (output::time(attempt.started_at), output::elapsed(attempt.started_at, attempt.ended_at));
        let restarts =
            (attempt.restarts > 0).then(|| format!(", with {}", output::count(attempt.restarts.into(), "restart")));
        let end = attempt.outcome.as_ref().map_or_else(|| "running".into(), wait::describe);
        let text = format!("on {} from {began}, for {lasted}{}: {end}", attempt.host, restarts.unwrap_or_default());
        table.field(&format!("Attempt {number}"), text);
    }
}

pub fn list_applications(applications: &[Listing], json: bool) -> Result {
    if json {
        return output::json(&serde_json::json!({ "applications": applications }));
    }
    let mut table = Table::new(&["ID", "NAME", "OWNER", "TYPE", "QUEUE", "STATE", "DONE", "TIME"]);
    for Listing { id, name, owner, kind, queue, state, progress, submitted_at, ended_at, .. } in applications {
        let (done, time) = (format!("{}%", (progress * 100.0).floor()), output::elapsed(*submitted_at, *ended_at));
        table.row(&[id, &output::clip(name, 40), owner, kind, queue, state, &done, &time]);
    }
    table.print_clipped()
}

pub fn list_hosts(hosts: &[Host], json: bool) -> Result {
    if json {
        return output::json(&serde_json::json!({ "nodes": hosts }));
    }
    let mut table = Table::new(&["HOST", "RUNS", "STATE", "CONTAINERS", "CPU", "MEMORY", "HEALTH"]);
    for Host { host, state, wharf, transient, capacity, allocated, containers, health, .. } in hosts {
        let runs = wharf.as_ref().map_or_else(|| "stock".into(), |version| format!("wharf {version}"));
        let state = format!("{state}{}", if *transient { ", transient" } else { "" });
        let cpu = format!("{} / {}", allocated.cpu, capacity.cpu);
        let memory = format!("{} / {}", Size(allocated.memory_bytes).rounded(), Size(capacity.memory_bytes).rounded());
        table.row(&[
            host,
            &runs,
            &state,
            containers,
            &cpu,
            &memory,
            &or_dash(Some(health).filter(|text| !text.is_empty())),
        ]);
    }
    table.print_clipped()
}

//! `wharf show`.

use clap::Args;
use serde::Serialize;

use super::{command, container_state};
use crate::{
    cli::{
        Result,
        cluster::{self, Hadoop},
        connect,
        output::{self, Table, time},
        target::{Id, Target},
        wait::{describe, member, tally, with_estimate},
    },
    model::{Allocation, Application, Class, Constraints, Container, Restart, Size},
};

#[derive(Args)]
#[command(after_help = "Examples:\n  wharf show 42\n  wharf show 42/main --json | jq .outcome")]
pub struct Show {
    /// An allocation, a container or an application
    #[arg(value_name = "ID")]
    id: Id,
    /// Print what the API returns
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    hadoop: Hadoop,
}

impl Show {
    pub fn execute(self) -> Result {
        if let Some((id, part)) = self.id.on_cluster() {
            let remote = self.hadoop.application(id)?;
            return match part {
                Some(part) => self.print(remote.task(part)?, cluster::describe_task),
                None => self.print(remote.status()?, |table, it| {
                    application(table, &it.application);
                    cluster::describe(table, &it.cluster);
                }),
            };
        }
        let client = connect::client()?;
        match self.id.resolve(&client)? {
            Target::Allocation(id) => self.print(client.allocation(id).get()?, allocation),
            Target::Container(id, name) => self.print(client.allocation(id).container(name).get()?, container),
            Target::Application(id) => self.print(client.application(id).get()?, application),
        }
    }

    fn print<T: Serialize>(&self, view: T, fill: fn(&mut Table, &T)) -> Result {
        if self.json {
            return output::json(&view);
        }
        let mut table = Table::default();
        fill(&mut table, &view);
        table.print()
    }
}

fn labels(table: &mut Table, constraints: &Constraints, tags: &[String]) {
    table.optional("Constraint", constraints.is_long_lived().then_some("long-lived"));
    table.optional("Constraint", constraints.apart.as_ref().map(|group| format!("apart from the rest of {group}")));
    table.optional("Tags", (!tags.is_empty()).then(|| tags.join(", ")));
}

fn allocation(table: &mut Table, it: &Allocation) {
    table.field("Allocation", it.id);
    it.number.iter().for_each(|number| table.field("Number", number));
    table.optional("Name", it.name.as_ref());
    table.field("Application", it.application);
    table.optional("Index", it.index);
    table.optional("Item", it.item.as_ref());
    table.field("Owner", &it.owner);
    table.field("State", format!("{}{}", it.state, if it.reusable { ", reusable" } else { "" }));
    table.optional("Waiting", it.waiting.as_ref().map(with_estimate));
    table.optional("Outcome", it.outcome.as_ref().map(describe));
    table.optional("Stopped by", it.stopped_by.as_ref());
    table.field("Class", it.class);
    table.optional("On preemption", (it.class == Class::Opportunistic).then_some(it.on_preempt));
    table.optional("Requeues", (it.requeues > 0).then_some(it.requeues));
    table.optional("Priority", (it.priority != 0).then_some(it.priority));
    table.field("Resources", &it.resources);
    for (name, units) in &it.devices {
        table.field("Devices", format!("{name} {}", units.iter().map(u32::to_string).collect::<Vec<_>>().join(",")));
    }
    if let Some(usage) = it.usage {
        let (memory, cache) = (Size(usage.memory_bytes).rounded(), Size(usage.cache_bytes).rounded());
        table.field("In use", format!("{:.2} CPU, {memory}, and {cache} of file cache", usage.cpu));
    }
    table.optional("Lease", it.lease_seconds.map(output::seconds));
    labels(table, &it.constraints, &it.tags);
    table.field("Submitted", time(it.submitted_at));
    table.optional("Granted", it.granted_at.map(time));
    table.optional("Ended", it.ended_at.map(time));
    for each in &it.containers {
        table.blank_line();
        container(table, each);
    }
}

fn container(table: &mut Table, it: &Container) {
    table.field("Container", &it.id);
    table.field("Command", command(&it.command));
    table.optional("Directory", it.cwd.as_ref());
    table.field("State", format!("{}{}", container_state(it), if it.ready { ", ready" } else { "" }));
    table.optional("Detail", it.detail.as_ref());
    table.optional("Pid", it.pid);
    table.optional("Output", it.attached.then_some("goes to its client, and is not logged"));
    table.optional("Restart", (it.restart != Restart::Never).then_some(it.restart));
    table.optional("Replacement", it.uncommitted.then_some("not committed: use `wharf commit` or `wharf rollback`"));
    table.optional("Started", it.started_at.map(time));
    table.optional("Ran for", it.started_at.zip(it.ended_at).map(|(start, end)| output::elapsed(start, Some(end))));
    table.optional("Outcome", it.outcome.as_ref().map(describe));
    table.optional("Attempt before", it.previous_outcome.as_ref().map(describe));
}

fn application(table: &mut Table, it: &Application) {
    table.field("Application", it.id);
    table.optional("Name", it.name.as_ref());
    table.field("Owner", &it.owner);
    table.field("State", it.state);
    table.field("Allocations", format!("{}: {}", it.counts.total, tally(it.counts)));
    table.optional("Waiting", it.waiting.as_ref().map(with_estimate));
    if let Some(failure) = &it.first_failure {
        table.field("First failure", format!("{}: {}", member(it.id, failure.allocation), describe(&failure.outcome)));
    }
    labels(table, &it.constraints, &it.tags);
    table.field("Submitted", time(it.submitted_at));
    table.optional("Ended", it.ended_at.map(time));
}

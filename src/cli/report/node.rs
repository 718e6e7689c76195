//! `wharf node`, `wharf queue` and `wharf events`.

use clap::Args;

use super::{command, cpu, memory};
use crate::{
    cli::{
        Result,
        cluster::{self, Hadoop},
        connect,
        output::{self, Table, note, or_dash},
        target::{Id, Target},
        wait::describe,
    },
    model::{Class, ClassLoad, Event, EventKind, Size},
};

#[derive(Args)]
#[command(after_help = "Examples:\n  wharf node\n  wharf node --json | jq .capacity")]
pub struct ShowNode {
    /// Print what the API returns
    #[arg(long)]
    json: bool,
    /// List the nodes of the YARN cluster that HADOOP_CONF_DIR describes
    #[arg(long)]
    yarn: bool,
    #[command(flatten)]
    hadoop: Hadoop,
}

impl ShowNode {
    pub fn execute(self) -> Result {
        self.hadoop.needs_flag(self.yarn)?;
        if self.yarn {
            return cluster::list_hosts(&self.hadoop.cluster()?.hosts()?, self.json);
        }
        let node = connect::client()?.node()?;
        if self.json {
            return output::json(&node);
        }
        let mut table = Table::default();
        table.field("Node", format!("{}{}", node.hostname, if node.transient { ", transient" } else { "" }));
        let up = output::elapsed(node.started_at, None);
        table.field("Daemon", format!("version {}, pid {}, up {up}", node.version, node.pid));
        table.field("State directory", &node.state_dir);
        table.field("HTTP", node.http.as_deref().unwrap_or("off; the Unix socket only"));
        table.field("Health", if node.healthy { "healthy" } else { "unhealthy: it admits no work" });
        node.problems.iter().for_each(|problem| table.field("Problem", problem));
        node.warnings.iter().for_each(|warning| table.field("Warning", warning));
        if let Some(drain) = &node.drain {
            let deadline =
                drain.deadline_seconds.map(|left| format!("; what still runs stops in {}", output::seconds(left)));
            table.field("Draining", format!("it admits no work{}", deadline.unwrap_or_default()));
        }
        table.field("Isolation", node.isolation);
        let by = node.enforcement;
        let enforcers = format!(
            "memory: {}, CPU weight: {}, CPU cap: {}, processes: {}",
            by.memory, by.cpu_weight, by.cpu_cap, by.processes
        );
        table.field("Enforced by", enforcers);
        table.field("Capacity", &node.capacity);
        table.field("Guaranteed", load(&node.guaranteed));
        table.field("Opportunistic", load(&node.opportunistic));
        let wait = match node.queue.estimated_wait_seconds {
            Some(wait) if wait > 0.0 => format!("; a new request would wait about {}", output::seconds(wait)),
            Some(_) => "; a new request would start at once".into(),
            None => String::new(),
        };
        table.field("Queue", format!("{} waiting{wait}", node.queue.length));
        table.print()
    }
}

fn load(class: &ClassLoad) -> String {
    if class.allocations == 0 {
        return "none".into();
    }
    let (count, memory) = (output::count(class.allocations, "allocation"), Size(class.used.memory_bytes).rounded());
    format!("{count}, granted {}; using {:.2} CPU, {memory}", class.allocated, class.used.cpu)
}

#[derive(Args)]
#[command(after_help = "Requests are listed in the order that they would start. An array is one row.")]
pub struct ShowQueue {
    /// List no more than this many
    #[arg(short = 'n', long, value_name = "N")]
    limit: Option<usize>,
    /// Print what the API returns
    #[arg(long)]
    json: bool,
}

impl ShowQueue {
    pub fn execute(self) -> Result {
        let queue = connect::client()?.queue(self.limit)?;
        if self.json {
            return output::json(&queue);
        }
        let mut table = Table::new(&[
            "#",
            "ID",
            "OWNER",
            "CLASS",
            "PRIO",
            "CPU",
            "MEMORY",
            "WAITED",
            "STARTS IN",
            "WHAT",
            "REASON",
        ]);
        for row in &queue.requests {
            let id = if row.tasks > 1 { format!("{} x{}", row.application, row.tasks) } else { row.id.to_string() };
            let what = row.name.as_ref().map_or_else(|| command(&row.command), ToString::to_string);
            table.row(&[
                &row.position,
                &id,
                &row.owner,
                &row.class,
                &row.priority,
                &cpu(&row.resources),
                &memory(row.resources.memory_bytes),
                &output::elapsed(row.submitted_at, None),
                &or_dash(row.waiting.estimated_wait_seconds.map(output::seconds)),
                &output::clip(&what, 24),
                &row.waiting.reason,
            ]);
        }
        table.print()?;
        let unlisted = queue.length.saturating_sub(queue.requests.iter().map(|row| row.tasks).sum());
        if unlisted > 0 {
            note(format!("{unlisted} more are waiting: further back, or other users'"));
        }
        Ok(())
    }
}

#[derive(Args)]
#[command(after_help = "Examples:\n  wharf events\n  wharf events app-42 --after 0 --json")]
pub struct Events {
    /// Only those of this allocation, container or application
    #[arg(value_name = "ID")]
    id: Option<Id>,
    /// Begin after the event of this number. 0 gives all that the daemon remembers
    #[arg(long, value_name = "N")]
    after: Option<u64>,
    /// Print what the API returns, one event to a line
    #[arg(long)]
    json: bool,
}

impl Events {
    pub fn execute(self) -> Result {
        let client = connect::patient_client()?;
        let events = self.after.into_iter().fold(client.events(), crate::client::Events::after);
        let (events, container) = match self.id.map(|id| id.resolve(&client)).transpose()? {
            Some(Target::Allocation(id)) => (events.of_allocation(id), None),
            Some(Target::Container(id, name)) => (events.of_allocation(id), Some(name)),
            Some(Target::Application(id)) => (events.of_application(id), None),
            None => (events, None),
        };
        for event in events {
            let event = event?;
            if container.is_none() || event.container == container || event.kind == EventKind::Gap {
                if self.json { output::json_line(&event) } else { output::line(sentence(&event)) }?;
            }
        }
        Ok(())
    }
}

fn sentence(event: &Event) -> String {
    let subject = match (event.allocation, &event.container) {
        (Some(allocation), Some(name)) => format!("{allocation}/{name}"),
        (Some(allocation), None) => allocation.to_string(),
        (None, _) => or_dash(event.application),
    };
    let class = event.class.filter(|class| *class == Class::Opportunistic).map(|class| class.to_string());
    let details: Vec<_> =
        [class, event.outcome.as_ref().map(describe), event.message.clone()].into_iter().flatten().collect();
    let time = humantime::format_rfc3339_millis(event.time.into());
    format!("{time}  {:<11}  {subject:<12}  {:<10}  {}", event.kind, event.state, details.join("; ")).trim_end().into()
}

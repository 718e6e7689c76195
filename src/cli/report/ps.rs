//! `wharf ps`.

use std::{collections::BTreeMap, io, thread, time::Duration};

use clap::Args;

use super::{brief, command, container_state, cpu, memory};
use crate::{
    cli::{
        Result,
        cluster::{self, Hadoop},
        connect,
        options::one_of,
        output::{self, Table, or_dash},
        target::{Id, Target},
        wait::tally,
    },
    client::Client,
    model::{
        Allocation, AllocationPage, AllocationState, ApplicationPage, Class, ContainerState, ListQuery, Name, Order,
        Selection, Size, Stream, WaitingArray, limits,
    },
    platform::terminal,
};

const REFRESH: Duration = Duration::from_secs(1);
/// Queued requests in the plain table. More would only push what runs off the screen.
const QUEUE_HEAD: usize = 100;

const EXAMPLES: &str = "\
CPU and MEMORY show what is used, then what is granted. Of a long queue, the plain table shows only the oldest 100 \
requests; with --state, -a, -q or --json nothing is left out.

Examples:
  wharf ps --watch
  wharf ps --state failed app-42
  wharf ps --apps -a -n 10
  wharf stop $(wharf ps -q --tag nightly)";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Ps {
    /// Only what is in this application
    #[arg(value_name = "APP", conflicts_with = "apps")]
    application: Option<Id>,
    /// Also what has ended
    #[arg(short, long)]
    all: bool,
    /// List applications
    #[arg(long)]
    apps: bool,
    /// Only what is in this state
    #[arg(long, conflicts_with = "all", ignore_case = true, value_parser = one_of!(Selection))]
    state: Option<Selection>,
    /// Only this class
    #[arg(long, ignore_case = true, value_parser = one_of!(Class))]
    class: Option<Class>,
    /// Only what has this name
    #[arg(long)]
    name: Option<Name>,
    /// Only what has this tag
    #[arg(long)]
    tag: Option<String>,
    /// Only this user's
    #[arg(long, value_name = "USER")]
    owner: Option<String>,
    /// Only the newest N
    #[arg(short = 'n', long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    last: Option<u32>,
    /// Keep the list up to date
    #[arg(short, long)]
    watch: bool,
    /// Print only ids
    #[arg(short, long, conflicts_with_all = ["json", "watch"])]
    quiet: bool,
    /// Print what the API returns, with all pages as one
    #[arg(long)]
    json: bool,
    /// List the applications on the YARN cluster that HADOOP_CONF_DIR describes
    #[arg(long, conflicts_with_all = ["application", "state", "class", "watch"])]
    yarn: bool,
    #[command(flatten)]
    hadoop: Hadoop,
}

impl Ps {
    pub fn execute(self) -> Result {
        self.hadoop.needs_flag(self.yarn)?;
        if self.yarn {
            return self.on_cluster();
        }
        let client = if self.watch { connect::patient_client() } else { connect::client() }?;
        let query = self.query(&client)?;
        loop {
            // A screen holds only so many rows, however many there are.
            let screen = terminal::size(io::stdout()).filter(|_| self.watch && !self.json);
            let most = self.last.or(screen.map(|size| size.rows.into())).map_or(usize::MAX, |most| most as usize);
            let table = if self.apps {
                self.applications(&client, &query, most)
            } else {
                self.allocations(&client, &query, most)
            }?;
            match (table, screen) {
                (Some(table), Some(size)) => {
                    let page = format!("{}\n\n{}", load(&client)?, table.render());
                    let lines = page.lines().take(usize::from(size.rows) - 1);
                    let frame: String = lines.map(|line| output::clip(line, size.columns - 1) + "\x1b[K\n").collect();
                    output::write(Stream::Stdout, format!("\x1b[H{frame}\x1b[J").as_bytes())?;
                }
                (Some(table), None) => table.print_clipped()?,
                (None, _) => {}
            }
            if !self.watch {
                return Ok(());
            }
            thread::sleep(REFRESH);
        }
    }

    fn on_cluster(&self) -> Result {
        let mut found = self.hadoop.cluster()?.applications(self.all)?;
        found.retain(|each| {
            // The ResourceManager keeps tags in lower case.
            self.tag.iter().all(|tag| each.tags.iter().any(|kept| kept.eq_ignore_ascii_case(tag)))
                && self.name.iter().all(|name| name.as_str() == each.name)
                && self.owner.iter().all(|owner| *owner == each.owner)
        });
        let newest = &found[self.last.map_or(0, |last| found.len().saturating_sub(last as usize))..];
        if self.quiet {
            return newest.iter().try_for_each(|each| output::line(each.id));
        }
        cluster::list_applications(newest, self.json)
    }

    fn query(&self, client: &Client) -> Result<ListQuery> {
        let application = match &self.application {
            Some(id) => match id.resolve(client)? {
                Target::Application(found) => found.parse().ok(),
                _ => return Err(id.not("an application")),
            },
            None => None,
        };
        Ok(ListQuery {
            state: self.state.unwrap_or(if self.all { Selection::All } else { Selection::Live }),
            application,
            name: self.name.clone(),
            owner: self.owner.clone(),
            tag: self.tag.clone(),
            class: self.class,
            order: if self.last.is_some() { Order::Newest } else { Order::Oldest },
            ..Default::default()
        })
    }

    /// The table to show, unless another form was asked for and has been printed.
    fn allocations(&self, client: &Client, query: &ListQuery, most: usize) -> Result<Option<Table>> {
        if self.json {
            let mut allocations = Vec::new();
            let (arrays, next) = each_allocation(client, query, most, |allocation| allocations.push(allocation))?;
            return output::json(&AllocationPage { allocations, arrays, next }).map(|()| None);
        }
        if self.quiet {
            let mut ids = String::new();
            let (arrays, _) = each_allocation(client, query, most, |each| ids += &format!("{}\n", each.id))?;
            ids.extend(arrays.iter().map(|array| format!("{}\n", array.application)));
            return output::write(Stream::Stdout, ids.as_bytes()).map(|()| None);
        }
        let mut table = Table::new(&["ID", "NAME", "OWNER", "CLASS", "STATE", "CPU", "MEMORY", "TIME", "COMMAND"]);
        let add = |allocation| add_allocation(&mut table, &allocation);
        let (arrays, left_out) = if self.state.is_none() && !self.all && most == usize::MAX {
            overview(client, query, add)?
        } else {
            (each_allocation(client, query, most, add)?.0, false)
        };
        for array in &arrays {
            table.row(&[
                &array.application,
                &or_dash(array.name.as_ref()),
                &array.owner,
                &array.class,
                &format!("{} queued", array.queued),
                &cpu(&array.resources),
                &memory(array.resources.memory_bytes),
                &"-",
                &command(&array.command),
            ]);
        }
        if !left_out {
            return Ok(Some(table));
        }
        table.print_clipped()?;
        output::note(format!(
            "only the oldest {QUEUE_HEAD} queued requests are shown, and the node's queue holds {}; \
             add --state live to list them all",
            client.node()?.queue.length
        ));
        Ok(None)
    }

    fn applications(&self, client: &Client, query: &ListQuery, most: usize) -> Result<Option<Table>> {
        let mut applications = Vec::new();
        let fetch = |query: &ListQuery| Ok(client.applications(query).map(|page| (page.applications, page.next))?);
        let next = pages(query, most, fetch, |application| applications.push(application))?;
        if self.json {
            return output::json(&ApplicationPage { applications, next }).map(|()| None);
        }
        if self.quiet {
            return applications.iter().try_for_each(|application| output::line(application.id)).map(|()| None);
        }
        let mut table = Table::new(&["ID", "NAME", "OWNER", "STATE", "TIME", "ALLOCATIONS"]);
        for each in &applications {
            let (name, time) = (or_dash(each.name.as_ref()), output::elapsed(each.submitted_at, each.ended_at));
            table.row(&[&each.id, &name, &each.owner, &each.state, &time, &tally(each.counts)]);
        }
        Ok(Some(table))
    }
}

/// Visits all that is granted and the head of the queue. Gives the arrays that wait, and whether more is queued.
fn overview(client: &Client, query: &ListQuery, each: impl FnMut(Allocation)) -> Result<(Vec<WaitingArray>, bool)> {
    // In this order, one that is granted meanwhile is found twice, and not missed.
    let head = client.allocations(&ListQuery { state: Selection::Queued, limit: Some(QUEUE_HEAD), ..query.clone() })?;
    let mut found: BTreeMap<_, _> = head.allocations.into_iter().map(|queued| (queued.number(), queued)).collect();
    let granted = ListQuery { state: Selection::Granted, ..query.clone() };
    each_allocation(client, &granted, usize::MAX, |granted| _ = found.insert(granted.number(), granted))?;
    found.into_values().for_each(each);
    Ok((head.arrays, head.next.is_some()))
}

/// Like [`pages`], and also gives the arrays that wait.
fn each_allocation(
    client: &Client,
    query: &ListQuery,
    most: usize,
    each: impl FnMut(Allocation),
) -> Result<(Vec<WaitingArray>, Option<u64>)> {
    let mut arrays = Vec::new();
    let fetch = |query: &ListQuery| {
        let mut page = client.allocations(query)?;
        arrays.append(&mut page.arrays);
        Ok((page.allocations, page.next))
    };
    pages(query, most, fetch, each).map(|next| (arrays, next))
}

/// Visits up to `most` rows, oldest first, and says where the next page would begin.
fn pages<T>(
    query: &ListQuery,
    mut most: usize,
    mut fetch: impl FnMut(&ListQuery) -> Result<(Vec<T>, Option<u64>)>,
    mut each: impl FnMut(T),
) -> Result<Option<u64>> {
    let (mut query, mut newest) = (query.clone(), Vec::new());
    loop {
        query.limit = Some(limits::PAGE.min(most));
        let (page, next) = fetch(&query)?;
        most = most.saturating_sub(page.len());
        match query.order {
            Order::Oldest => page.into_iter().for_each(&mut each),
            Order::Newest => newest.extend(page),
        }
        if next.is_none() || most == 0 {
            newest.into_iter().rev().for_each(each);
            return Ok(next);
        }
        query.after = next;
    }
}

fn add_allocation(table: &mut Table, allocation: &Allocation) {
    let Allocation { resources, containers, .. } = allocation;
    let only = containers.first().filter(|_| containers.len() == 1 && !allocation.reusable);
    let state = match (allocation.state, &allocation.outcome, only) {
        (AllocationState::Released, Some(outcome), _) => brief(outcome),
        (AllocationState::Active, _, Some(container)) if !container.command.is_empty() => container_state(container),
        (state, ..) => state.to_string(),
    };
    let (mut cores, mut bytes) = (cpu(resources), memory(resources.memory_bytes));
    if let Some(usage) = allocation.usage {
        cores = format!("{:.2} / {cores}", usage.cpu);
        bytes = format!("{} / {bytes}", Size(usage.memory_bytes).rounded());
    }
    let name = match (allocation.name.as_ref(), allocation.index) {
        (Some(name), Some(index)) => format!("{name}[{index}]"),
        (None, Some(index)) => format!("{}[{index}]", allocation.application),
        (name, None) => or_dash(name),
    };
    let time = output::elapsed(allocation.granted_at.unwrap_or(allocation.submitted_at), allocation.ended_at);
    let what = match only {
        Some(container) => command(&container.command),
        None if allocation.reusable => "(reusable)".into(),
        None => format!("({})", output::count(containers.len() as u64, "container")),
    };
    table.row(&[&allocation.id, &name, &allocation.owner, &allocation.class, &state, &cores, &bytes, &time, &what]);
    for container in containers.iter().filter(|each| only.is_none() && each.state != ContainerState::Finished) {
        let time = or_dash(container.started_at.map(|start| output::elapsed(start, None)));
        let (state, what) = (container_state(container), command(&container.command));
        table.row(&[&container.id, &"", &"", &"", &state, &"", &"", &time, &what]);
    }
}

/// The line above a watched list.
fn load(client: &Client) -> Result<String> {
    let node = client.node()?;
    let (first, second) = (node.guaranteed.used, node.opportunistic.used);
    Ok(output::escape(format!(
        "{}: CPU {:.2} used, {} granted of {}; memory {} used, {} granted of {}; {} queued",
        node.hostname,
        first.cpu + second.cpu,
        node.allocated.cpu,
        node.capacity.cpu,
        Size(first.memory_bytes + second.memory_bytes).rounded(),
        Size(node.allocated.memory_bytes).rounded(),
        Size(node.capacity.memory_bytes).rounded(),
        node.queue.length,
    )))
}

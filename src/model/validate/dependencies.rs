//! Names in a request, what each `after` refers to, and cycles among them.
//!
//! An allocation is a run of nodes: its grant, each of its containers, and itself as a whole.
//! The whole waits for the containers, and they wait for the grant.

use std::collections::HashMap;

use super::{Checked, Invalid, container_names};
use crate::model::{After, AllocationId, AllocationRequest, ContainerId, Name, ShownApplicationId};

/// How many steps of a cycle are named.
const NAMED_STEPS: usize = 20;

pub(super) fn well_formed(after: &After) -> Checked {
    let (first, second) = after.target.split_once('/').unwrap_or((&after.target, "main"));
    first.parse::<Name>().and(second.parse::<Name>()).map(drop).map_err(|why| Invalid::new(why.0))
}

pub(super) fn lone(request: &AllocationRequest) -> Checked {
    if request.after.is_empty() && matches!(&request.containers[..], [only] if only.after.is_empty()) {
        return Ok(());
    }
    Graph::new(std::slice::from_ref(request), false)?.check()
}

pub(super) fn job(requests: &[AllocationRequest]) -> Checked {
    Graph::new(requests, true)?.check()
}

struct Member<'a> {
    request: &'a AllocationRequest,
    /// The node of its grant.
    first: usize,
    names: Vec<Name>,
}

impl Member<'_> {
    fn whole(&self) -> usize {
        self.first + self.names.len() + 1
    }
}

#[derive(Clone, Copy)]
struct Edge {
    to: usize,
    /// Its place in `after`, if that is what made it.
    after: Option<usize>,
}

struct Graph<'a> {
    in_job: bool,
    members: Vec<Member<'a>>,
    allocations: HashMap<&'a str, usize>,
    /// Nodes, by member and name.
    containers: HashMap<(usize, Name), usize>,
}

impl<'a> Graph<'a> {
    fn new(requests: &'a [AllocationRequest], in_job: bool) -> Result<Self, Invalid> {
        let mut graph = Self { in_job, members: Vec::new(), allocations: HashMap::new(), containers: HashMap::new() };
        for (index, request) in requests.iter().enumerate() {
            let first = graph.members.last().map_or(0, |member| member.whole() + 1);
            graph.members.push(Member { request, first, names: container_names(&request.containers) });
            if let Some(name) = request.name.as_ref().filter(|_| in_job)
                && graph.allocations.insert(name.as_str(), index).is_some()
            {
                return Err(graph.at(first, Invalid::new(format!("two allocations are named `{name}`")).under("name")));
            }
            for (node, name) in (first + 1..).zip(&graph.members[index].names) {
                if graph.containers.insert((index, name.clone()), node).is_some() {
                    let unnamed = *name == Name::main() && request.containers[0].name.is_none();
                    let hint = if unnamed { ", as the first has no name of its own" } else { "" };
                    let why = Invalid::new(format!("two containers are named `{name}`{hint}"));
                    return Err(graph.at(node, why.under("name")));
                }
            }
        }
        Ok(graph)
    }

    /// The member that a node belongs to, and which of its containers it is.
    fn place(&self, node: usize) -> (usize, Option<usize>) {
        let index = self.members.partition_point(|member| member.first <= node) - 1;
        let member = &self.members[index];
        (index, (node - member.first).checked_sub(1).filter(|container| *container < member.names.len()))
    }

    fn at(&self, node: usize, mut invalid: Invalid) -> Invalid {
        let (member, container) = self.place(node);
        if let Some(container) = container {
            invalid = invalid.within("containers", container);
        }
        if self.in_job { invalid.within("allocations", member) } else { invalid }
    }

    fn label(&self, node: usize) -> String {
        let (index, container) = self.place(node);
        let member = &self.members[index];
        let allocation = member.request.name.as_ref().map_or_else(|| format!("allocations[{index}]"), Name::to_string);
        match container.map(|container| &member.names[container]) {
            Some(name) if self.in_job => format!("{allocation}/{name}"),
            Some(name) => name.to_string(),
            None => allocation,
        }
    }

    /// The node that `target` names, or none for the id of something outside the request.
    fn resolve(&self, target: &str, siblings: Option<usize>) -> Result<Option<usize>, Invalid> {
        let container = |member: usize, name: &str| self.containers.get(&(member, name.parse().ok()?)).copied();
        if let Some(node) = siblings.and_then(|member| container(member, target)) {
            return Ok(Some(node));
        }
        let (allocation, name) = target.split_once('/').map_or((target, None), |(first, second)| (first, Some(second)));
        let Some(&index) = self.allocations.get(allocation) else {
            let is_id = target.parse::<AllocationId>().is_ok()
                || target.parse::<ContainerId>().is_ok()
                || target.parse::<ShownApplicationId>().is_ok();
            let scope = if self.in_job { "job" } else { "request" };
            let why = format!("`{target}` is not a name in this {scope}, or an id such as 42, 42/main or app-7");
            return if is_id { Ok(None) } else { Err(Invalid::new(why)) };
        };
        let member = &self.members[index];
        let Some(name) = name else { return Ok(Some(member.whole())) };
        if member.request.array.is_some() || member.request.items.is_some() {
            return Err(Invalid::new(format!("`{allocation}` is an array: wait for all of it, with no `/{name}`")));
        }
        let unknown = || Invalid::new(format!("`{allocation}` has no container named `{name}`"));
        container(index, name).map(Some).ok_or_else(unknown)
    }

    fn edges(&self) -> Result<Vec<Vec<Edge>>, Invalid> {
        let mut edges: Vec<Vec<Edge>> = Vec::new();
        let implied = |to| Edge { to, after: None };
        let stated = |node: usize, after: &[After], siblings| {
            let each = after.iter().enumerate().filter_map(|(index, after)| {
                let to = self.resolve(&after.target, siblings).map_err(|why| self.at(node, why.within("after", index)));
                Some(to.transpose()?.map(|to| Edge { to, after: Some(index) }))
            });
            each.collect::<Result<Vec<Edge>, Invalid>>()
        };
        for (index, member) in self.members.iter().enumerate() {
            edges.push(stated(member.first, &member.request.after, None)?);
            for container in &member.request.containers {
                let mut own = stated(edges.len(), &container.after, Some(index))?;
                own.push(implied(member.first));
                edges.push(own);
            }
            edges.push((member.first..member.whole()).map(implied).collect());
        }
        Ok(edges)
    }

    /// A depth-first search on a stack of its own, so that a long chain can't overflow the thread's.
    fn check(&self) -> Checked {
        #[derive(Clone, Copy, PartialEq)]
        enum Mark {
            New,
            OnPath,
            Done,
        }
        let edges = self.edges()?;
        let mut marks = vec![Mark::New; edges.len()];
        // Each node on the path, with how many of its edges have been followed.
        let mut path: Vec<(usize, usize)> = Vec::new();
        for start in 0..edges.len() {
            path.extend((marks[start] == Mark::New).then_some((start, 0)));
            while let Some((node, followed)) = path.last_mut() {
                let Some(edge) = edges[*node].get(*followed) else {
                    marks[*node] = Mark::Done;
                    path.pop();
                    continue;
                };
                marks[*node] = Mark::OnPath;
                *followed += 1;
                match marks[edge.to] {
                    Mark::New => path.push((edge.to, 0)),
                    Mark::Done => {}
                    Mark::OnPath => {
                        let cycle = path.iter().skip_while(|(node, _)| *node != edge.to);
                        return Err(self.cycle(cycle.map(|&(node, followed)| (node, edges[node][followed - 1]))));
                    }
                }
            }
        }
        Ok(())
    }

    fn cycle(&self, steps: impl Iterator<Item = (usize, Edge)>) -> Invalid {
        let stated: Vec<_> = steps.filter_map(|(node, edge)| Some((node, edge.after?, edge.to))).collect();
        let mut labels: Vec<String> = Vec::new();
        for &(node, _, to) in stated.iter().take(NAMED_STEPS) {
            let from = self.label(node);
            if labels.last() != Some(&from) {
                labels.push(from);
            }
            labels.push(self.label(to));
        }
        let (node, index, _) = *stated.first().expect("implied edges alone make no cycle");
        if stated.len() > NAMED_STEPS {
            labels.push("...".into());
        }
        if labels.last() != labels.first() {
            labels.push(self.label(node));
        }
        let why = format!("these wait for each other, so none could start: {}", labels.join(" -> "));
        self.at(node, Invalid::new(why).within("after", index))
    }
}

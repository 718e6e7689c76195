//! Turning a request into members, and refusing what a cluster can't do. Pure.

use std::collections::HashMap;

use super::{
    ClusterError, Result,
    spec::{Awaited, Member},
};
use crate::{
    model::{
        After, AllocationRequest, ApplicationRequest, ArraySpec, Class, Cpu, Name, OnPreempt, Resources, Size, Text,
        records::{Dependency, with_files},
        validate,
    },
    yarn::proto::Resource,
};

/// What a task gets if it names no memory: YARN grants nothing without an amount.
const DEFAULT_MEMORY: Size = Size::mib(1 << 10);
/// The ResourceManager's own limits.
const TAGS: usize = 10;
const TAG_BYTES: usize = 100;

/// The members, and the items of them all.
pub fn members(request: &mut ApplicationRequest) -> Result<(Vec<Member>, Vec<Text>)> {
    validate::application(request)?;
    let refuse = |why: &str| Err(ClusterError::Refused(why.into()));
    if request.join {
        return refuse("--app and `join` can't be used with --yarn: each submission is an application of its own");
    }
    if request.allocations.is_empty() {
        return refuse("there is nothing to run");
    }
    let is_fit = |tag: &String| tag.len() <= TAG_BYTES && tag.bytes().all(|byte| (b' '..=b'~').contains(&byte));
    if request.tags.len() > TAGS || !request.tags.iter().all(is_fit) {
        return refuse(&format!(
            "YARN takes at most {TAGS} tags, each of up to {TAG_BYTES} printable ASCII characters"
        ));
    }
    let named = request.allocations.iter().enumerate().filter_map(|(index, each)| Some((each.name.clone()?, index)));
    let names: HashMap<Name, usize> = named.collect();
    let (mut members, mut items, several) = (Vec::<Member>::new(), Vec::new(), request.allocations.len() > 1);
    for (index, mut each) in std::mem::take(&mut request.allocations).into_iter().enumerate() {
        each.constraints = each.constraints.or(&request.constraints);
        each.files = with_files(&request.files, &each.files);
        let first = members.last().map_or(1, |member| member.tasks().end);
        let placed = |why| ClusterError::Refused(if several { format!("allocations[{index}]: {why}") } else { why });
        members.push(member(each, first, &names, &mut items).map_err(placed)?);
    }
    Ok((members, items))
}

fn member(
    mut request: AllocationRequest,
    first: u64,
    names: &HashMap<Name, usize>,
    items: &mut Vec<Text>,
) -> Result<Member, String> {
    if let Some((what, why)) = impossible(&request) {
        return Err(format!("{what} can't be used with --yarn: {why}"));
    }
    let own_names = validate::container_names(&request.containers);
    if let [only] = &mut request.containers[..] {
        request.after.append(&mut only.after);
    }
    for (container, name) in request.containers.iter_mut().zip(&own_names) {
        container.name = Some(name.clone());
        let is_sibling = |after: &&After| own_names.iter().any(|name| name.as_str() == after.target);
        if let Some(After { target, .. }) = container.after.iter().find(|after| !is_sibling(after)) {
            return Err(format!("with --yarn a container waits only for siblings: put `{target}` on its allocation"));
        }
    }
    let mut resources = request.resources.over(&Resources { cpu: Cpu::ONE, ..Resources::default() });
    if resources.memory_bytes == 0 {
        resources.memory_bytes = DEFAULT_MEMORY.0;
    }
    let counted = request.items.as_ref().map(|own| ArraySpec::counting(own.len() as u64, None));
    let first_item = counted.is_some().then_some(items.len() as u64);
    items.extend(request.items.into_iter().flatten());
    Ok(Member {
        first,
        name: request.name,
        at_once: request.at_once.or(request.array.as_ref().and_then(|array| array.at_once)),
        indices: request.array.or(counted),
        first_item,
        resources,
        long_lived: request.constraints.is_long_lived(),
        time_limit: request.time_limit,
        after: request.after.iter().map(|after| dependency(after, names)).collect::<Result<_, _>>()?,
        files: request.files,
        containers: request.containers,
    })
}

/// The first thing in a request that only a single node can do, and why.
fn impossible(request: &AllocationRequest) -> Option<(&'static str, &'static str)> {
    let any = |test: fn(&crate::model::ContainerRequest) -> bool| request.containers.iter().any(test);
    let uncounted = "the ResourceManager does not count them, so two tasks could be given the same one";
    let guaranteed = "the master asks for guaranteed grants, which --queue orders";
    let unreachable = "nothing but the master can reach a task";
    let counts = request.resources.named.values().any(|count| *count > 0);
    let checks = [
        (counts, "--gpu and --resource", uncounted),
        (request.cpu_cap, "--cpu-cap", "tasks share the CPU of their YARN container"),
        (request.class != Class::Guaranteed, "--opportunistic", guaranteed),
        (request.on_preempt != OnPreempt::Auto, "--on-preempt", "a preempted task is always run again"),
        (request.priority != 0, "--priority", guaranteed),
        (request.constraints.apart.is_some(), "--apart", "use --long-lived, which spreads work over hosts"),
        (request.queue_timeout.is_some(), "--queue-timeout", "the ResourceManager has no limit on waiting"),
        (request.leak_grace.is_some(), "--leak-grace", "each node sets it for YARN's work"),
        (request.lease.is_some() || any(|each| each.lease.is_some()), "--lease", unreachable),
        (request.reusable, "`reusable`", unreachable),
        (any(|each| each.command.is_empty()), "a container with no command", unreachable),
        (any(|each| each.stdin || each.attach.is_some()), "standard input", unreachable),
    ];
    checks.into_iter().find(|(given, ..)| *given).map(|(_, what, why)| (what, why))
}

fn dependency(after: &After, names: &HashMap<Name, usize>) -> Result<Dependency<Awaited>, String> {
    let (head, container) = after.target.split_once('/').unwrap_or((&after.target, ""));
    let target = match (head.parse().ok().and_then(|name| names.get(&name)), container.parse()) {
        (Some(index), Ok(name)) => Awaited::Container(*index, name),
        (Some(index), Err(_)) => Awaited::Member(*index),
        (None, _) => Awaited::Application(after.target.parse().map_err(|_| {
            format!(
                "`{}` is on one node: with --yarn, wait for a name in the job or an application_... id",
                after.target
            )
        })?),
    };
    Ok(Dependency { target, milestone: after.milestone, label: after.target.clone() })
}

/// Refuses a task that no grant could hold.
pub fn within(members: &[Member], maximum: Resource) -> Result {
    let most = super::manager::resources(maximum);
    let over = |member: &&Member| member.resources.exceeds(&most);
    let Some(Member { resources, .. }) = members.iter().find(over) else { return Ok(()) };
    Err(ClusterError::Refused(format!(
        "a task asks for {resources}, and the most that this cluster grants at once is {most}: \
         see yarn.scheduler.maximum-allocation-mb and -vcores, and the size of its nodes"
    )))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn admit(job: &str) -> Result<Vec<Member>> {
        members(&mut toml::from_str(job).unwrap()).map(|(members, _)| members)
    }

    #[test]
    fn tasks_are_numbered_through_and_inherit_from_the_job() {
        let job = "constraints = { long_lived = true }
            allocations = [
              { name = 'a', items = ['x', 'y'], containers = [{ command = ['true'] }] },
              { array = '5-7%2', constraints = { long_lived = false }, containers = [{ command = ['true'], after = ['a'] }] },
            ]";
        let [first, second] = &admit(job).unwrap()[..] else { panic!("two were given") };
        assert_eq!((first.tasks(), first.item(2), first.long_lived), (1..3, Some(1), true));
        assert_eq!(
            (second.tasks(), second.index(4), second.at_once, second.long_lived),
            (3..6, Some(6), Some(2), false)
        );
        assert_eq!((&second.after[0].target, second.resources.memory_bytes), (&Awaited::Member(0), 1 << 30));
    }

    #[test]
    fn what_only_one_node_can_do_is_refused_by_name() {
        let cases = [
            ("resources = { gpu = 1 }", "--gpu"),
            ("class = 'opportunistic'", "--opportunistic"),
            ("reusable = true", "`reusable`"),
            ("after = ['42']", "`42` is on one node"),
        ];
        for (setting, named) in cases {
            let job = format!("[[allocations]]\n{setting}\ncontainers = [{{ command = ['true'] }}]");
            let error = admit(&job).err().unwrap().to_string();
            assert!(error.contains(named), "{error}");
        }
    }
}

//! The rules for applications, allocations and containers.

use std::collections::HashSet;

use url::{Host, Url};

use super::{
    Checked, Invalid, at_most, dependencies, files,
    files::{PATH_BYTES, Taken},
    list, require,
};
use crate::model::{
    AllocationRequest, ApplicationRequest, Check, ContainerRequest, Environment, Name, ReplaceRequest, Restart,
    SequenceRequest, Size, Span, Text, limits,
};

/// Under a lower limit, a process is killed before it reaches `main`.
const LEAST_MEMORY: Size = Size::mib(1);

pub fn application(request: &ApplicationRequest) -> Checked {
    require(!request.join || request.name.is_some(), "join", "needs the application's `name`")?;
    tags(&request.tags)?;
    let shared = Taken::default().beside(&request.files)?;
    shared_files(request.files.len(), request.allocations.len())?;
    let mut total = 0;
    list("allocations", &request.allocations, limits::JOB_ALLOCATIONS, |member| {
        require(member.application.is_none(), "application", "can't be set inside an application")?;
        total += tasks(member)?;
        at_most(total, limits::ARRAY_TASKS as usize, "tasks in one application")?;
        any_allocation(member, &shared)
    })?;
    dependencies::job(&request.allocations)?;
    list("allocations", &request.allocations, limits::JOB_ALLOCATIONS, |member| {
        let why = "there are none, so it would hold its resources for ever: add one, or make it `reusable`";
        require(member.reusable || !member.containers.is_empty(), "containers", why)
    })
}

/// For an application with this many files, and a request that brings it this many members.
pub fn shared_files(files: usize, members: usize) -> Checked {
    let things = format!("copies of the application's files ({files} for each of {members} allocations)");
    at_most(files.saturating_mul(members), limits::SHARED_FILES, &things).map_err(|invalid| invalid.under("files"))
}

/// Checks a request that stands alone, outside an [`ApplicationRequest`].
pub fn allocation(request: &AllocationRequest) -> Checked {
    let alone = "is for the allocations of an application: send it to /v1/applications";
    require(request.array.is_none(), "array", alone)?;
    require(request.items.is_none(), "items", alone)?;
    require(request.at_once.is_none(), "at_once", alone)?;
    any_allocation(request, &Taken::default())?;
    dependencies::lone(request)
}

/// Checks a container by itself. What its `after` names depends on the allocation that it joins.
pub fn container(request: &ContainerRequest) -> Checked {
    files(&request.files)?;
    list("after", &request.after, limits::DEPENDENCIES, dependencies::well_formed)?;
    positive("time_limit", request.time_limit)?;
    positive("lease", request.lease)?;
    if request.command.is_empty() {
        return process_less(request);
    }
    command(&request.command)?;
    environment(&request.env)?;
    if let Some(cwd) = &request.cwd {
        text(cwd, PATH_BYTES).map_err(|invalid| invalid.under("cwd"))?;
        require(cwd.as_path().is_absolute(), "cwd", "must be an absolute path")?;
    }
    memory(request.memory)?;
    request.item.iter().try_for_each(|given| item(given).map_err(|invalid| invalid.under("item")))?;
    require(request.umask.is_none_or(|mask| mask <= 0o777), "umask", "must be from 0 to 0o777")?;
    for (name, (soft, hard)) in &request.rlimits {
        let ordered = soft.unwrap_or(u64::MAX) <= hard.unwrap_or(u64::MAX);
        require(ordered, name.as_str(), "the soft limit is above the hard one").map_err(|why| why.under("rlimits"))?;
    }
    restarts(request)?;
    for (field, given) in [("readiness", &request.readiness), ("liveness", &request.liveness)] {
        given.iter().try_for_each(check).map_err(|invalid| invalid.under(field))?;
    }
    Ok(())
}

pub fn sequence(request: &SequenceRequest) -> Checked {
    container(&request.container).map_err(|invalid| invalid.under("container"))?;
    require(!request.container.command.is_empty(), "container", "needs a `command`")?;
    require(!request.tasks.is_empty(), "tasks", "is empty, so there is nothing to run")?;
    list("tasks", &request.tasks, limits::SEQUENCE, |task| task.item.iter().try_for_each(item))
}

pub fn replacement(request: &ReplaceRequest) -> Checked {
    command(&request.command)?;
    environment(&request.env)?;
    files(&request.files)
}

/// The name of each container of a new allocation. Without one of its own, the first is `main` and
/// the others are `c1`, `c2` and so on, passing over the names that were given.
pub fn container_names(containers: &[ContainerRequest]) -> Vec<Name> {
    let given: HashSet<&Name> = containers.iter().filter_map(|container| container.name.as_ref()).collect();
    let mut generated = (1..).map(Name::numbered).filter(|name| !given.contains(name));
    let name = |(index, container): (usize, &ContainerRequest)| match &container.name {
        Some(name) => Some(name.clone()),
        None if index == 0 => Some(Name::main()),
        None => generated.next(),
    };
    containers.iter().enumerate().filter_map(name).collect()
}

/// How many allocations a member of an application stands for.
fn tasks(request: &AllocationRequest) -> Result<usize, Invalid> {
    let count = match (&request.array, &request.items) {
        (None, None) => return require(request.at_once.is_none(), "at_once", "needs `array` or `items`").map(|()| 1),
        (Some(_), Some(_)) => return Err(Invalid::new("can't be given together with `array`").under("items")),
        (Some(array), None) => {
            let agreed = array.at_once.zip(request.at_once).is_none_or(|(one, other)| one == other);
            require(agreed, "at_once", "differs from the number after `%` in `array`")?;
            array.count() as usize
        }
        (None, Some(items)) => {
            require(!items.is_empty(), "items", "is empty, so there is nothing to run")?;
            list("items", items, limits::ARRAY_TASKS as usize, item)?;
            items.len()
        }
    };
    require(request.at_once != Some(0), "at_once", "must be 1 or more")?;
    list("containers", &request.containers, limits::LIVE_CONTAINERS, |container| {
        require(container.attach.is_none(), "attach", "can't be shared by the tasks of an array")
    })?;
    Ok(count)
}

fn any_allocation(request: &AllocationRequest, shared: &Taken) -> Checked {
    tags(&request.tags)?;
    if request.priority.unsigned_abs() > limits::PRIORITY.unsigned_abs() {
        return Err(Invalid::new(format!("must be from -{0} to {0}", limits::PRIORITY)).under("priority"));
    }
    positive("time_limit", request.time_limit)?;
    positive("lease", request.lease)?;
    positive("leak_grace", request.leak_grace)?;
    shared.beside(&request.files)?;
    list("after", &request.after, limits::DEPENDENCIES, dependencies::well_formed)?;
    list("containers", &request.containers, limits::LIVE_CONTAINERS, container)?;

    let runs = request.reusable || request.containers.iter().any(|container| !container.command.is_empty());
    if runs {
        resources(&request.resources)?;
    }
    let no_cpu = request.resources.cpu.is_some_and(|cpu| cpu.0 == 0);
    require(!(request.cpu_cap && no_cpu), "cpu_cap", "a ceiling of 0 CPUs would let nothing run")
}

/// For an allocation that has, or may get, a process.
pub fn resources(request: &crate::model::ResourceRequest) -> Checked {
    memory(request.memory).map_err(|invalid| invalid.under("resources"))
}

fn memory(limit: Option<Size>) -> Checked {
    let Some(memory) = limit.filter(|size| size.0 > 0 && *size < LEAST_MEMORY) else { return Ok(()) };
    Err(Invalid::new(format!("{memory} is too little to run anything; the least is {LEAST_MEMORY}")).under("memory"))
}

/// Refuses what would be silently ignored, since it most often means that `command` was forgotten.
fn process_less(request: &ContainerRequest) -> Checked {
    let settings = [
        ("env", !request.env.is_empty()),
        ("cwd", request.cwd.is_some()),
        ("scratch", request.scratch),
        ("memory", request.memory.is_some()),
        ("index", request.index.is_some()),
        ("item", request.item.is_some()),
        ("umask", request.umask.is_some()),
        ("rlimits", !request.rlimits.is_empty()),
        ("restart", request.restart != Restart::Never),
        ("restart_on", !request.restart_on.is_empty()),
        ("restart_limit", request.restart_limit.is_some()),
        ("restart_backoff", request.restart_backoff.is_some()),
        ("restart_backoff_max", request.restart_backoff_max.is_some()),
        ("restart_window", request.restart_window.is_some()),
        ("readiness", request.readiness.is_some()),
        ("liveness", request.liveness.is_some()),
        ("stdin", request.stdin),
        ("terminal", request.terminal.is_some()),
    ];
    let why = "needs a process, and this container has no `command`";
    settings.into_iter().try_for_each(|(field, given)| require(!given, field, why))
}

fn restarts(request: &ContainerRequest) -> Checked {
    if request.restart == Restart::Never {
        let why = "needs `restart` to be `on-failure` or `always`";
        require(request.restart_limit.is_none(), "restart_limit", why)?;
        require(request.restart_backoff.is_none(), "restart_backoff", why)?;
        require(request.restart_backoff_max.is_none(), "restart_backoff_max", why)?;
        require(request.restart_window.is_none(), "restart_window", why)?;
    } else {
        require(request.attach.is_none(), "restart", "an attached container ends with its client, and can't restart")?;
    }
    let listed = request.restart_on.is_empty() || request.restart == Restart::OnFailure;
    require(listed, "restart_on", "needs `restart` to be `on-failure`")?;
    list("restart_on", &request.restart_on, 255, |code| match code {
        1..=255 => Ok(()),
        _ => Err(Invalid::new("a failure's exit code is from 1 to 255")),
    })?;
    // Zero never doubles to anything, and a window of zero would reset the limit at every attempt.
    positive("restart_backoff", request.restart_backoff)?;
    positive("restart_window", request.restart_window)
}

fn check(check: &Check) -> Checked {
    let kinds = [!check.command.is_empty(), check.tcp.is_some(), check.http.is_some()];
    if kinds.into_iter().filter(|given| *given).count() != 1 {
        return Err(Invalid::new("give exactly one of `command`, `tcp` and `http`"));
    }
    command(&check.command)?;
    require(check.tcp != Some(0), "tcp", "must be a port from 1 to 65535")?;
    let why = "must be an http:// URL on loopback, such as http://127.0.0.1:8080/health";
    require(check.http.as_deref().is_none_or(is_loopback), "http", why)?;
    require(check.failures != Some(0), "failures", "must be 1 or more")?;
    positive("interval", check.interval)?;
    positive("timeout", check.timeout)
}

fn is_loopback(url: &str) -> bool {
    Url::parse(url).is_ok_and(|url| {
        url.scheme() == "http"
            && url.host().is_some_and(|host| match host {
                Host::Domain(name) => name == "localhost",
                Host::Ipv4(address) => address.is_loopback(),
                Host::Ipv6(address) => address.is_loopback(),
            })
    })
}

fn command(words: &[Text]) -> Checked {
    require(words.first().is_none_or(|program| !program.0.is_empty()), "command", "the program's name is empty")?;
    list("command", words, usize::MAX, |word| text(word, limits::ARGUMENT_BYTES))
}

fn environment(variables: &Environment) -> Checked {
    for (name, value) in variables {
        // Whatever follows `=` is a misplaced value, so it is left out of the path.
        let shown = || name.split(['=', '\0']).next().unwrap_or_default();
        if name.is_empty() || name.contains(['=', '\0']) {
            return Err(Invalid::new("a variable's name can't be empty, or hold `=` or NUL")
                .under(shown())
                .under("env"));
        }
        at_most(name.len() + 1, limits::ARGUMENT_BYTES, "bytes in a name").map_err(|invalid| invalid.under("env"))?;
        text(value, limits::ARGUMENT_BYTES - name.len() - 1).map_err(|invalid| invalid.under(name).under("env"))?;
    }
    Ok(())
}

fn tags(tags: &[String]) -> Checked {
    list("tags", tags, limits::TAGS, |tag| {
        at_most(tag.len(), limits::TAG_BYTES, "bytes")?;
        if tag.is_empty() || tag.contains('\0') { Err(Invalid::new("can't be empty or hold NUL")) } else { Ok(()) }
    })
}

fn item(item: &Text) -> Checked {
    text(item, limits::ARGUMENT_BYTES - "WHARF_ITEM=".len())
}

fn text(text: &Text, limit: usize) -> Checked {
    at_most(text.0.len(), limit, "bytes")?;
    if text.0.contains(&0) { Err(Invalid::new("holds a NUL byte, which Linux can't pass on")) } else { Ok(()) }
}

fn positive(field: &str, span: Option<Span>) -> Checked {
    require(span.is_none_or(|span| !span.0.is_zero()), field, "must be longer than zero; leave it out for the default")
}

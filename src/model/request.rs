//! What callers send. Job files are an [`ApplicationRequest`] in TOML.

use std::{collections::BTreeMap, fmt, path::PathBuf, str::FromStr};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{
    ArraySpec, Class, Constraints, Environment, Name, OnPreempt, ParseError, ResourceRequest, Size, Span, Text, Ticket,
    is_default, text_form, words,
};

/// A struct whose fields are all optional, are left out when unset, and admit no others.
macro_rules! request {
    ($(#[$meta:meta])* $name:ident { $($(#[$each:meta])* $field:ident: $kind:ty,)+ }) => {
        $(#[$meta])*
        #[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
        #[serde(default, deny_unknown_fields)]
        pub struct $name {
            $($(#[$each])* #[serde(skip_serializing_if = "is_default")] pub $field: $kind,)+
        }
    };
}

request! {
    /// A group of allocations. With none, it stays open for requests that name it until it is stopped.
    ApplicationRequest {
        name: Option<Name>,
        /// Add to the caller's live application of this name, or else open one that stays open.
        join: bool,
        tags: Vec<String>,
        /// Defaults for every allocation in it.
        constraints: Constraints,
        /// Placed for every allocation in it, and kept until the application ends.
        files: Vec<FileSpec>,
        allocations: Vec<AllocationRequest>,
    }
}

request! {
    AllocationRequest {
        /// For display, and for `after` within a job.
        name: Option<Name>,
        /// The id of an application to join, or a name, which opens one if none is live.
        application: Option<Name>,
        resources: ResourceRequest,
        /// Make `cpu` a ceiling and not only a weight.
        cpu_cap: bool,
        class: Class,
        on_preempt: OnPreempt,
        /// Outlive its containers, until it is released or its lease expires.
        reusable: bool,
        constraints: Constraints,
        tags: Vec<String>,
        /// Higher goes first. Only an administrator may go above 0.
        priority: i32,
        /// How long it is likely to run: a hint for estimates and backfill.
        expect: Option<Span>,
        /// Ends it this long after it is granted.
        time_limit: Option<Span>,
        queue_timeout: Option<Span>,
        /// Ends it unless it is renewed this often.
        lease: Option<Span>,
        /// How long its processes outlive an absent daemon, up to the node's `max_leak_grace`.
        leak_grace: Option<Span>,
        after: Vec<After>,
        files: Vec<FileSpec>,
        containers: Vec<ContainerRequest>,
        /// In an application: one such allocation per index, which it gets as `WHARF_INDEX`.
        array: Option<ArraySpec>,
        /// In an application: one such allocation per item, which it gets as `WHARF_ITEM`.
        items: Option<Vec<Text>>,
        /// How many tasks of `array` or `items` may hold resources at once.
        at_once: Option<u32>,
    }
}

request! {
    ContainerRequest {
        name: Option<Name>,
        /// The program and its arguments, with no shell. Empty makes the container process-less.
        command: Vec<Text>,
        /// The whole environment. `PATH`, `HOME`, `USER` and `LOGNAME` are added where missing.
        #[schema(value_type = BTreeMap<String, Text>)]
        env: Environment,
        /// An absolute path. Without one, or with files named, it starts in a private directory.
        cwd: Option<Text>,
        /// Without `cwd`, start in a directory that holds only its own files, and is removed when it has finished.
        scratch: bool,
        /// A limit of its own within its allocation's, so that its overrun kills no sibling.
        memory: Option<Size>,
        /// For an engine that runs its own array in one allocation: it gets these as `WHARF_INDEX` and `WHARF_ITEM`.
        index: Option<u64>,
        item: Option<Text>,
        /// 0o022 by default.
        umask: Option<u32>,
        /// Soft and hard limits by name, such as `nofile`. Null is no limit.
        #[schema(value_type = BTreeMap<String, Vec<Option<u64>>>)]
        rlimits: Rlimits,
        files: Vec<FileSpec>,
        after: Vec<After>,
        /// Ends each attempt after this long.
        time_limit: Option<Span>,
        /// The time from TERM to KILL.
        stop_grace: Option<Span>,
        restart: Restart,
        /// With `on-failure`, restart for these exit codes only. Signal N counts as 128+N.
        restart_on: Vec<i32>,
        /// Give up after this many restarts in a row: 10 for `on-failure`, no limit for `always`.
        restart_limit: Option<u32>,
        /// The first wait before a restart, 1 s by default. It doubles up to `restart_backoff_max`.
        restart_backoff: Option<Span>,
        /// The longest wait before a restart: a minute by default, and never less than the first.
        restart_backoff_max: Option<Span>,
        /// An attempt that lasts this long, a minute by default, resets the backoff and the limit.
        restart_window: Option<Span>,
        /// The container is ready once this passes. Without one it is ready when it runs.
        readiness: Option<Check>,
        /// Once the container is ready, failing this stops the attempt as failed.
        liveness: Option<Check>,
        /// Use the descriptors sent to `attach.sock` under this ticket, and end with that connection.
        attach: Option<Ticket>,
        /// Keep standard input open for `POST .../stdin`.
        stdin: bool,
        /// Give it a terminal of this size. Its output is all logged as stdout.
        terminal: Option<TerminalSize>,
        /// Ends the container unless `POST .../renew` on it comes this often.
        lease: Option<Span>,
    }
}

/// Containers that differ only in name, index and item, to be run one after another.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SequenceRequest {
    pub container: ContainerRequest,
    pub tasks: Vec<SequenceTask>,
    pub timeout: Span,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SequenceTask {
    pub name: Name,
    #[serde(default, skip_serializing_if = "is_default")]
    pub index: Option<u64>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub item: Option<Text>,
}

pub type Rlimits = BTreeMap<Rlimit, (Option<u64>, Option<u64>)>;

words! {
    Rlimit {
        As = "as", Core = "core", Cpu = "cpu", Data = "data", Fsize = "fsize", Locks = "locks",
        Memlock = "memlock", Msgqueue = "msgqueue", Nice = "nice", Nofile = "nofile", Nproc = "nproc", Rss = "rss",
        Rtprio = "rtprio", Rttime = "rttime", Sigpending = "sigpending", Stack = "stack",
    }
}

words! {
    #[derive(Default)]
    Restart {
        #[default]
        Never = "never",
        OnFailure = "on-failure",
        Always = "always",
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct TerminalSize {
    pub rows: u16,
    pub columns: u16,
}

request! {
    /// A check of a running container. Give one of `command`, `tcp` and `http`.
    Check {
        /// Runs beside the container, in its directory and environment. Exit 0 passes.
        command: Vec<Text>,
        /// A port on loopback that must accept a connection.
        tcp: Option<u16>,
        /// An `http://` URL on loopback that must answer 2xx or 3xx.
        http: Option<String>,
        /// 10 s by default. Readiness is tried sooner at first.
        interval: Option<Span>,
        /// 5 s by default.
        timeout: Option<Span>,
        /// Failures in a row that fail a liveness check: 3 by default.
        failures: Option<u32>,
    }
}

words! {
    /// Who shares one fetched copy of a file, and so when that copy is dropped.
    FileScope {
        Container = "container",
        Allocation = "allocation",
        Application = "application",
        User = "user",
        Node = "node",
    }
}

/// A file to put in the work directory before a container starts.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct FileSpec {
    /// An absolute path of a file or directory, or an `http(s)` or `hdfs` URL.
    pub source: String,
    /// Its path in the work directory: by default the last part of the source.
    #[serde(default, skip_serializing_if = "is_default")]
    pub name: Option<String>,
    /// Unpack it into a directory of that name.
    #[serde(default, skip_serializing_if = "is_default")]
    pub archive: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub sha256: Option<String>,
    /// `user` by default.
    #[serde(default, skip_serializing_if = "is_default")]
    pub scope: Option<FileScope>,
    /// Only YARN's launches have these; a request may not.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schema(ignore)]
    pub yarn: Option<Box<YarnRules>>,
}

/// What YARN asks of a file beyond a [`FileSpec`].
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct YarnRules {
    /// Whose rights it is read with on HDFS. With none, everyone must be able to read it.
    pub user: Option<String>,
    /// The modification time that the source must have.
    pub modified_ms: i64,
    /// Unpack only the files that match, and keep the jar beside them.
    pub pattern: Option<String>,
    /// Its one copy, at `APPLICATION/CACHE/SLOT/NAME`. The work directory gets a link to it.
    #[schema(value_type = String)]
    pub copy: PathBuf,
    /// A slot that other applications use too. The application's own is then a link to it.
    #[schema(value_type = Option<String>)]
    pub shared: Option<PathBuf>,
}

words! {
    /// What a dependency must reach.
    Milestone {
        Succeeded = "succeeded",
        Ended = "ended",
        Ready = "ready",
    }
}

/// `TARGET`, `TARGET:ended` or `TARGET:ready`. The target is an id or, in a job, a name.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct After {
    pub target: String,
    pub milestone: Milestone,
}

impl fmt::Display for After {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}:{}", self.target, self.milestone)
    }
}

impl FromStr for After {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let (target, milestone) = text.split_once(':').unwrap_or((text, "succeeded"));
        Ok(Self { target: target.trim().into(), milestone: milestone.parse()? })
    }
}

text_form!(After, "an id or a name, and optionally :succeeded, :ended or :ready", "42:ready");

request! {
    /// Changes a live allocation. What is left out stays as it is.
    ResizeRequest {
        resources: ResourceRequest,
        class: Option<Class>,
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SignalRequest {
    /// A name such as `HUP` or `SIGHUP`, or a number in a string.
    pub signal: String,
}

request! {
    RenewRequest {
        /// A new length for the lease.
        lease: Option<Span>,
    }
}

request! {
    /// Adds files to a live allocation, replacing any of the same name in one step.
    LocalizeRequest {
        files: Vec<FileSpec>,
    }
}

request! {
    /// Restarts a container in place with these changes. Until they are committed, a failure rolls them back.
    ReplaceRequest {
        /// Empty keeps the command.
        command: Vec<Text>,
        /// Set over the present environment.
        #[schema(value_type = BTreeMap<String, Text>)]
        env: Environment,
        /// Take the place of the container's files of the same names.
        files: Vec<FileSpec>,
        /// Commit as soon as the new attempt is ready.
        commit: bool,
    }
}

request! {
    DrainRequest {
        /// Stops whatever still runs after this long.
        deadline: Option<Span>,
    }
}

request! {
    /// With live work, one of the two is needed.
    ShutdownRequest {
        stop_all: bool,
        /// Keep work running for as long as the daemon is away.
        hold: bool,
    }
}

words! {
    Fault {
        Panic = "panic",
        /// The actor stops handling messages.
        Hang = "hang",
        Stop = "stop",
        /// The actor's whole thread never returns.
        Block = "block",
        /// Store writes fail until `heal`.
        FailWrites = "fail_writes",
        /// Each sync of the store takes `delay` longer, until `heal`.
        SlowWrites = "slow_writes",
        Heal = "heal",
        /// The container actor records its running container as finished.
        Finished = "finished",
        /// The daemon is killed when it next reaches `step`.
        Crash = "crash",
    }
}

words! {
    /// Points in a launch and a stop where a `crash` fault can strike.
    Step {
        Admitted = "admitted",
        Granted = "granted",
        StartSent = "start_sent",
        Started = "started",
        StopRecorded = "stop_recorded",
        StopSent = "stop_sent",
        Exited = "exited",
        Freed = "freed",
        Committed = "committed",
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct FaultRequest {
    pub fault: Fault,
    /// A name from `GET /v1/actors`, for the faults that strike an actor.
    #[serde(default, skip_serializing_if = "is_default")]
    pub actor: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub delay: Option<Span>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub step: Option<Step>,
}

words! {
    /// What `?wait=` waits for. Each is also answered by any later state.
    Until {
        /// An allocation is granted; a container has started.
        Active = "active",
        Ready = "ready",
        /// It is being stopped or taken away.
        Releasing = "releasing",
        Finished = "finished",
    }
}

words! {
    Stream {
        Stdout = "stdout",
        Stderr = "stderr",
    }
}

words! {
    /// Which allocations or applications a list holds.
    #[derive(Default)]
    Selection {
        /// All that have not ended.
        #[default]
        Live = "live",
        All = "all",
        Queued = "queued",
        /// Holding resources: active, paused or releasing.
        Granted = "granted",
        Active = "active",
        Paused = "paused",
        Releasing = "releasing",
        Released = "released",
        /// Ended with anything but success.
        Failed = "failed",
    }
}

words! {
    #[derive(Default)]
    Order {
        #[default]
        Oldest = "oldest",
        Newest = "newest",
    }
}

request! {
    /// The query of `GET /v1/allocations` and `GET /v1/applications`.
    #[derive(utoipa::IntoParams)]
    #[into_params(parameter_in = Query)]
    ListQuery {
        state: Selection,
        /// An id or a name.
        application: Option<Name>,
        name: Option<Name>,
        owner: Option<String>,
        tag: Option<String>,
        class: Option<Class>,
        order: Order,
        /// The `next` of the page before.
        after: Option<u64>,
        /// 100 by default, and 1,000 at most.
        limit: Option<usize>,
    }
}

request! {
    /// The query of the `logs` calls.
    #[derive(utoipa::IntoParams)]
    #[into_params(parameter_in = Query)]
    LogQuery {
        /// One stream as raw bytes. The default for a container is `stdout`.
        stream: Option<Stream>,
        /// Counts every byte that the stream ever held, across rotations and attempts.
        offset: Option<u64>,
        /// Keep the reply open until the container has finished.
        follow: bool,
        /// Begin this many lines before the end.
        tail: Option<u64>,
        since: Option<super::Timestamp>,
        /// Put the time before each line.
        timestamps: bool,
        /// Only this attempt; the first is 1.
        attempt: Option<u32>,
        /// In a merged view, put the container's id before each line.
        prefix: bool,
        /// In a merged view, answer with one `LogPiece` in JSON per line.
        json: bool,
    }
}

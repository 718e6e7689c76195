//! An allocation's record, in YARN's terms.

use std::io::{self, Read, Seek, SeekFrom};

use super::{
    Manager,
    roster::{End, Tracked},
};
use crate::{
    actors::board::State,
    model::{
        Name, Outcome, Reason,
        records::{AllocationPhase, ContainerPhase, Ending, Entry, Stop, Then},
    },
    yarn::{
        ids::ContainerId,
        proto::{ContainerState, ContainerStatus, ContainerSubState, RecoveredContainer, exit},
    },
};

/// Who stops a container. The name is stored with the allocation, and decides the exit status.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stopper {
    Master,
    ResourceManager,
    ApplicationEnd,
    QueueLimit,
    MemoryLimit,
    /// The node can't keep it, through no fault of the work.
    Node,
}

const STOPPERS: [(Stopper, &str, i32); 6] = [
    (Stopper::Master, "its ApplicationMaster", exit::BY_MASTER),
    (Stopper::ResourceManager, "the ResourceManager", exit::BY_RESOURCE_MANAGER),
    (Stopper::ApplicationEnd, "the end of its application", exit::APPLICATION_FINISHED),
    (Stopper::QueueLimit, "the queue's limit", exit::BY_NODE_SCHEDULER),
    (Stopper::MemoryLimit, "its memory limit", exit::OVER_MEMORY),
    (Stopper::Node, "the node", exit::ABORTED),
];

impl Stopper {
    pub fn ending(self, why: Option<&str>) -> Ending {
        let (_, name, _) = STOPPERS[self as usize];
        let message = format!("stopped by {name}{}", why.map(|why| format!(": {why}")).unwrap_or_default());
        let ending = if self == Self::Master { Ending::given } else { Ending::taken };
        ending(Reason::Stopped, message).by(name)
    }
}

/// `by_owner` is for the holder of the allocation's token, who acts for its master. A process that has its own
/// container stopped, as a master does to move, is aborted.
fn exit_status(outcome: &Outcome, stopped_by: Option<&str>, by_owner: bool) -> i32 {
    match outcome.reason {
        Reason::Exited | Reason::Signaled => outcome.status().into(),
        Reason::Oom => exit::OVER_MEMORY,
        Reason::FailedToStart => exit::UNSET,
        Reason::Preempted if stopped_by.is_none() => exit::BY_NODE_SCHEDULER,
        Reason::Stopped if by_owner => exit::BY_MASTER,
        // What an operator or the machine did costs the application no attempt.
        _ => {
            STOPPERS.iter().find(|(_, name, _)| stopped_by == Some(name)).map_or(exit::ABORTED, |(.., status)| *status)
        }
    }
}

/// How a released allocation ended.
pub fn end_of(entry: &Entry) -> Option<End> {
    let (record, outcome) = (&entry.allocation, entry.allocation.outcome()?);
    let stopped_by = record.stopped_by.as_deref();
    let status = exit_status(outcome, stopped_by, record.spec.reusable && stopped_by == Some(&record.spec.owner.name));
    Some(End::new(status, if status == 0 { "" } else { &outcome.message }))
}

pub fn sub_state(entry: Option<&Entry>) -> ContainerSubState {
    let Some(entry) = entry else { return ContainerSubState::Completing };
    let main = entry.container(&Name::main()).map(|main| &main.phase);
    match (&entry.allocation.phase, main) {
        (AllocationPhase::Queued, _) => ContainerSubState::Scheduled,
        (AllocationPhase::Released(_), _) => ContainerSubState::Completing,
        (AllocationPhase::Paused { .. }, _) => ContainerSubState::Paused,
        _ if !entry.allocation.prepared => ContainerSubState::Scheduled,
        _ if entry.allocation.spec.reusable => ContainerSubState::Running,
        (_, Some(ContainerPhase::Finished(_))) => ContainerSubState::Completing,
        (
            _,
            Some(
                ContainerPhase::Running { .. } | ContainerPhase::Stopping { stop: Stop { then: Then::Finish, .. }, .. },
            ),
        ) => ContainerSubState::Running,
        _ => ContainerSubState::Scheduled,
    }
}

impl Tracked {
    /// Queued and localizing containers are `Running` too: the ResourceManager reads any other state as an end.
    pub fn status(&self, state: &State) -> ContainerStatus {
        let grant = &self.note.grant;
        let (container_state, sub_state) = match self.end {
            Some(_) => (ContainerState::Complete, ContainerSubState::Done),
            None => (ContainerState::Running, sub_state(state.entry(self.allocation))),
        };
        let end = self.end.clone().unwrap_or_else(|| End::new(exit::UNSET, ""));
        ContainerStatus {
            id: grant.id,
            state: container_state.into(),
            diagnostics: end.diagnostics,
            exit_status: end.status,
            resource: grant.resource,
            execution_type: grant.execution_type,
            attributes: Vec::new(),
            sub_state: Some(sub_state.into()),
        }
    }

    pub fn recovered(&self, state: &State) -> RecoveredContainer {
        let (status, grant) = (self.status(state), &self.note.grant);
        RecoveredContainer {
            id: status.id,
            state: status.state,
            resource: status.resource,
            priority: grant.priority,
            diagnostics: status.diagnostics,
            exit_status: status.exit_status,
            created_ms: grant.created_ms,
            label: grant.label.clone(),
            version: grant.version,
            execution_type: grant.execution_type,
            request_id: grant.request_id,
            tags: grant.tags.clone(),
        }
    }
}

impl Manager {
    /// The ends of `prelaunch.err` and of the newest log with `stderr` in its name. It blocks.
    pub(super) fn error_tails(&self, id: ContainerId) -> io::Result<String> {
        let (dirs, most) = (self.data.dirs(), self.settings.stderr_tail);
        let mut files = dirs.log_files(id)?;
        files.retain(|_, file| file.st_size > 0);
        let errors = files.iter().filter(|(name, _)| name.to_string_lossy().to_lowercase().contains("stderr"));
        let newest = errors.max_by_key(|(_, file)| (file.st_mtime, file.st_mtime_nsec));
        let mut text = String::new();
        for (name, file) in files.get_key_value(std::ffi::OsStr::new("prelaunch.err")).into_iter().chain(newest) {
            let (mut log, mut tail) = (dirs.open_log(id, name)?, Vec::new());
            log.seek(SeekFrom::Start((file.st_size as u64).saturating_sub(most)))?;
            log.take(most).read_to_end(&mut tail)?;
            text += &format!("\nThe end of {}:\n{}", name.display(), String::from_utf8_lossy(&tail).trim_end());
        }
        Ok(text)
    }
}

/// The reason, and as much of the end of the tails as fits in `most` bytes with it.
pub fn diagnostics(reason: &str, tails: &str, most: usize) -> String {
    let reason = &reason[..reason.floor_char_boundary(most)];
    let from = tails.len().saturating_sub(most - reason.len());
    format!("{reason}{}", &tails[tails.ceil_char_boundary(from)..])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_stopper_has_its_own_status_unless_the_process_ended_first() {
        for (stopper, _, status) in STOPPERS {
            let ending = stopper.ending(None);
            assert_eq!(exit_status(&ending.cause.into(), ending.by.as_deref(), false), status);
            assert_eq!(exit_status(&Outcome::exited(3), ending.by.as_deref(), false), 3);
        }
    }

    #[test]
    fn what_an_operator_or_the_machine_did_is_an_abort() {
        let of = |reason, by| exit_status(&Outcome::without_status(reason, ""), by, false);
        assert_eq!(of(Reason::Preempted, None), exit::BY_NODE_SCHEDULER);
        for (reason, by) in
            [(Reason::Preempted, Some("drain")), (Reason::Stopped, Some("root")), (Reason::Leaked, None)]
        {
            assert_eq!(of(reason, by), exit::ABORTED);
        }
    }

    #[test]
    fn diagnostics_keep_the_reason_and_cut_between_characters() {
        assert_eq!(diagnostics("exit 1: ", "one 二 three", 16), "exit 1:  three");
        assert_eq!(diagnostics("二二", "", 4), "二");
    }
}

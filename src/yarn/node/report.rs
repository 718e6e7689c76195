//! What the node says of itself at registration and in each heartbeat.

use sysinfo::System;

use super::Manager;
use crate::yarn::proto::*;

/// The newest Hadoop whose protocol this follows. A ResourceManager may ask for a least version.
const PROTOCOL_VERSION: &str = "3.5.0";
/// For a wait that can't be estimated. Such a node is chosen last.
const UNKNOWN_WAIT_MS: i32 = i32::MAX;
/// The wait of a node that is not to be chosen at all.
const NEVER: i32 = -1;

impl Manager {
    pub(super) async fn registration(&self, machine: &mut System, draining: bool) -> RegisterRequest {
        let status = NodeStatus { containers: Vec::new(), ..self.node_status(machine, 0).await };
        let (settings, roster) = (&self.settings, self.roster.lock());
        let state = self.core.board.lock();
        RegisterRequest {
            node: self.id.clone(),
            http_port: self.data.http_port().into(),
            // Running work is kept, but nothing more fits beside it.
            resource: if draining { settings.minimum } else { settings.share },
            version: format!("{PROTOCOL_VERSION}.wharf.{}", env!("CARGO_PKG_VERSION")),
            containers: roster.containers.values().map(|tracked| tracked.recovered(&state)).collect(),
            applications: roster.applications.keys().copied().collect(),
            labels: settings.labels.clone(),
            physical: settings.physical,
            attributes: settings.attributes.of_member(draining),
            status,
        }
    }

    pub(super) async fn heartbeat(
        &self,
        machine: &mut System,
        response_id: i32,
        credentials_sequence: i64,
    ) -> Heartbeat {
        let mut status = self.node_status(machine, response_id).await;
        let report = |(application, result): (_, Result<(), String>)| {
            let state = if result.is_ok() { AggregationState::Succeeded } else { AggregationState::Failed };
            AggregationReport { application, state: state.into(), diagnostics: result.err().unwrap_or_default() }
        };
        let mut roster = self.roster.lock();
        status.increased = std::mem::take(&mut roster.increased);
        Heartbeat {
            status,
            container_key: roster.saved.keys.containers.current.clone().unwrap_or_default(),
            node_key: roster.saved.keys.nodes.current.clone().unwrap_or_default(),
            aggregations: self.data.aggregation_reports().into_iter().map(report).collect(),
            attributes: None,
            credentials_sequence,
        }
    }

    async fn node_status(&self, machine: &mut System, response_id: i32) -> NodeStatus {
        let wait = self.core.outside_wait().await.ok().flatten();
        let wait_ms = wait.map_or(UNKNOWN_WAIT_MS, |seconds| (seconds * 1e3) as i32);
        let mut queue = QueueStatus {
            estimated_wait_ms: if self.wants_out() { NEVER } else { wait_ms },
            capacity: self.settings.max_queue as i32,
            ..QueueStatus::default()
        };
        let (mut containers, mut memory_bytes, mut cores) = (Vec::new(), 0, 0.0);
        let (roster, state) = (self.roster.lock(), self.core.board.lock());
        // A live container that is left out is declared lost, and every opportunistic one with it.
        for tracked in roster.containers.values().filter(|tracked| tracked.reported_ms.is_none()) {
            containers.push(tracked.status(&state));
            let Some(record) = state.entry(tracked.allocation).map(|entry| &entry.allocation) else { continue };
            let usage = state.usage.get(&record.id).copied().unwrap_or_default();
            (memory_bytes, cores) = (memory_bytes + usage.memory_bytes, cores + usage.cpu);
            let (grant, waits) = (&tracked.note.grant, record.state() == crate::model::AllocationState::Queued);
            queue.length += i32::from(waits);
            if grant.execution_type() == ExecutionType::Opportunistic {
                queue.queued += i32::from(waits);
                if record.is_granted() {
                    queue.running += 1;
                    queue.memory_bytes += record.spec.resources.memory_bytes as i64;
                    queue.vcores += grant.resource.vcores;
                }
            }
        }
        drop(state);
        containers.iter().for_each(|status| self.data.report(status));
        drop(roster);

        let health = self.health.health();
        self.data.change_facts(|facts| facts.trouble = (!health.healthy).then(|| health.report.clone()));
        machine.refresh_cpu_usage();
        machine.refresh_memory();
        let busy = machine.global_cpu_usage() / 100.0 * machine.cpus().len() as f32;
        NodeStatus {
            node: self.id.clone(),
            response_id,
            containers,
            health,
            containers_use: utilization(memory_bytes, cores as f32),
            node_use: utilization(machine.used_memory(), busy),
            increased: Vec::new(),
            queue,
        }
    }
}

/// Wharf neither limits nor measures virtual memory, so that is given as the physical.
fn utilization(memory_bytes: u64, cores: f32) -> Utilization {
    let memory_mb = (memory_bytes >> 20) as i32;
    Utilization { memory_mb, virtual_memory_mb: memory_mb, cores }
}

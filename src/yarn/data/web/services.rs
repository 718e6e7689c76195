//! `/ws/v1/node`, in JSON, under Hadoop's field names.

use actix_web::{
    HttpResponse,
    http::header::ContentType,
    web::{Json, Path, Query},
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{WebError, caller::Caller, container_id, content};
use crate::yarn::{
    data::applications::Known,
    ids::{ApplicationId, ContainerId},
    proto::{ContainerStatus, ContainerSubState, ExecutionType},
};

type Reply = Result<Json<Value>, WebError>;

pub async fn info(caller: Caller) -> Json<Value> {
    let node = caller.node.node.lock();
    Json(json!({"nodeInfo": {
        "id": node.id.to_string(),
        "nodeHostName": node.id.host,
        "nodeHealthy": node.trouble.is_none(),
        "healthReport": node.trouble.as_deref().unwrap_or_default(),
        "totalPmemAllocatedContainersMB": node.resource.memory_mb,
        "totalVCoresAllocatedContainers": node.resource.vcores,
        "vmemCheckEnabled": false,
        "nodeManagerVersion": concat!("Wharf ", env!("CARGO_PKG_VERSION")),
    }}))
}

fn describe_application(known: &Known) -> Value {
    json!({
        "id": known.application.id,
        "state": if known.ended { "FINISHED" } else { "RUNNING" },
        "user": known.application.user,
        "containerids": known.containers.keys().collect::<Vec<_>>(),
    })
}

#[derive(Deserialize)]
pub struct Filter {
    state: Option<String>,
    user: Option<String>,
}

pub async fn applications(caller: Caller, filter: Query<Filter>) -> Json<Value> {
    let registry = caller.node.registry.lock();
    let all = registry.0.values().filter(|known| caller.may_list(&known.application)).map(describe_application);
    let passes = |wanted: &Option<String>, value: &Value| wanted.as_ref().is_none_or(|wanted| value == wanted);
    let listed: Vec<_> =
        all.filter(|app| passes(&filter.state, &app["state"]) && passes(&filter.user, &app["user"])).collect();
    Json(json!({"apps": {"app": listed}}))
}

pub async fn application(caller: Caller, id: Path<String>) -> Reply {
    let id = id.parse::<ApplicationId>().map_err(|why| WebError::Invalid(why.to_string()))?;
    let registry = caller.node.registry.lock();
    let known = registry.0.get(&id).filter(|known| caller.may_list(&known.application));
    Ok(Json(json!({"app": describe_application(known.ok_or_else(|| WebError::Unknown(id.to_string()))?)})))
}

pub fn state(status: &ContainerStatus) -> &'static str {
    match status.sub_state() {
        ContainerSubState::Scheduled => "SCHEDULED",
        ContainerSubState::Running => "RUNNING",
        ContainerSubState::Paused => "PAUSED",
        ContainerSubState::Completing => "KILLING",
        ContainerSubState::Done => "DONE",
    }
}

/// The live containers that the caller may list, each with its user.
pub fn live(caller: &Caller, wanted: impl Fn(ContainerId) -> bool) -> Vec<(String, ContainerStatus)> {
    let registry = caller.node.registry.lock();
    let mut found = Vec::new();
    for known in registry.0.values().filter(|known| caller.may_list(&known.application)) {
        let statuses = known.containers.values().filter(|status| wanted(status.id));
        found.extend(statuses.map(|status| (known.application.user.clone(), status.clone())));
    }
    found
}

fn describe_container(caller: &Caller, (user, status): &(String, ContainerStatus)) -> Value {
    let node = caller.node.node.lock().id.clone();
    let opportunistic = status.execution_type == ExecutionType::Opportunistic as i32;
    let logs = super::pages::link(&["node", "containerlogs", &status.id.to_string(), user]);
    json!({
        "id": status.id,
        "state": state(status),
        "exitCode": status.exit_status,
        "diagnostics": status.diagnostics,
        "user": user,
        "totalMemoryNeededMB": status.resource.memory_mb,
        "totalVCoresNeeded": status.resource.vcores,
        "executionType": if opportunistic { "OPPORTUNISTIC" } else { "GUARANTEED" },
        "containerLogsLink": format!("http://{}:{}{logs}", node.host, caller.node.http_port),
        "nodeId": node.to_string(),
    })
}

pub async fn containers(caller: Caller) -> Json<Value> {
    let all: Vec<_> = live(&caller, |_| true).iter().map(|each| describe_container(&caller, each)).collect();
    Json(json!({"containers": {"container": all}}))
}

pub async fn container(caller: Caller, id: Path<String>) -> Reply {
    let id = container_id(&id)?;
    let found = live(&caller, |each| each == id).pop().ok_or_else(|| WebError::Unknown(id.to_string()))?;
    Ok(Json(json!({"container": describe_container(&caller, &found)})))
}

fn at_log_service(caller: &Caller, parts: &[&str]) -> Option<String> {
    let service = caller.node.settings.web.log_service.as_deref()?.trim_end_matches('/');
    Some(format!(
        "{service}{}?nm.id={}&redirected_from_node=true",
        super::pages::link(parts),
        caller.node.node.lock().id
    ))
}

pub async fn log_list(caller: Caller, text: Path<String>) -> Reply {
    let id = container_id(&text)?;
    let files = content::list(&caller, id).await;
    let files = files.map_err(|error| error.or_moved(at_log_service(&caller, &["containers", &text, "logs"])))?;
    let describe = |file: &content::Listed| json!({"fileName": file.name, "fileSize": file.length.to_string(), "lastModifiedTime": file.modified});
    Ok(Json(json!({"containerLogsInfo": {
        "containerId": id,
        "nodeId": caller.node.node.lock().id.to_string(),
        "logAggregationType": "LOCAL",
        "containerLogInfo": files.iter().map(describe).collect::<Vec<_>>(),
    }})))
}

#[derive(Deserialize)]
pub struct Amount {
    /// Bytes from the start, or if negative from the end.
    size: Option<i64>,
}

/// `yarn logs` prints this as it comes, and scripts look for these headings.
pub async fn log(
    caller: Caller,
    path: Path<(String, String)>,
    amount: Query<Amount>,
) -> Result<HttpResponse, WebError> {
    let (id, name) = (container_id(&path.0)?, &path.1);
    let log = content::open(&caller, id, name).await;
    let log = log.map_err(|error| error.or_moved(at_log_service(&caller, &["containers", &path.0, "logs", name])))?;
    let range = match amount.size.unwrap_or(i64::MAX) {
        size @ ..0 => log.position(size)..log.length,
        size => 0..log.position(size),
    };
    let title = format!("Container: {id} on {}", caller.node.node.lock().id);
    let before = format!(
        "{title}\nLogAggregationType: LOCAL\n{}\nLogType:{name}\nLogLastModifiedTime:{}\nLogLength:{}\nLogContents:\n",
        "=".repeat(title.len()),
        log.modified,
        log.length,
    );
    let end = format!("End of LogType:{name}");
    let running = caller.node.registry.lock().container(id).is_some();
    let note = if running { format!(" More may follow: {id} has not ended.") } else { String::new() };
    let after = format!("{end}.{note}\n{}\n\n", "*".repeat(end.len() + 50));
    Ok(HttpResponse::Ok().content_type(ContentType::plaintext()).streaming(content::between(
        before,
        log.read(range),
        after,
    )))
}

//! What the node knows of each application, and who may look at it.

use std::{collections::BTreeMap, ffi::OsStr, path::Path, sync::Arc};

use nix::unistd::Group;
use regex::Regex;
use serde::{Deserialize, Serialize};

use super::{DataError, settings::SHUFFLE_SERVICE, writable};
use crate::{
    platform::users,
    yarn::{
        ids::{ApplicationId, ContainerId},
        proto::{Access, ContainerState, ContainerStatus, LaunchContext, LogAggregationContext},
    },
};

/// It holds a secret, so it has no `Debug`.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Application {
    pub id: ApplicationId,
    /// The submitter, who need not have an account here.
    pub user: String,
    pub(super) view_acl: Option<String>,
    pub(super) modify_acl: Option<String>,
    pub(super) shuffle_secret: Option<Vec<u8>>,
    include_logs: Option<String>,
    exclude_logs: Option<String>,
}

impl Application {
    /// One of which only its directory tells.
    pub(super) fn bare(id: ApplicationId, user: String) -> Self {
        let (view_acl, modify_acl, shuffle_secret, include_logs, exclude_logs) = Default::default();
        Self { id, user, view_acl, modify_acl, shuffle_secret, include_logs, exclude_logs }
    }

    pub(super) fn new(
        id: ApplicationId,
        user: &str,
        launch: &LaunchContext,
        logs: Option<&LogAggregationContext>,
    ) -> Result<Self, DataError> {
        if Path::new(user).file_name() != Some(OsStr::new(user)) || user.contains(['\0', ',']) {
            return Err(DataError::UserName(user.into()));
        }
        if launch.acls.iter().any(|entry| writable::utf(&entry.acl).is_err()) {
            return Err(DataError::LongAcl);
        }
        let acl = |access: Access| Some(launch.acls.iter().find(|entry| entry.access == access as i32)?.acl.clone());
        let token = launch.service_data.iter().find(|entry| entry.key == SHUFFLE_SERVICE);
        let secret =
            token.map(|token| writable::token_password(&token.value).ok_or(DataError::JobToken)).transpose()?;
        let application = Self {
            id,
            user: user.into(),
            view_acl: acl(Access::View),
            modify_acl: acl(Access::Modify),
            shuffle_secret: secret.map(Vec::from),
            include_logs: logs.and_then(|logs| logs.include_pattern.clone()),
            exclude_logs: logs.and_then(|logs| logs.exclude_pattern.clone()),
        };
        application.log_filter().map(drop)?;
        Ok(application)
    }

    /// Says which files to aggregate, by name.
    pub(super) fn log_filter(&self) -> Result<impl Fn(&str) -> bool + use<>, regex::Error> {
        let compile = |text: &Option<String>| text.as_deref().filter(|text| !text.is_empty()).map(Regex::new);
        let (include, exclude) = (compile(&self.include_logs).transpose()?, compile(&self.exclude_logs).transpose()?);
        Ok(move |name: &str| {
            include.as_ref().is_none_or(|include| include.is_match(name))
                && exclude.as_ref().is_none_or(|exclude| !exclude.is_match(name))
        })
    }

    pub(super) fn may_be_seen_by(&self, caller: &str) -> bool {
        caller == self.user || self.view_acl.as_deref().is_some_and(|acl| Acl::parse(acl).admits(caller))
    }
}

/// `USER,USER GROUP,GROUP`, where either part may be empty, and `*` for everyone.
pub struct Acl {
    everyone: bool,
    users: Vec<String>,
    groups: Vec<String>,
}

impl Acl {
    pub fn parse(text: &str) -> Self {
        let (users, groups) = text.split_once(' ').unwrap_or((text, ""));
        let names =
            |list: &str| list.split(',').map(str::trim).filter(|name| !name.is_empty()).map(Into::into).collect();
        Self { everyone: users.trim() == "*" || groups.trim() == "*", users: names(users), groups: names(groups) }
    }

    pub fn with(mut self, user: Option<String>) -> Self {
        self.users.extend(user);
        self
    }

    /// Groups are this machine's.
    pub fn admits(&self, caller: &str) -> bool {
        let is_member = |group: &String| {
            let found = Group::from_name(group).ok().flatten().zip(users::by_name(caller).ok().flatten());
            found.is_some_and(|(group, user)| user.groups.contains(&group.gid.as_raw()))
        };
        self.everyone || self.users.iter().any(|user| user == caller) || self.groups.iter().any(is_member)
    }
}

pub struct Known {
    pub application: Arc<Application>,
    /// It stays known for as long as its logs are here.
    pub ended: bool,
    /// Those that are not complete.
    pub containers: BTreeMap<ContainerId, ContainerStatus>,
}

#[derive(Default)]
pub struct Registry(pub BTreeMap<ApplicationId, Known>);

impl Registry {
    /// Says whether it had ended. That happens when a node that was given up on comes back.
    pub fn add(&mut self, application: Application) -> bool {
        let known = self.0.entry(application.id).or_insert_with(|| Known {
            application: Arc::new(application.clone()),
            ended: false,
            containers: BTreeMap::new(),
        });
        if application.shuffle_secret.is_some() && application.shuffle_secret != known.application.shuffle_secret {
            Arc::make_mut(&mut known.application).shuffle_secret = application.shuffle_secret;
        }
        std::mem::take(&mut known.ended)
    }

    /// Forgets its secret and its containers. `None` if it is unknown or had ended before.
    pub fn end(&mut self, id: ApplicationId) -> Option<Arc<Application>> {
        let known = self.0.get_mut(&id).filter(|known| !known.ended)?;
        known.ended = true;
        known.containers.clear();
        Arc::make_mut(&mut known.application).shuffle_secret = None;
        Some(Arc::clone(&known.application))
    }

    pub fn report(&mut self, status: &ContainerStatus) {
        let Some(known) = self.0.get_mut(&status.id.application()) else { return };
        if status.state == ContainerState::Complete as i32 {
            known.containers.remove(&status.id);
        } else {
            known.containers.insert(status.id, status.clone());
        }
    }

    pub fn application(&self, id: ApplicationId) -> Option<Arc<Application>> {
        self.0.get(&id).map(|known| Arc::clone(&known.application))
    }

    pub fn container(&self, id: ContainerId) -> Option<&ContainerStatus> {
        self.0.get(&id.application())?.containers.get(&id)
    }
}

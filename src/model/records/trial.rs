//! Replacing a container in place, on trial until it is committed or rolled back.
//!
//! A container stays in its directory, where only the files that the replacement names are swapped.
//! The old ones are kept there, since their sources have often been edited by then.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{ContainerRecord, ContainerSpec, Leftovers, with_files};
use crate::model::FileSpec;

/// The directory that a container starts in.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Home {
    /// Its `cwd`, where Wharf puts no file.
    Given,
    /// Its allocation's.
    Shared,
    Own,
}

/// What a replacement keeps until it is committed.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Trial {
    pub previous: Arc<ContainerSpec>,
    pub commit_when_ready: bool,
    previous_home: Option<Home>,
    /// None if there was no filled directory to swap them in, so that all its files are placed anew.
    swapped: Option<Vec<FileSpec>>,
}

/// Work that is due in a container's directory. Each can be repeated after a crash.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Refit {
    Swap(Vec<FileSpec>),
    /// Brings back what these files displaced.
    Restore(Vec<FileSpec>),
    /// Deletes what these files displaced.
    Discard(Vec<FileSpec>),
}

impl ContainerRecord {
    pub(super) fn replace(&mut self, spec: Arc<ContainerSpec>, files: Vec<FileSpec>, commit_when_ready: bool) {
        let previous = std::mem::replace(&mut self.spec, spec);
        // A second replacement still rolls back to the last committed one.
        let first = Trial { previous, commit_when_ready, previous_home: self.home, swapped: Some(Vec::new()) };
        let trial = self.trial.get_or_insert(first);
        trial.commit_when_ready = commit_when_ready;
        match (&mut trial.swapped, self.home) {
            _ if files.is_empty() => {}
            (Some(swapped), Some(Home::Shared | Home::Own)) if self.prepared => {
                *swapped = with_files(swapped, &files);
                self.refits.push(Refit::Swap(files));
            }
            (swapped, _) => {
                self.refits.extend(swapped.take().filter(|files| !files.is_empty()).map(Refit::Discard));
                self.home.take_if(|home| *home == Home::Given);
                self.place_anew();
            }
        }
    }

    fn place_anew(&mut self) {
        (self.prepared, self.leftovers) = (false, self.leftovers.and(Some(Leftovers::Replaced)));
    }

    pub(super) fn commit(&mut self) {
        let swapped = self.trial.take().and_then(|trial| trial.swapped);
        self.refits.extend(swapped.filter(|files| !files.is_empty()).map(Refit::Discard));
    }

    pub(super) fn roll_back(&mut self) {
        let Some(Trial { previous, previous_home, swapped, .. }) = self.trial.take() else { return };
        (self.spec, self.home) = (previous, previous_home);
        while self.refits.pop_if(|refit| matches!(refit, Refit::Swap(_))).is_some() {}
        if swapped.is_none() {
            self.place_anew();
        }
        self.refits.extend(swapped.filter(|files| !files.is_empty()).map(Refit::Restore));
    }
}

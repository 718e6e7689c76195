//! Getting from whatever is on disk to a sound store. A crash at any step leaves the next start the same task.

use std::{fs, io::ErrorKind, path::Path};

use super::{
    Damage, StoreError,
    counter::{Counter, Reading},
    engine::Engine,
    files::{self, Files},
    inspector::{self, Claim, Finding},
    tally::{Contents, Tally},
};

/// In `store.new` it marks a finished salvage. In `store` it is a report that the daemon has yet to act on.
const REPORT: &str = "damage.json";

pub struct Recovered {
    pub fresh: bool,
    pub damage: Option<Damage>,
    /// By the counter.
    pub next_id: u64,
}

pub fn recover(files: &Files, inspector: &Path) -> Result<Recovered, StoreError> {
    let counter = Counter::read(&files.counter)?;
    let (commits, next_id) = match counter {
        Reading::Sound { commits, next_id } => (commits, next_id),
        Reading::Missing | Reading::Garbled => (0, 1),
    };
    if let Some(damage) = report_in(&files.new)? {
        install(files, &damage)?;
    }
    let finding = if !files::entries(&files.store)?.is_empty() {
        inspector::run(inspector, &files.store, None)?
    } else if counter == Reading::Missing {
        drop(Engine::create(&files.new, 0, next_id)?);
        files::rename(&files.new, &files.store)?;
        return Ok(Recovered { fresh: true, damage: None, next_id });
    } else {
        Finding::Damaged { cause: "its files are gone".into(), claim: None }
    };
    let (cause, claim) = match finding {
        Finding::Damaged { cause, claim } => (cause, claim),
        Finding::Sound(claim) if claim.commits < commits => {
            ("it has gone back to an earlier state".into(), Some(claim))
        }
        Finding::Sound(claim) if counter == Reading::Garbled => {
            ("its count of commits is unreadable".into(), Some(claim))
        }
        Finding::Sound(_) => return Ok(Recovered { fresh: false, damage: report_in(&files.store)?, next_id }),
    };

    let next_id = next_id.max(claim.map_or(0, |claim| claim.next_id));
    let (claim, kept) = salvage(files, inspector, claim, commits, next_id)?;
    let set_aside = files.next_set_aside();
    let loss = describe_loss(counter, claim, kept.contents);
    let message = format!("the store was damaged: {cause}. {loss}. The damaged files are in {}", set_aside.display());
    let damage = Damage { set_aside, message };
    files::replace(&files.new.join(REPORT), &serde_json::to_vec(&damage).map_err(std::io::Error::from)?)?;
    install(files, &damage)?;
    Ok(Recovered { fresh: false, damage: Some(damage), next_id })
}

/// Fills `store.new`. Gives what the old store claims to hold, and what the new one does.
fn salvage(
    files: &Files,
    inspector: &Path,
    mut claim: Option<Claim>,
    commits: u64,
    next_id: u64,
) -> Result<(Option<Claim>, Tally), StoreError> {
    drop(Engine::create(&files.new, commits, next_id)?);
    if files.store.join("db").exists() {
        claim = match inspector::run(inspector, &files.store, Some(&files.new))? {
            Finding::Sound(latest) => Some(latest),
            Finding::Damaged { claim: latest, .. } => latest.or(claim),
        };
    }
    let new = Engine::open(&files.new)?;
    new.commit(&[], claim.map_or(0, |claim| claim.next_id))?;
    Ok((claim, new.tally()?))
}

fn describe_loss(counter: Reading, claim: Option<Claim>, kept: Contents) -> String {
    let Some(claim) = claim else {
        return match kept.records {
            0 => "All of its records are lost".into(),
            records => format!("{records} records were kept, perhaps out of date, and any others are lost"),
        };
    };
    let records = if (claim.records, claim.digest) == (kept.records, kept.digest) {
        format!("All {} records in it were kept", kept.records)
    } else {
        format!(
            "{} of its {} records were kept, some perhaps out of date, and the rest are lost",
            kept.records, claim.records
        )
    };
    match counter {
        Reading::Sound { commits, .. } if commits > claim.commits => {
            format!("{records}; the last {} of its {commits} commits are lost", commits - claim.commits)
        }
        Reading::Sound { .. } => records,
        Reading::Missing | Reading::Garbled => format!("{records}; whether later commits are lost can't be told"),
    }
}

/// Puts a finished salvage in the place of the damaged store.
fn install(files: &Files, damage: &Damage) -> Result<(), StoreError> {
    if files.store.exists() {
        files::rename(&files.store, &damage.set_aside)?;
    }
    files::make_private(&damage.set_aside)?;
    files.prune_set_aside(&damage.set_aside)?;
    Ok(files::rename(&files.new, &files.store)?)
}

fn report_in(directory: &Path) -> Result<Option<Damage>, StoreError> {
    match fs::read(directory.join(REPORT)) {
        Ok(bytes) => Ok(serde_json::from_slice(&bytes).ok()),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error.into()),
    }
}

/// If this fails, the next start only repeats the report.
pub fn forget_damage(files: &Files) {
    let _ = fs::remove_file(files.store.join(REPORT));
}

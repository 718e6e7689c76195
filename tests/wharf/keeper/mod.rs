//! The keeper pool, with real keepers and no daemon around it.

mod launching;
mod limits;
mod recovery;
mod rig;

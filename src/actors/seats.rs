//! Sharing a limited number of connections among users.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;

/// One socket's connections. A user may take half of what the others leave, so some are always left for the next.
pub struct Seats {
    pub most: usize,
    admin: u32,
    taken: Mutex<Taken>,
}

#[derive(Default)]
struct Taken {
    total: usize,
    by_uid: HashMap<u32, usize>,
}

/// Lives as long as its connection.
pub struct Seat(Arc<Seats>, u32);

impl Seats {
    pub fn new(most: usize, admin: u32) -> Arc<Self> {
        Arc::new(Self { most, admin, taken: Mutex::default() })
    }

    /// Refuses with the number that the user holds.
    pub fn take(self: &Arc<Self>, uid: u32) -> Result<Seat, usize> {
        let mut taken = self.taken.lock();
        let (held, free) = (taken.by_uid.get(&uid).copied().unwrap_or(0), self.most - taken.total);
        let must_leave = if uid == self.admin { 0 } else { held + 1 };
        if free <= must_leave {
            return Err(held);
        }
        taken.total += 1;
        taken.by_uid.insert(uid, held + 1);
        Ok(Seat(self.clone(), uid))
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut taken = self.0.taken.lock();
        taken.total -= 1;
        if let Some(held) = taken.by_uid.remove(&self.1).filter(|held| *held > 1) {
            taken.by_uid.insert(self.1, held - 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn greedy_users_leave_room_for_the_next_and_for_the_administrator() {
        let seats = Seats::new(64, 0);
        let grab = |uid| std::iter::from_fn(|| seats.take(uid).ok()).collect::<Vec<_>>();
        let crowd: Vec<_> = (1..100).map(grab).collect();
        assert_eq!(crowd.iter().take(3).map(Vec::len).collect::<Vec<_>>(), [32, 16, 8]);
        assert_eq!(grab(0).len(), 1);
        drop(crowd);
        assert_eq!(grab(0).len(), 64);
    }
}

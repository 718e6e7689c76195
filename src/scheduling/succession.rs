//! Who gets a grant next, where that is sure enough to act on before the grant has ended.

use std::sync::Arc;

use super::{
    Scheduler,
    limits::{Ask, Limit, Pool},
    node::Node,
};
use crate::model::{AllocationId, Class};

/// Work that has been taken out of the queue, to follow grants of its own size.
pub(super) struct Ahead {
    /// The latest to have come.
    row: AllocationId,
    ask: Arc<Ask>,
}

fn is_like(ask: &Ask, other: &Ask) -> bool {
    ask.claims == other.claims && (ask.demand.user, ask.demand.priority) == (other.demand.user, other.demand.priority)
}

impl Node {
    /// The rows that take the place of a grant like this, in order, unless anything else has a say in that.
    fn successors<'a>(&'a self, ask: &'a Ask) -> Option<impl Iterator<Item = AllocationId>> {
        let pool = Pool { class: Class::Guaranteed, outside: false };
        let mut desks = self.queue.line(pool).desks();
        let desk = desks.next().map(|(_, desk)| desk);
        let is_alone = desks.next().is_none() && self.queue.line(Pool { outside: true, ..pool }).len() == 0;
        let is_settled = self.closed.is_none() && self.promised.is_empty() && self.ledger.leaving.is_empty();
        let fits =
            |&(limit, _): &(Limit, i64)| self.ledger.room(limit, pool.class) >= 0 && self.ledger.shortage(limit) <= 0;
        let rows = desk.into_iter().flat_map(|desk| &desk.rows).take_while(|(_, next)| is_like(ask, next));
        (ask.demand.pool() == pool && is_alone && is_settled && ask.claims.iter().all(fits))
            .then(|| rows.map(|(row, _)| *row))
    }

    fn is_in_turn(&self, Ahead { row, ask }: &Ahead) -> bool {
        match self.successors(ask).map(|mut rows| rows.next()) {
            Some(Some(next)) => next >= *row,
            // With nothing else waiting, it would be better off in any slot that is free.
            Some(None) => self.queue.line(ask.demand.pool()).len() == 0 && self.ledger.obstacle(ask).is_some(),
            None => false,
        }
    }
}

impl Scheduler {
    /// The waiting ids that would get this grant one after another.
    pub fn heirs(&self, id: AllocationId) -> impl Iterator<Item = AllocationId> {
        let ask = self.node.ledger.grants().get(&id).map(|grant| &*grant.ask);
        let ask = ask.filter(|ask| self.ahead.iter().all(|ahead| is_like(ask, &ahead.ask)));
        ask.and_then(|ask| self.node.successors(ask)).into_iter().flatten().flat_map(|row| {
            self.node.queue.row(row).into_iter().flat_map(|row| row.ids.lowest(u64::MAX)).flatten().map(AllocationId)
        })
    }

    /// How many heirs one grant may take, and leave enough for every other.
    pub fn share_of_heirs(&self) -> usize {
        let waiting = self.node.queue.tasks_in(Pool { class: Class::Guaranteed, outside: false });
        (waiting as usize).div_ceil(self.node.ledger.grants().len().max(1))
    }

    /// Takes an heir out of the queue. It comes back by `restore` when its turn has come, or else by `enqueue`.
    pub fn take_ahead(&mut self, row: AllocationId, id: AllocationId) {
        let ask = self.node.queue.row(row).map(|row| Arc::clone(&row.ask));
        let latest = self.ahead.as_ref().map_or(row, |ahead| ahead.row.max(row));
        self.ahead = ask.map(|ask| Ahead { row: latest, ask });
        self.cancel(row, Some(id));
    }

    /// Says once that what was taken ahead is no longer sure to be next, and must come back.
    pub fn is_overtaken(&mut self) -> bool {
        self.ahead.take_if(|ahead| !self.node.is_in_turn(ahead)).is_some()
    }
}

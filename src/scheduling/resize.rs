//! Changes the size or class of a grant in place.

use std::sync::Arc;

use super::{
    Demand,
    backfill::Reservation,
    ledger::{Grant, Loan},
    limits::Ask,
    node::Node,
    reasons,
};
use crate::model::{AllocationId, Class, Devices, Moment, Refusal};

impl Node {
    pub fn resize(
        &mut self,
        id: AllocationId,
        old: Grant,
        demand: Arc<Demand>,
        now: Moment,
    ) -> Result<Devices, Refusal> {
        if old.is_leaving() {
            return Err(Refusal::conflict(format!("allocation {id} is being released")));
        }
        if demand.resources.named != old.ask.demand.resources.named {
            return Err(Refusal::conflict("the countable resources of a granted allocation can't change"));
        }
        let ask = Arc::new(Ask::new(&self.ledger.policy, old.row, demand));
        let promoted = old.is_opportunistic() && ask.class() == Class::Guaranteed;
        let more = |&(limit, amount)| (limit, if promoted { amount } else { amount - old.ask.amount(limit) });
        let growth: Vec<_> = ask.claims.iter().map(more).filter(|(_, amount)| *amount > 0).collect();

        for &(limit, amount) in &growth {
            let room = self.ledger.room(limit, ask.class());
            if amount > room {
                return Err(Refusal::conflict(reasons::no_room_to_grow(limit, &ask.demand, amount, room)));
            }
        }
        if let Some((row, head)) = self.head(ask.demand.pool())
            && head.demand.priority >= ask.demand.priority
            && !Reservation::new(&self.ledger, head, now).admits_growth(id, &growth)
        {
            return Err(Refusal::conflict(format!(
                "what is free is kept for request {row}, which is first in the queue"
            )));
        }

        let devices = old.devices.clone();
        self.free(id);
        self.hold(id, Grant { ask: ask.clone(), lent: Loan::default(), ..old }, None);
        if ask.class() == Class::Guaranteed {
            // Its loans end too, since what it will leave idle at the new size is not known.
            ask.claims.iter().for_each(|&(limit, amount)| self.press(limit, amount));
        }
        Ok(devices)
    }
}

//! Drives the scheduler through seeded arrivals, exits, resizes, samples and restarts, and checks
//! every decision against books of its own. `WHARF_SEEDS=100000` runs more of them.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;

use super::*;

struct Live {
    row: AllocationId,
    demand: Arc<Demand>,
    held: Held,
    /// How it was preempted, and whether it has grace.
    victim: Option<(Action, bool)>,
}

struct World {
    random: Rng,
    policy: Policy,
    bench: Bench,
    waiting: BTreeMap<AllocationId, (AllocationId, Arc<Demand>)>,
    live: BTreeMap<AllocationId, Live>,
    victims: usize,
    /// The task that the scheduler said would get the grant that has just ended.
    heir: Option<AllocationId>,
    heirs: usize,
}

/// One thing that is counted: how much a demand takes of it, and how much there is.
struct Measure {
    name: &'static str,
    of: Box<dyn Fn(&Demand) -> u64>,
    most: u64,
    /// A wait for it holds up no other row.
    private: bool,
}

const USERS: u32 = 3;

impl World {
    fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let policy = Policy {
            capacity: with_gpus(resources(8.0, 8), 3),
            overcommit: random.choice(Overcommit::ALL).copied().unwrap(),
            lend_after: Duration::from_secs(2),
            max_long_lived: Some(2),
            user_mem: (seed % 4 == 1).then_some(Size::mib(6)),
            ..policy(0.0, 0)
        };
        let bench = Bench::new(policy.clone());
        Self {
            random,
            policy,
            bench,
            waiting: BTreeMap::new(),
            live: BTreeMap::new(),
            victims: 0,
            heir: None,
            heirs: 0,
        }
    }

    fn measures(&self) -> Vec<Measure> {
        let measure = |name, of: Box<dyn Fn(&Demand) -> u64>, most, private| Measure { name, of, most, private };
        let mut measures = vec![
            measure("cpu", Box::new(|demand| demand.resources.cpu.0), 8_000, false),
            measure("memory", Box::new(|demand| demand.resources.memory_bytes), 8 * MIB, false),
            measure("gpu", Box::new(|demand| demand.resources.named.values().sum::<u32>().into()), 3, false),
            measure("long-lived", Box::new(|demand| demand.constraints.is_long_lived().into()), 2, true),
        ];
        for user in 0..USERS {
            let apart = move |demand: &Demand| u64::from(demand.user == user && demand.constraints.apart.is_some());
            let memory = move |demand: &Demand| u64::from(demand.user == user) * demand.resources.memory_bytes;
            measures.push(measure("apart", Box::new(apart), 1, true));
            measures.extend(self.policy.user_mem.map(|cap| measure("user memory", Box::new(memory), cap.0, false)));
        }
        measures
    }

    fn demand(&mut self) -> Demand {
        let random = &mut self.random;
        let most = if random.u8(..6) == 0 { 6 } else { 2 };
        let size = resources(random.u64(..=2 * most) as f64 / 2.0, random.u64(..=most));
        let process_less = random.u8(..8) == 0;
        Demand {
            user: random.u32(..USERS),
            class: *random.choice(Class::ALL).unwrap(),
            resources: with_gpus(size, random.u32(..10).saturating_sub(7)),
            priority: i32::from(random.u8(..8) == 0),
            on_preempt: *random.choice(OnPreempt::ALL).unwrap(),
            requeueable: !process_less,
            process_less,
            constraints: Constraints {
                long_lived: Some(random.u8(..8) == 0),
                apart: "group".parse().ok().filter(|_| random.u8(..8) == 0),
            },
            expect: seconds(random.u64(1..20)).filter(|_| random.bool()),
            ..Demand::default()
        }
    }

    fn act(&mut self) {
        let live = self.random.choice(self.live.keys()).copied();
        let waiting = self.random.choice(self.waiting.keys()).copied();
        self.bench.pass(self.random.u64(..2));
        match (self.random.u8(..40), live, waiting) {
            (0..10, ..) => {
                let (demand, tasks) = (self.demand(), self.random.u64(..8).saturating_sub(4).max(1));
                let row = self.bench.array(demand.clone(), tasks);
                self.waiting
                    .extend((row.0..row.0 + tasks).map(|id| (AllocationId(id), (row, Arc::new(demand.clone())))));
            }
            (10..21, Some(id), _) => self.end(id),
            (21..23, Some(id), _) => {
                self.bench.scheduler.releasing(id);
                self.live.get_mut(&id).unwrap().held.releasing = true;
            }
            (23..27, Some(id), _) => {
                let (new, mut demand) = (self.demand(), (*self.live[&id].demand).clone());
                demand.class = new.class;
                demand.resources = Resources { named: demand.resources.named, ..new.resources };
                if self.bench.resize(id, demand.clone()).is_ok() {
                    self.live.get_mut(&id).unwrap().demand = Arc::new(demand);
                }
            }
            (27..29, _, Some(id)) => self.bench.scheduler.cancel(self.waiting.remove(&id).unwrap().0, Some(id)),
            (29, ..) if self.random.u8(..4) == 0 => self.restart(),
            (30, _, Some(id)) => {
                let listed = self.bench.scheduler.order(self.bench.now, usize::MAX, None);
                assert_eq!(listed.iter().map(|row| row.1).sum::<u64>(), self.waiting.len() as u64);
                assert!(listed.iter().any(|row| row.0 == self.waiting[&id].0));
            }
            _ => {
                let mut usage =
                    || Usage { cpu: self.random.f64(), memory_bytes: self.random.u64(..MIB), cache_bytes: 0 };
                let samples: Vec<_> = self.live.keys().map(|id| (*id, usage())).collect();
                self.bench.scheduler.observe(&samples, self.bench.now);
            }
        }
    }

    fn end(&mut self, id: AllocationId) {
        let Live { row, demand, victim, .. } = self.live.remove(&id).unwrap();
        // Only short work is relayed, and that never lasts long enough to lend.
        let lends = self.bench.scheduler.node.ledger.grants()[&id].lent != Default::default();
        self.heir = self.bench.scheduler.heirs(id).next().filter(|_| !lends);
        self.bench.free(id);
        // A task that was resized no longer belongs with the rest of its array.
        let demand = self.waiting.values().find(|waiting| waiting.0 == row).map_or(demand, |waiting| waiting.1.clone());
        if let Some((Action::Requeue, _)) = victim {
            self.bench.scheduler.enqueue(row, demand.clone(), id.0..id.0 + 1, self.bench.now);
            self.waiting.insert(id, (row, demand));
        }
    }

    fn restart(&mut self) {
        self.bench.scheduler = Scheduler::new(self.policy.clone());
        for (&id, live) in &mut self.live {
            live.victim = None;
            self.bench.scheduler.restore(id, live.row, live.demand.clone(), live.held.clone());
        }
        for (id, (row, demand)) in &self.waiting {
            self.bench.scheduler.enqueue(*row, demand.clone(), id.0..id.0 + 1, self.bench.now);
        }
    }

    fn decide(&mut self) {
        let (mut victims, mut entered) = (Vec::new(), Vec::new());
        for decision in self.bench.decide() {
            match decision {
                Decision::Grant { id, row, devices } => {
                    let (own_row, demand) = self.waiting.remove(&id).expect("only what waits is granted");
                    assert_eq!(row, own_row);
                    let held = Held { devices, since: self.bench.now, ..Held::default() };
                    self.live.insert(id, Live { row, demand, held, victim: None });
                    entered.push(id);
                }
                Decision::Preempt { id, action, grace, .. } => {
                    let live = self.live.get_mut(&id).unwrap();
                    assert_eq!(live.demand.class, Class::Opportunistic);
                    victims.extend((!live.held.releasing).then_some(id));
                    live.held.paused_by_preemption = action == Action::Pause;
                    live.held.releasing = action != Action::Pause;
                    live.victim = live.held.releasing.then_some((action, grace));
                }
                Decision::Resume { id } => {
                    assert!(std::mem::take(&mut self.live.get_mut(&id).unwrap().held.paused_by_preemption));
                }
            }
        }
        if let Some(heir) = self.heir.take() {
            assert!(entered.contains(&heir), "{heir} was passed over");
            self.heirs += 1;
        }
        self.victims += victims.len();
        let measures = self.measures();
        self.check_capacity(&measures);
        self.check_devices();
        self.check_guaranteed_work_is_not_blocked(&measures);
        victims.iter().for_each(|id| self.check_victim_was_needed(*id, &entered, &measures));
    }

    fn sum(&self, measure: &Measure, counts: impl Fn(&AllocationId, &Live) -> bool) -> u64 {
        self.live.iter().filter(|(id, live)| counts(id, live)).map(|(_, live)| (measure.of)(&live.demand)).sum()
    }

    fn guaranteed(&self, measure: &Measure) -> u64 {
        self.sum(measure, |_, live| live.demand.class == Class::Guaranteed)
    }

    fn check_capacity(&self, measures: &[Measure]) {
        for measure in measures {
            assert!(self.guaranteed(measure) <= measure.most, "guaranteed {} is overdrawn", measure.name);
            let held = match measure.name {
                "cpu" => continue,
                "memory" if self.policy.overcommit == Overcommit::All => continue,
                "memory" | "user memory" => self.sum(measure, |_, live| !live.held.releasing),
                _ => self.sum(measure, |_, _| true),
            };
            assert!(held <= measure.most, "{} is overdrawn", measure.name);
        }
    }

    fn check_devices(&self) {
        let mut seen = BTreeSet::new();
        for live in self.live.values() {
            let units: Vec<_> = live.held.devices.values().flatten().collect();
            assert_eq!(units.len() as u32, live.demand.resources.named.values().sum::<u32>());
            assert!(units.into_iter().all(|unit| *unit < 3 && seen.insert(unit)), "a device was granted twice");
        }
    }

    /// Guaranteed work waits only behind guaranteed work that doesn't fit, or for a victim that has no grace.
    fn check_guaranteed_work_is_not_blocked(&self, measures: &[Measure]) {
        let held: Vec<_> = measures.iter().map(|measure| (measure, self.guaranteed(measure))).collect();
        let lacks = |demand: &Demand, private| {
            held.iter().any(|(measure, held)| measure.private == private && held + (measure.of)(demand) > measure.most)
        };
        let first_of = |user| {
            let own =
                self.waiting.values().filter(|(_, demand)| demand.user == user && demand.class == Class::Guaranteed);
            own.filter(|(_, demand)| !lacks(demand, true)).min_by_key(|(row, demand)| (-demand.priority, *row))
        };
        let firsts: Vec<_> = (0..USERS).filter_map(first_of).collect();
        if !firsts.is_empty() && !firsts.iter().any(|(_, demand)| lacks(demand, false)) {
            let hurried = self.live.values().any(|live| matches!(live.victim, Some((_, false))));
            assert!(hurried, "guaranteed work that fits is waiting: {firsts:?}");
        }
    }

    /// Had it stayed, something that it holds would be overdrawn.
    fn check_victim_was_needed(&self, victim: AllocationId, entered: &[AllocationId], measures: &[Measure]) {
        let Live { demand, held, .. } = &self.live[&victim];
        let yields = |demand: &Demand| demand.on_preempt == OnPreempt::Auto && !demand.process_less;
        let stopped_for_cpu = !yields(demand) && (demand.on_preempt != OnPreempt::Pause || demand.process_less);
        let needed = measures.iter().filter(|measure| (measure.of)(demand) > 0).any(|measure| {
            let cpu = measure.name == "cpu";
            let others = self.sum(measure, |id, live| {
                let gone = live.held.releasing || cpu && (live.held.paused_by_preemption || yields(&live.demand));
                live.demand.class == Class::Guaranteed || !gone && !entered.contains(id)
            });
            let promised = self.bench.scheduler.node.promised.iter().map(|id| (measure.of)(&self.waiting[id].1));
            let fitting = if held.paused_by_preemption { cpu } else { !cpu || stopped_for_cpu };
            fitting && others + promised.sum::<u64>() + (measure.of)(demand) > measure.most
        });
        assert!(needed, "victim {victim} was needless");
    }

    fn run(&mut self) {
        for _ in 0..300 {
            self.act();
            self.decide();
        }
        while let Some(id) = self.random.choice(Vec::from_iter(self.able_to_end())) {
            self.end(id);
            self.decide();
        }
        assert!(self.waiting.is_empty() && self.live.is_empty(), "work is left that never runs");
        let rest = Demand { resources: with_gpus(resources(8.0, 6), 3), ..opportunistic(0.0, 0) };
        self.bench.run(rest);
    }

    fn able_to_end(&self) -> impl Iterator<Item = AllocationId> {
        self.live.iter().filter(|(_, live)| !live.held.paused_by_preemption || live.held.releasing).map(|(id, _)| *id)
    }
}

#[test]
fn every_decision_keeps_the_promises_of_the_design() {
    let seeds = std::env::var("WHARF_SEEDS").map_or(100, |count| count.parse().unwrap());
    let (mut victims, mut heirs) = (0, 0);
    for seed in 0..seeds {
        let run = std::panic::catch_unwind(|| {
            let mut world = World::new(seed);
            world.run();
            (world.victims, world.heirs)
        });
        let checked = run.unwrap_or_else(|_| panic!("seed {seed} failed"));
        (victims, heirs) = (victims + checked.0, heirs + checked.1);
    }
    assert!(victims as u64 > seeds, "only {victims} victims were checked");
    assert!(heirs as u64 > seeds / 4, "only {heirs} heirs were checked");
}

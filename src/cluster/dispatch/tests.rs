//! The dispatcher against a simulated cluster, in which containers and masters die at seeded moments.

use std::{sync::Arc, time::Duration};

use fastrand::Rng;

use super::*;
use crate::{
    cluster::{admission, settings::Settings, spec::Spec},
    model::{Cpu, Resources, Size},
    yarn::conf::Conf,
};

const GIB: u64 = Size::mib(1 << 10).0;

/// What a node has of one YARN container.
#[derive(Clone)]
struct Held {
    host: usize,
    size: Amount,
    /// By task, whether it has finished.
    tasks: BTreeMap<u64, bool>,
    stopped: bool,
}

struct World {
    spec: Arc<Spec>,
    hosts: Vec<Host>,
    held: BTreeMap<ContainerId, Held>,
    asks: BTreeMap<i64, (Amount, Vec<String>)>,
    master: Dispatcher,
    saved: Vec<Entry>,
    /// A host that is listed as running, and grants nothing.
    dead: Option<usize>,
    /// No container gets its files.
    unreadable: bool,
    now: Now,
    made: i64,
}

fn host(name: &str, cores: u64, gib: u64, transient: bool) -> Host {
    let capacity = Resources { cpu: Cpu(cores * Cpu::ONE.0), memory_bytes: gib * GIB, ..Resources::default() };
    Host { host: name.into(), state: Host::RUNNING, wharf: Some("1".into()), transient, capacity, ..Host::default() }
}

fn master(spec: &Arc<Spec>, saved: &[Entry], counts_cpu: bool) -> Dispatcher {
    let mut book = Book::new(spec.clone());
    saved.iter().for_each(|entry| book.apply(entry));
    let (maximum, headroom) = (Amount { memory: 8 * GIB, cpu: 4_000 }, Amount { memory: 1 << 50, cpu: 1 << 50 });
    Dispatcher::new(book, Rules { step_bytes: GIB, maximum, counts_cpu, headroom })
}

impl World {
    fn new(members: &[String], hosts: Vec<Host>, counts_cpu: bool) -> Self {
        let job = members.iter().map(|each| format!("[[allocations]]\n{each}\ncontainers = [{{ command = ['x'] }}]\n"));
        let (members, _) = admission::members(&mut toml::from_str(&job.collect::<String>()).unwrap()).unwrap();
        let settings = Settings::read(&Conf::of([("fs.defaultFS", "file:///")])).unwrap();
        let spec = Arc::new(Spec { members, settings, ..Spec::default() });
        let (held, asks, saved, dead, unreadable, now, made) = Default::default();
        Self { master: master(&spec, &[], counts_cpu), spec, hosts, held, asks, saved, dead, unreadable, now, made }
    }

    fn used(&self, host: usize) -> Amount {
        self.held.values().filter(|held| held.host == host).fold(Amount::default(), |sum, held| sum + held.size)
    }

    fn running(&self) -> Vec<(ContainerId, u64)> {
        let of = |(id, held): (&ContainerId, &Held)| {
            held.tasks.iter().filter(|(_, done)| !**done).map(|(task, _)| (*id, *task)).collect::<Vec<_>>()
        };
        self.held.iter().flat_map(of).collect()
    }

    fn running_by_host(&self) -> Vec<usize> {
        (0..self.hosts.len())
            .map(|host| self.running().iter().filter(|(id, _)| self.held[id].host == host).count())
            .collect()
    }

    /// One heartbeat, in which the ResourceManager grants all that fits.
    fn beat(&mut self) {
        self.now.moment = self.now.moment + Duration::from_millis(400);
        let surveyed =
            (0..).zip(&self.hosts).map(|(index, host)| Host { allocated: self.used(index).into(), ..host.clone() });
        self.master.set_hosts(surveyed.collect());
        for change in self.master.review(self.now) {
            self.asks
                .insert(change.request_id, (change.size, change.hosts.into_iter().map(|(host, _)| host).collect()));
            self.asks.retain(|id, _| *id != change.request_id || change.count > 0);
        }
        self.carry_out();
        for (request_id, (size, names)) in self.asks.clone() {
            let fits = |index: &usize| {
                let free = Amount::from(&self.hosts[*index].capacity) - self.used(*index);
                names.contains(&self.hosts[*index].host) && size - free == Amount::default()
            };
            let Some(host) = (0..self.hosts.len()).filter(|index| self.dead != Some(*index)).find(fits) else {
                continue;
            };
            self.made += 1;
            let id = ContainerId { number: self.made, ..ContainerId::default() };
            self.asks.remove(&request_id);
            self.held.insert(id, Held { host, size, tasks: BTreeMap::new(), stopped: false });
            assert!(
                self.master
                    .granted(request_id, Grant { id, host: self.hosts[host].host.clone(), size }, self.now)
                    .is_some()
            );
            if self.unreadable {
                self.master.completed(id, Outcome::without_status(Reason::Lost, "the file is gone"), true, self.now);
            } else if self.hosts[host].wharf.is_none() {
                self.master.worker_listens(id, 1);
            }
            self.master.ready(id, self.now);
            self.carry_out();
        }
    }

    fn beat_for(&mut self, seconds: u64) {
        let end = self.now.moment + Duration::from_secs(seconds);
        while self.now.moment < end {
            self.beat();
        }
    }

    fn carry_out(&mut self) {
        while !self.master.effects.is_empty() {
            let effect = self.master.effects.remove(0);
            match effect {
                Effect::Run { task, holding } => self.start(task, holding),
                Effect::Stop { holding, .. } => {
                    self.held.get_mut(&holding).into_iter().for_each(|held| held.stopped = true)
                }
                Effect::Check { holding, tasks, ended } => {
                    let running = tasks.into_iter().filter(|task| !self.held[&holding].tasks[task]);
                    running.for_each(|task| self.master.still_runs(holding, task, ended, self.now));
                }
                Effect::Release(id) => _ = self.held.remove(&id),
            }
        }
    }

    /// Every rule that a start must keep.
    fn start(&mut self, task: u64, id: ContainerId) {
        assert!(
            !self.saved.iter().any(|entry| matches!(entry, Entry::Ended(ended, _) if *ended == task)),
            "{task} ran again"
        );
        assert!(self.running().iter().all(|(_, other)| *other != task), "{task} runs twice at once");
        assert_eq!(self.held.get_mut(&id).unwrap().tasks.insert(task, false), None, "its name is taken");
        let member_of = |task: u64| &self.spec.members[self.spec.member_of(task).unwrap()];
        let (member, held, running) = (member_of(task), &self.held[&id], self.running());
        assert!(self.hosts[held.host].takes(member.long_lived));
        let is_its_worker = |entry: &Entry| matches!(entry, Entry::Worker { container, .. } if *container == id);
        assert!(
            self.hosts[held.host].wharf.is_some() || self.saved.iter().any(is_its_worker),
            "no master could find it"
        );
        let beside = running.iter().filter(|(other, _)| *other == id);
        assert!(beside.map(|(_, task)| member_of(*task).resources.memory_bytes).sum::<u64>() <= held.size.memory);
        let on_host =
            running.iter().filter(|(other, _)| self.held[other].host == held.host).map(|(_, task)| member_of(*task));
        let cpu: u64 =
            on_host.filter(|other| other.long_lived || !member.long_lived).map(|other| other.resources.cpu.0).sum();
        assert!(cpu <= self.hosts[held.host].capacity.cpu.0);
        let siblings = running.iter().filter(|(_, other)| member.tasks().contains(other)).count();
        assert!(member.at_once.is_none_or(|most| siblings <= most as usize));
        for earlier in member.after.iter().filter_map(|each| each.target.member()) {
            assert_eq!(self.master.book.may_start(earlier), 0, "it overtook what it waits for");
        }
    }

    fn finish(&mut self, id: ContainerId, task: u64) {
        let held = self.held.get_mut(&id).unwrap();
        held.tasks.insert(task, true);
        let outcome =
            if held.stopped { Outcome::without_status(Reason::Stopped, "stopped") } else { Outcome::exited(0) };
        let report = Report::new(outcome, held.stopped);
        self.master.finished(id, task, vec![report], false, self.now);
        self.carry_out();
    }

    /// The node runs some of a task's followers after it, and may be left in the middle of the last.
    fn run_on(&mut self, id: ContainerId, first: u64, random: &mut Rng) {
        let followers = self.master.followers(id, first, 8);
        let (mut last, mut count) = (first, 0);
        for task in followers.take(random.usize(..9)) {
            self.held.get_mut(&id).unwrap().tasks.insert(last, true);
            self.start(task, id);
            (last, count) = (task, count + 1);
        }
        let goes_on = random.bool();
        self.held.get_mut(&id).unwrap().tasks.insert(last, !goes_on);
        if random.u8(..20) == 0 {
            return self.replace_master();
        }
        let success = |_| Report::new(Outcome::exited(0), false);
        self.master.finished(id, first, (0..count + usize::from(!goes_on)).map(success).collect(), goes_on, self.now);
        self.carry_out();
    }

    fn save(&mut self) {
        let (entries, counts) = self.master.take_unsaved();
        self.saved.extend(entries);
        self.master.saved(&counts, self.now);
        self.carry_out();
    }

    fn preempt(&mut self, id: ContainerId) {
        self.held.remove(&id);
        self.master.completed(id, Outcome::without_status(Reason::Preempted, "preempted"), false, self.now);
        self.carry_out();
    }

    fn replace_master(&mut self) {
        self.master = master(&self.spec, &self.saved, self.master.rules.counts_cpu);
        self.asks.clear();
        // One whose worker is not on record can't be reached, and is given back.
        self.held.retain(|id, held| self.hosts[held.host].wharf.is_some() || self.master.book.workers.contains_key(id));
        for (id, held) in &self.held {
            self.master.inherit(Grant { id: *id, host: self.hosts[held.host].host.clone(), size: held.size }, self.now);
        }
        for (id, held) in self.held.clone() {
            let (wanted, _) = self.master.adopt(id, &held.tasks.keys().copied().collect(), self.now);
            wanted.into_iter().filter(|task| held.tasks[task]).for_each(|task| self.finish(id, task));
            self.master.ready(id, self.now);
            self.carry_out();
        }
    }
}

fn random_world(random: &mut Rng) -> World {
    let member = |index: usize| {
        let after =
            if index > 0 && random.bool() { format!("after = ['m{}']", random.usize(..index)) } else { String::new() };
        let (cpu, memory) = (random.choice([0.25, 1.0, 2.0]).unwrap(), random.choice(["64M", "1G", "1500M"]).unwrap());
        let (count, at_once, long_lived) = (random.u32(1..25), random.u32(1..30), random.u8(..4) == 0);
        format!(
            "name = 'm{index}'\narray = '1-{count}%{at_once}'\nresources = {{ cpu = {cpu}, memory = '{memory}' }}\n\
             constraints = {{ long_lived = {long_lived} }}\n{after}"
        )
    };
    let members: Vec<_> = (0..3).map(member).collect();
    let mut hosts: Vec<_> = (0..random.usize(1..5))
        .map(|index| host(&format!("h{index}"), random.u64(2..9), random.u64(2..12), index > 0 && random.bool()))
        .collect();
    hosts.iter_mut().filter(|_| random.bool()).for_each(|host| host.wharf = None);
    World::new(&members, hosts, random.bool())
}

#[test]
fn every_task_gets_one_result_within_the_rules_whatever_dies() {
    for seed in 0..300 {
        let mut random = Rng::with_seed(seed);
        let mut world = random_world(&mut random);
        let stop_at = (seed % 5 == 0).then(|| random.usize(..200));
        for step in 0.. {
            assert!(step < 5_000, "seed {seed} is stuck: {:?}", world.master.status());
            match (random.u8(..100), random.choice(world.running())) {
                (0, _) if step < 500 => world.replace_master(),
                (1..3, Some((id, _))) if step < 500 => world.preempt(id),
                (3..15, _) => world.save(),
                (15..25, Some((id, task))) => _ = world.master.began(id, task),
                (25..40, Some((id, task))) if !world.held[&id].stopped => world.run_on(id, task, &mut random),
                (40..70, Some((id, task))) => world.finish(id, task),
                _ => world.beat(),
            }
            if stop_at == Some(step) {
                world.master.stop(StopOrder { by: "ann".into(), grace: None }, world.now);
                world.save();
            }
            if world.master.book.has_ended() {
                break;
            }
        }
        world.save();
        let (counts, replayed) = (world.master.book.counts(), master(&world.spec, &world.saved, false).book.counts());
        assert_eq!(counts, replayed, "seed {seed}");
        assert_eq!(counts.succeeded + stop_at.map_or(0, |_| counts.stopped), counts.total, "seed {seed}");
        (0..20).for_each(|_| world.beat());
        assert!(world.held.is_empty() && world.asks.is_empty(), "seed {seed} holds on");
    }
}

fn three_hosts() -> Vec<Host> {
    vec![host("a", 4, 8, false), host("b", 4, 4, false), host("c", 4, 16, true)]
}

#[test]
fn services_spread_and_move_only_once_there_is_a_place() {
    let mut world = World::new(&["array = '1-4'\nconstraints = { long_lived = true }".into()], three_hosts(), false);
    world.beat();
    assert_eq!(world.running_by_host(), [2, 2, 0]);
    world.hosts.iter_mut().for_each(|host| host.state = Host::DRAINING);
    (0..5).for_each(|_| world.beat());
    assert!(world.held.values().all(|held| !held.stopped));
    world.hosts[0].state = Host::RUNNING;
    (0..5).for_each(|_| world.beat());
    let leaving: Vec<_> = world.running().into_iter().filter(|(id, _)| world.held[id].stopped).collect();
    leaving.into_iter().for_each(|(id, task)| world.finish(id, task));
    assert_eq!(world.running_by_host(), [4, 0, 0]);
    assert_eq!(world.master.status().cluster.lost_attempts, 2);
}

#[test]
fn a_large_array_takes_one_container_a_host_and_gives_back_what_it_is_done_with() {
    let mut world = World::new(&["array = '1-2000'\nresources = { memory = '200M' }".into()], three_hosts(), false);
    world.beat();
    assert_eq!((world.running_by_host(), world.held.len()), (vec![4, 4, 4], 3));
    while let [.., _, (id, task)] = world.running()[..] {
        world.finish(id, task);
        world.save();
    }
    (0..5).for_each(|_| world.beat());
    assert_eq!((world.held.len(), world.made), (1, 3));
}

#[test]
fn tasks_fail_once_no_host_can_start_a_container() {
    let mut world = World::new(&["array = '1-5'".into()], three_hosts(), false);
    world.unreadable = true;
    world.beat_for(180);
    let failure = world.master.status().application.first_failure.unwrap().outcome;
    assert_eq!(
        (failure.reason, failure.message.as_str()),
        (Reason::FailedToStart, "no node can start it: the file is gone")
    );
}

#[test]
fn no_task_fails_of_an_outage_that_fails_many_containers_at_once() {
    for seconds in [1, 30, 70, 115] {
        let services = "array = '1-24'\nresources = { cpu = 0.25 }\nconstraints = { long_lived = true }";
        let mut world = World::new(&[services.into()], vec![host("a", 8, 32, false), host("b", 8, 32, false)], false);
        world.unreadable = true;
        world.beat_for(seconds);
        world.unreadable = false;
        world.beat_for(seconds + 1);
        assert_eq!(world.running().len(), 24, "after {seconds} s");
    }
}

#[test]
fn waiting_tasks_do_not_fail_while_a_container_still_runs_their_like() {
    let mut world = World::new(&["array = '1-50'".into()], vec![host("a", 2, 8, false)], false);
    world.beat();
    (world.hosts[0], world.unreadable) = (host("a", 8, 8, false), true);
    world.beat_for(600);
    let counts = world.master.book.counts();
    assert_eq!((counts.running, counts.failed), (2, 0));
}

#[test]
fn a_dead_host_that_is_still_listed_is_passed_over() {
    let mut world = World::new(&[String::new()], three_hosts(), false);
    world.dead = Some(2);
    (0..20).for_each(|_| world.beat());
    assert_eq!(world.running_by_host(), [1, 0, 0]);
}

#[test]
fn a_task_above_its_queues_maximum_fails_and_holds_up_no_other() {
    let mut world = World::new(&["resources = { memory = '9G' }".into(), String::new()], three_hosts(), false);
    world.beat();
    let failure = world.master.status().application.first_failure.unwrap().outcome;
    assert_eq!((failure.message.as_str(), world.running().len()), ("its queue grants at most 4 CPU, 8 GiB at once", 1));
}

#[test]
fn batch_tasks_make_way_for_a_service_that_lacks_memory() {
    let members = ["name = 'first'", "array = '1-1000'", "after = ['first']\nconstraints = { long_lived = true }"];
    let mut world = World::new(&members.map(String::from), vec![host("a", 8, 4, false)], false);
    for _ in 0..30 {
        world.beat();
        world.running().into_iter().filter(|(_, task)| *task <= 1_001).for_each(|(id, task)| world.finish(id, task));
        world.save();
    }
    assert!(world.running().iter().any(|(_, task)| *task == 1_002));
}

#[test]
fn a_node_is_not_fed_until_it_forgets_a_result_that_is_still_being_read() {
    let mut world =
        World::new(&["array = '1-9000'\nresources = { memory = '1M' }".into()], vec![host("a", 2, 4, false)], false);
    world.beat();
    let (id, slow) = world.running()[0];
    let run_others = |world: &mut World, most| {
        for count in 0..most {
            let Some((_, task)) = world.running().into_iter().find(|(_, task)| *task != slow) else { return count };
            world.finish(id, task);
            world.save();
        }
        most
    };
    assert_eq!(run_others(&mut world, 1_500), 1_500);
    world.held.get_mut(&id).unwrap().tasks.insert(slow, true);
    assert!(run_others(&mut world, 1_500) < limits::FINISHED_CONTAINERS);
    world.finish(id, slow);
    assert_eq!(world.running().len(), 2);
}

#[test]
fn a_follower_is_held_for_as_long_as_the_task_before_it() {
    let mut world = World::new(&["array = '1-1000'".into()], vec![host("a", 1, 4, false)], false);
    world.beat();
    let (id, task) = world.running()[0];
    let followers = world.master.followers(id, task, 3);
    assert_eq!(followers.clone().filter(|follower| world.master.holds(id, *follower)).count(), 3);
    assert!(!world.master.holds(id, followers.end));
    world.master.completed(id, Outcome::without_status(Reason::Lost, "its node was lost"), false, world.now);
    (0..20).for_each(|_| world.beat());
    assert!(!world.master.holds(id, followers.start));
}

//! Order, backfill, limits and refusals.

use super::*;

#[test]
fn a_whole_node_request_starts_once_the_work_before_it_ends() {
    let mut bench = Bench::new(policy(4.0, 0));
    let running: Vec<_> = (0..4).map(|_| bench.run(guaranteed(1.0, 0))).collect();
    let whole = bench.submit(guaranteed(4.0, 0));
    for id in running {
        bench.submit(guaranteed(1.0, 0));
        assert_eq!(bench.granted(), []);
        bench.free(id);
    }
    assert_eq!(bench.granted(), [whole]);
}

#[test]
fn a_large_holder_is_not_starved_by_a_stream_of_small_users() {
    let mut bench = Bench::new(policy(4.0, 0));
    bench.run(guaranteed(2.0, 0));
    let mut small = bench.run(Demand { user: 1, ..guaranteed(1.0, 0) });
    let large = bench.submit(guaranteed(2.0, 0));
    let mut minutes = (1..).take_while(|minute| {
        bench.pass(60);
        bench.submit(Demand { user: 1 + minute % 5, ..guaranteed(1.0, 0) });
        bench.free(small);
        small = bench.granted()[0];
        small != large
    });
    assert_eq!(minutes.nth(40), None, "half the node is a handicap of half an hour");
}

#[test]
fn cpu_only_work_passes_a_head_that_waits_for_memory() {
    let mut bench = Bench::new(policy(2.0, 1024));
    let holder = bench.run(guaranteed(1.0, 768));
    let head = bench.submit(guaranteed(1.0, 512));
    for size in 0..1_000 {
        bench.submit(guaranteed(1.0, 300 + size % 700));
    }
    let short = bench.run(guaranteed(1.0, 0));
    bench.free(short);
    bench.run(guaranteed(1.0, 0));
    assert_eq!(bench.waiting(head).reason, "waiting for memory: needs 512 MiB; 256 MiB is free");
    bench.free(holder);
    assert_eq!(bench.granted(), [head]);
}

#[test]
fn stated_times_let_short_work_use_what_is_kept_for_the_head() {
    let mut bench = Bench::new(policy(2.0, 0));
    bench.run(Demand { expect: seconds(60), ..guaranteed(1.0, 0) });
    let head = bench.submit(guaranteed(2.0, 0));
    let unknown = bench.submit(guaranteed(1.0, 0));
    bench.submit(Demand { time_limit: seconds(100), ..guaranteed(1.0, 0) });
    let short = bench.run(Demand { time_limit: seconds(5), ..guaranteed(1.0, 0) });
    bench.free(short);
    assert!(bench.waiting(unknown).reason.contains(&format!("behind request {head}")));
    bench.pass(58);
    bench.submit(Demand { time_limit: seconds(5), ..guaranteed(1.0, 0) });
    assert_eq!(bench.granted(), []);
}

#[test]
fn backfill_never_delays_the_head() {
    let mut backfilled = 0;
    for seed in 0..1_000 {
        let [alone, followed] = [0, 20].map(|followers| {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut bench = Bench::new(policy(8.0, 8));
            let mut work = |most_cpu, most_mib| {
                let time = random.u64(1..30);
                let size = guaranteed(random.u64(..=most_cpu) as f64, random.u64(..=most_mib));
                (Demand { expect: seconds(time).filter(|_| random.bool()), ..size }, time)
            };
            let mut ends: Vec<_> = (0..4).map(|_| work(2, 2)).map(|(demand, time)| (bench.run(demand), time)).collect();
            let head = bench.submit(work(8, 8).0);
            let times: HashMap<_, _> =
                (0..followers).map(|_| work(2, 1)).map(|(demand, time)| (bench.submit(demand), time)).collect();
            (0..).find(|&second| {
                ends.extract_if(.., |(_, end)| *end == second).for_each(|(id, _)| bench.free(id));
                let granted = bench.granted();
                bench.pass(1);
                granted.contains(&head) || {
                    backfilled += granted.len();
                    ends.extend(granted.iter().map(|id| (*id, second + times[id])));
                    false
                }
            })
        });
        assert_eq!(alone, followed, "seed {seed}");
    }
    assert!(backfilled > 1_000, "only {backfilled} passed the head");
}

#[test]
fn order_is_priority_then_fair_share_then_arrival() {
    let mut bench = Bench::new(policy(2.0, 0));
    let flood = bench.array(guaranteed(1.0, 0), 100);
    let mut running = bench.granted();
    let later = bench.submit(guaranteed(1.0, 0));
    let other = bench.submit(Demand { user: 7, ..guaranteed(1.0, 0) });
    let urgent = bench.submit(Demand { priority: 1, ..guaranteed(1.0, 0) });
    let rows = |bench: &mut Bench, user| -> Vec<_> {
        bench.scheduler.order(bench.now, 10, user).into_iter().map(|(row, tasks, _)| (row, tasks)).collect()
    };
    assert_eq!(rows(&mut bench, None), [(urgent, 1), (other, 1), (flood, 98), (later, 1)]);
    assert_eq!(rows(&mut bench, Some(7)), [(other, 1)]);
    for expected in [urgent, other, AllocationId(flood.0 + 2)] {
        bench.free(running.remove(0));
        running.extend(bench.granted());
        assert_eq!(running[1], expected);
    }
}

#[test]
fn an_array_goes_lowest_first_and_at_once_holds_up_nobody_else() {
    let mut bench = Bench::new(policy(4.0, 0));
    let demand = Demand { at_once: Some(2), ..guaranteed(1.0, 0) };
    let row = bench.array(demand.clone(), 10_000_000);
    bench.scheduler.cancel(row, Some(AllocationId(2)));
    assert_eq!(bench.scheduler.upcoming(3), [(row, 1..2), (row, 3..5)]);
    assert_eq!(bench.granted(), [AllocationId(1), AllocationId(3)]);
    bench.run(guaranteed(2.0, 0));
    bench.free(row);
    bench.scheduler.enqueue(row, Arc::new(demand), 1..2, bench.now);
    assert_eq!(bench.granted(), [row]);
    bench.scheduler.cancel(row, None);
    assert_eq!(bench.scheduler.summary(bench.now).length, 0);
}

#[test]
fn a_capped_user_waits_in_order_and_holds_up_nobody_else() {
    let mut bench = Bench::new(Policy { user_cpu: Some(Cpu(2_000)), ..policy(4.0, 0) });
    let first = bench.run(guaranteed(1.0, 0));
    let large = bench.submit(guaranteed(2.0, 0));
    bench.submit(guaranteed(1.0, 0));
    bench.run(Demand { user: 1, ..guaranteed(2.0, 0) });
    assert!(bench.waiting(large).reason.contains("cap per user"));
    bench.free(first);
    assert_eq!(bench.granted(), [large]);
}

#[test]
fn long_lived_work_is_capped_and_groups_run_apart() {
    let mut bench = Bench::new(Policy { max_long_lived: Some(1), ..policy(8.0, 0) });
    let service = Constraints { long_lived: Some(true), apart: None };
    let apart = Constraints { long_lived: None, apart: "web".parse().ok() };
    for constraints in [service, apart.clone()] {
        let demand = Demand { constraints, ..guaranteed(1.0, 0) };
        let first = bench.run(demand.clone());
        let second = bench.submit(demand);
        bench.run(guaranteed(1.0, 0));
        bench.free(first);
        assert_eq!(bench.granted(), [second]);
    }
    bench.run(Demand { user: 1, constraints: apart, ..guaranteed(1.0, 0) });
}

#[test]
fn what_can_never_run_is_refused_with_the_cause() {
    let node = Policy { transient: true, user_mem: Some(Size::mib(4096)), max_queue: 1, ..policy(4.0, 8192) };
    let mut bench = Bench::new(node);
    let service = Constraints { long_lived: Some(true), apart: None };
    for (demand, code, words) in [
        (guaranteed(1.0, 12 << 10), Code::ExceedsCapacity, "asked for 12 GiB; this node has 8 GiB"),
        (opportunistic(4.5, 0), Code::ExceedsCapacity, "asked for 4.5 CPU; this node has 4 CPU"),
        (guaranteed(1.0, 6 << 10), Code::ExceedsCapacity, "user_mem"),
        (Demand { resources: with_gpus(resources(1.0, 0), 1), ..Demand::default() }, Code::ExceedsCapacity, "no gpu"),
        (Demand { constraints: service, ..Demand::default() }, Code::Unsatisfiable, "transient"),
    ] {
        let refusal = bench.scheduler.check(&demand).unwrap_err();
        assert!(refusal.code == code && refusal.message.contains(words), "{refusal:?}");
    }
    bench.array(guaranteed(9.0, 0), 50);
    assert_eq!(bench.scheduler.has_room(1).unwrap_err().code, Code::QueueFull);
    // One that was queued before the node shrank holds up nothing.
    bench.run(guaranteed(4.0, 0));
}

#[test]
fn yarn_has_its_share_and_never_waits_for_cpu() {
    let mut bench = Bench::new(Policy { outside_share: Some(resources(2.0, 4096)), ..policy(3.0, 4096) });
    assert!(bench.scheduler.check(&guaranteed(1.0, 1)).unwrap_err().message.contains("yarn.nodemanager.resource.*"));
    let idle = bench.run(opportunistic(3.0, 0));
    let outside = Demand { outside: true, ..guaranteed(2.0, 1024) };
    let granted: Vec<_> = (0..4).map(|_| bench.run(outside.clone())).collect();
    bench.run(guaranteed(1.0, 0));
    bench.submit(guaranteed(1.0, 0));
    let fifth = bench.submit(outside);
    bench.free(idle);
    assert_eq!(bench.granted(), []);
    bench.free(granted[0]);
    assert_eq!(bench.granted(), [fifth]);
}

#[test]
fn a_closed_node_still_starts_what_was_granted_outside() {
    let share = policy(1.0, 1_024).capacity;
    let mut bench = Bench::new(Policy { outside_share: Some(share), ..policy(2.0, 2_048) });
    bench.scheduler.set_closed(Some("unhealthy".into()));
    bench.submit(guaranteed(1.0, 512));
    let outside = bench.submit(Demand { outside: true, ..guaranteed(1.0, 512) });
    assert_eq!(bench.granted(), [outside]);
}

#[test]
fn a_closed_node_grants_nothing_and_says_why() {
    let mut bench = Bench::new(policy(1.0, 0));
    bench.scheduler.set_closed(Some("draining".into()));
    let id = bench.submit(guaranteed(1.0, 0));
    assert_eq!(bench.granted(), []);
    assert_eq!(bench.waiting(id), Waiting { reason: "draining".into(), estimated_wait_seconds: None });
    bench.scheduler.set_closed(None);
    assert_eq!(bench.granted(), [id]);
}

#[test]
fn growth_takes_only_what_is_free_and_not_kept_for_the_head() {
    let mut bench = Bench::new(policy(4.0, 0));
    let [first, second] = [(); 2].map(|()| bench.run(guaranteed(1.0, 0)));
    assert_eq!(bench.resize(first, guaranteed(4.0, 0)).unwrap_err().code, Code::Conflict);
    let head = bench.submit(guaranteed(3.0, 0));
    assert!(bench.resize(first, guaranteed(2.0, 0)).unwrap_err().message.contains("first in the queue"));
    bench.resize(head, guaranteed(2.0, 0)).unwrap();
    assert_eq!(bench.granted(), [head]);
    bench.resize(second, opportunistic(1.0, 0)).unwrap();
    bench.resize(first, guaranteed(2.0, 0)).unwrap();
    assert_eq!(bench.scheduler.load(Class::Guaranteed), (2, resources(4.0, 0)));
}

#[test]
fn work_taken_ahead_is_overtaken_by_whatever_would_have_gone_before_it() {
    let one = guaranteed(1.0, 1);
    let overtakes = |change: &dyn Fn(&mut Bench, [AllocationId; 2])| {
        let mut bench = Bench::new(policy(2.0, 8));
        let (running, earlier) = ([bench.run(one.clone()), bench.run(one.clone())], bench.submit(one.clone()));
        bench.scheduler.cancel(earlier, None);
        let next = bench.submit(one.clone());
        assert_eq!(bench.scheduler.heirs(running[0]).collect::<Vec<_>>(), [next]);
        bench.scheduler.take_ahead(next, next);
        change(&mut bench, [running[1], earlier]);
        bench.scheduler.is_overtaken()
    };
    assert!(!overtakes(&|_, _| ()));
    assert!(!overtakes(&|bench, _| _ = bench.submit(one.clone())));
    assert!(!overtakes(&|bench, _| _ = bench.submit(opportunistic(1.0, 1))));
    assert!(overtakes(&|bench, _| _ = bench.submit(Demand { user: 1, ..one.clone() })));
    assert!(overtakes(&|bench, _| _ = bench.submit(Demand { priority: 1, ..one.clone() })));
    assert!(overtakes(&|bench, [_, row]| bench.scheduler.enqueue(row, Arc::new(one.clone()), row.alone(), bench.now)));
    assert!(overtakes(&|bench, [other, _]| bench.free(other)));
    assert!(overtakes(&|bench, _| bench.scheduler.set_closed(Some("draining".into()))));
}

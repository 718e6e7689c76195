//! Victims and lending.

use super::*;

/// The victims with their action and grace, and the ids granted or resumed.
fn outcome(bench: &mut Bench) -> (Vec<(AllocationId, Action, bool)>, Vec<AllocationId>) {
    let (mut victims, mut started) = (Vec::new(), Vec::new());
    for decision in bench.decide() {
        match decision {
            Decision::Preempt { id, action, grace, .. } => victims.push((id, action, grace)),
            Decision::Grant { id, .. } | Decision::Resume { id } => started.push(id),
        }
    }
    (victims, started)
}

#[test]
fn one_gibibyte_takes_one_victim_of_four_and_the_youngest() {
    let mut bench = Bench::new(policy(4.0, 4096));
    let [.., youngest] = [(); 4].map(|()| {
        bench.pass(1);
        bench.run(opportunistic(1.0, 1024))
    });
    let id = bench.submit(guaranteed(1.0, 1024));
    assert_eq!(outcome(&mut bench), (vec![(youngest, Action::Requeue, false)], vec![]));
    assert_eq!(bench.waiting(id).reason, "waiting for preempted work to stop");
    bench.free(youngest);
    assert_eq!(bench.granted(), [id]);
}

#[test]
fn one_large_victim_is_taken_before_two_small_ones() {
    let mut bench = Bench::new(policy(4.0, 4096));
    let large = bench.run(Demand { requeueable: false, ..opportunistic(1.0, 2048) });
    bench.pass(100);
    bench.run(opportunistic(1.0, 1024));
    bench.run(opportunistic(1.0, 1024));
    bench.submit(guaranteed(1.0, 2048));
    assert_eq!(outcome(&mut bench).0, [(large, Action::Kill, false)]);
}

#[test]
fn a_cpu_shortage_makes_victims_by_their_own_choice_and_nobody_waits() {
    for (on_preempt, process_less, action) in [
        (OnPreempt::Auto, false, None),
        (OnPreempt::Pause, false, Some(Action::Pause)),
        (OnPreempt::Requeue, false, Some(Action::Requeue)),
        (OnPreempt::Kill, false, Some(Action::Kill)),
        (OnPreempt::Auto, true, Some(Action::Kill)),
    ] {
        let mut bench = Bench::new(policy(1.0, 1024));
        let victim =
            bench.run(Demand { on_preempt, process_less, requeueable: !process_less, ..opportunistic(1.0, 512) });
        let id = bench.submit(guaranteed(1.0, 512));
        assert_eq!(outcome(&mut bench), (Vec::from_iter(action.map(|action| (victim, action, true))), vec![id]));
    }
}

#[test]
fn paused_work_resumes_before_new_work_and_is_stopped_for_its_memory() {
    let mut bench = Bench::new(policy(1.0, 1024));
    let victim = bench.run(Demand { on_preempt: OnPreempt::Pause, ..opportunistic(1.0, 512) });
    bench.submit(opportunistic(1.0, 0));
    let id = bench.submit(guaranteed(1.0, 0));
    bench.decide();
    bench.free(id);
    assert_eq!(bench.decide(), [Decision::Resume { id: victim }]);
    bench.submit(guaranteed(0.5, 0));
    assert_eq!(outcome(&mut bench).0, [(victim, Action::Pause, true)]);
    bench.submit(guaranteed(0.5, 1024));
    assert_eq!(outcome(&mut bench).0, [(victim, Action::Requeue, false)]);
}

#[test]
fn a_victim_keeps_its_grace_while_it_uses_nothing_that_is_needed() {
    let mut bench = Bench::new(policy(2.0, 1024));
    let victim = bench.run(opportunistic(1.0, 1024));
    bench.observe(victim, 1.0, 10);
    let id = bench.submit(guaranteed(1.0, 512));
    assert_eq!(outcome(&mut bench), (vec![(victim, Action::Requeue, true)], vec![id]));
    bench.observe(victim, 1.0, 600);
    assert_eq!(outcome(&mut bench).0, [(victim, Action::Requeue, false)]);
}

#[test]
fn work_on_its_way_out_is_hurried_in_place_of_another_victim() {
    let mut bench = Bench::new(Policy { capacity: with_gpus(resources(4.0, 0), 2), ..policy(0.0, 0) });
    let gpu = Demand { resources: with_gpus(resources(1.0, 0), 1), ..opportunistic(0.0, 0) };
    let [_, stopping] = [(); 2].map(|()| bench.run(gpu.clone()));
    bench.scheduler.releasing(stopping);
    let id = bench.submit(Demand { class: Class::Guaranteed, ..gpu });
    assert_eq!(outcome(&mut bench), (vec![(stopping, Action::Kill, false)], vec![]));
    bench.free(stopping);
    assert_eq!(bench.decide(), [Decision::Grant { id, row: id, devices: [("gpu".into(), vec![1])].into() }]);
}

#[test]
fn cpu_is_lent_after_ten_idle_seconds_but_never_from_a_process_less_grant() {
    for process_less in [false, true] {
        let mut bench = Bench::new(policy(1.0, 1024));
        let lender = bench.run(Demand { process_less, ..guaranteed(1.0, 1024) });
        bench.submit(opportunistic(0.0, 1));
        let borrower = bench.submit(opportunistic(1.0, 0));
        for second in 0..15 {
            bench.observe(lender, if second == 5 { 0.9 } else { 0.02 }, 1);
            assert_eq!(bench.granted(), [], "second {second}");
            bench.pass(1);
        }
        bench.observe(lender, 0.02, 1);
        assert_eq!(bench.granted(), Vec::from_iter((!process_less).then_some(borrower)));
    }
}

#[test]
fn a_lender_that_wakes_takes_its_memory_back() {
    let mut bench = Bench::new(Policy { overcommit: Overcommit::All, ..policy(2.0, 1024) });
    let lender = bench.run(guaranteed(1.0, 1024));
    bench.observe(lender, 0.0, 100);
    bench.pass(10);
    bench.observe(lender, 0.0, 100);
    let borrower = bench.run(opportunistic(1.0, 512));
    bench.observe(lender, 0.0, 500);
    assert_eq!(bench.decide(), []);
    bench.observe(lender, 0.0, 600);
    assert_eq!(outcome(&mut bench).0, [(borrower, Action::Requeue, false)]);
}

#[test]
fn borrowers_survive_a_restart() {
    let mut bench = Bench::new(Policy { overcommit: Overcommit::All, ..policy(1.0, 1024) });
    let borrower = Demand { on_preempt: OnPreempt::Kill, ..opportunistic(1.0, 512) };
    for (id, demand) in [(AllocationId(1), guaranteed(1.0, 1024)), (AllocationId(2), borrower)] {
        bench.scheduler.restore(id, id, Arc::new(demand), Held::default());
    }
    for _ in 0..20 {
        bench.observe(AllocationId(1), 0.0, 1);
        assert_eq!(bench.decide(), []);
        bench.pass(1);
    }
}

#[test]
fn memory_pressure_sheds_by_use_and_stops_opportunistic_admission() {
    let mut bench = Bench::new(policy(8.0, 4096));
    let [service, hog, small] =
        [guaranteed(1.0, 0), opportunistic(1.0, 0), opportunistic(1.0, 1024)].map(|work| bench.run(work));
    for (id, mib) in [(service, 2000), (hog, 900), (small, 5)] {
        bench.observe(id, 1.0, mib);
    }
    let held_back = bench.submit(opportunistic(1.0, 0));
    for expected in [vec![(hog, Action::Requeue, false)], vec![]] {
        bench.scheduler.memory_short(100 * MIB, bench.now);
        assert_eq!(outcome(&mut bench), (expected, vec![]));
    }
    bench.scheduler.memory_short(0, bench.now);
    assert_eq!(bench.granted(), [held_back]);
}

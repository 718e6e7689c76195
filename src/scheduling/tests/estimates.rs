//! Estimated starts.

use super::*;

fn wait(bench: &mut Bench, row: AllocationId) -> Option<f64> {
    bench.waiting(row).estimated_wait_seconds
}

#[test]
fn estimates_follow_hints_and_limits_until_there_is_no_basis() {
    let mut bench = Bench::new(policy(1.0, 0));
    assert_eq!(bench.scheduler.summary(bench.now), QueueSummary { length: 0, estimated_wait_seconds: Some(0.0) });
    bench.run(Demand { expect: seconds(30), time_limit: seconds(3_600), ..guaranteed(1.0, 0) });
    bench.pass(10);
    let limited = bench.submit(Demand { time_limit: seconds(5), ..guaranteed(1.0, 0) });
    assert_eq!(bench.scheduler.summary(bench.now), QueueSummary { length: 1, estimated_wait_seconds: Some(25.0) });
    let [unknown, last] = [(); 2].map(|()| bench.submit(guaranteed(1.0, 0)));
    assert_eq!([limited, unknown, last].map(|row| wait(&mut bench, row)), [Some(20.0), Some(25.0), None]);
    assert_eq!(bench.scheduler.summary(bench.now).estimated_wait_seconds, None);
}

#[test]
fn like_commands_are_expected_to_take_as_long() {
    let mut bench = Bench::new(policy(1.0, 0));
    let first = bench.run(guaranteed(1.0, 0));
    let [_, third] = [(); 2].map(|()| bench.submit(guaranteed(1.0, 0)));
    assert_eq!(wait(&mut bench, third), None);
    bench.pass(7);
    bench.free(first);
    bench.decide();
    assert_eq!(wait(&mut bench, third), Some(7.0));
}

#[test]
fn a_row_far_back_is_estimated_from_the_pace_of_the_front() {
    let mut bench = Bench::new(policy(4.0, 0));
    let task = Demand { expect: seconds(2), ..guaranteed(1.0, 0) };
    bench.array(task.clone(), 1_000_000);
    bench.decide();
    let last = bench.submit(task);
    assert!((wait(&mut bench, last).unwrap() / 500_000.0 - 1.0).abs() < 0.02);
}

#[test]
fn each_of_ten_thousand_submissions_gets_an_estimate() {
    let mut bench = Bench::new(policy(2.0, 0));
    let task = Demand { expect: seconds(100), ..guaranteed(1.0, 0) };
    bench.run(Demand { resources: resources(2.0, 0), ..task.clone() });
    for _ in 0..9_999 {
        bench.now = bench.now + Duration::from_micros(200);
        let row = bench.submit(task.clone());
        bench.decide();
        assert!(wait(&mut bench, row).is_some());
    }
    let last = bench.submit(task);
    assert!((wait(&mut bench, last).unwrap() / 500_000.0 - 1.0).abs() < 0.02);
}

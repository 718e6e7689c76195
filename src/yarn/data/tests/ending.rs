use std::os::unix::fs::symlink;

use super::*;

const AGGREGATE: (&str, &str) = ("yarn.log-aggregation-enable", "true");
const UPLOADED: &str = "remote/logs/ada/bucket-logs-tfile/0012/application_1700000000000_0012/node_8041";

impl Bench {
    fn end(&self) {
        self.call(|data| data.application_ended(container().application()));
    }

    fn wait_until_tidy(&self, places: &Places) {
        let logs = places.log_dirs.iter().map(|path| path.parent().unwrap());
        let all: Vec<&Path> = logs.chain(places.application_dirs.iter().map(PathBuf::as_path)).collect();
        wait_until("all is deleted", || {
            all.iter().all(|path| !path.exists()) && fs::read_dir(self.root.path().join("ended")).unwrap().count() == 0
        });
    }

    fn uploaded(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.root.path().join(UPLOADED)).unwrap()).into()
    }
}

#[test]
fn logs_are_aggregated_by_their_patterns_and_no_link_is_read_or_deleted_through() {
    let bench = Bench::new(&[AGGREGATE]);
    let patterns = LogAggregationContext { include_pattern: None, exclude_pattern: Some("priv".into()) };
    let places = bench.launch(&LaunchContext::default(), Some(&patterns));
    let outsider = bench.outsider();
    bench.write(places.log.join("stdout"), "hello");
    bench.write(places.log.join("private"), "excluded");
    symlink(&outsider, places.log.join("stderr")).unwrap();
    symlink(outsider.parent().unwrap(), places.work.join("out")).unwrap();
    symlink(outsider.parent().unwrap(), places.log.with_file_name(CONTAINER.replace("000002", "000003"))).unwrap();

    bench.call(|data| data.container_ended(USER, container()));
    wait_until("the work directory is deleted", || !places.work.exists());
    bench.end();
    bench.wait_until_tidy(&places);
    let uploaded = bench.uploaded();
    assert!(uploaded.contains("hello") && !uploaded.contains("excluded") && !uploaded.contains("not yours"));
    assert!(outsider.exists());
    assert_eq!(bench.data.aggregation_reports(), [(container().application(), Ok(()))]);
}

#[test]
fn logs_that_could_not_be_aggregated_stay_and_are_uploaded_after_a_restart() {
    let bench = Bench::new(&[AGGREGATE]);
    let places = bench.launch(&LaunchContext::default(), None);
    bench.write(places.log.join("stdout"), "hello");
    let obstacle = bench.root.path().join("remote");
    fs::write(&obstacle, "").unwrap();
    bench.end();
    wait_until("the failure is reported", || {
        bench.data.aggregation_reports().iter().any(|(_, result)| result.is_err())
    });
    assert!(bench.get("/ws/v1/node/containers/ID/logs/stdout").1.contains("hello"));

    let bench = bench.restart(&[AGGREGATE]);
    fs::remove_file(obstacle).unwrap();
    bench.call(Data::sweep);
    bench.wait_until_tidy(&places);
    assert!(bench.uploaded().contains("hello"));
}

#[test]
fn without_aggregation_logs_are_served_until_the_retention_has_passed() {
    let bench = Bench::new(&[]);
    let places = bench.launch(&LaunchContext::default(), None);
    bench.write(places.log.join("stdout"), "hello");
    bench.end();
    wait_until("its directories are deleted", || places.application_dirs.iter().all(|path| !path.exists()));

    let bench = bench.restart(&[]);
    bench.call(Data::sweep);
    assert!(bench.get("/node/containerlogs/ID/ada/stdout").1.contains("hello"));
    let bench = bench.restart(&[("yarn.nodemanager.log.retain-seconds", "0")]);
    bench.call(Data::sweep);
    bench.wait_until_tidy(&places);
}

#[test]
fn the_sweep_ends_applications_that_nothing_remembers_and_spares_live_ones() {
    let bench = Bench::new(&[AGGREGATE]);
    let forgotten = bench.launch(&LaunchContext::default(), None);
    bench.write(forgotten.log.join("stdout"), "hello");
    let live: ContainerId = CONTAINER.replace("0012", "0013").parse().unwrap();
    let kept = bench.data.dirs().prepare(USER, live).unwrap();

    let bench = bench.restart(&[AGGREGATE]);
    bench.data.add(Application::bare(live.application(), USER.into()));
    bench.call(Data::sweep);
    bench.wait_until_tidy(&forgotten);
    assert!(bench.uploaded().contains("hello") && kept.work.exists() && kept.log.exists());
}

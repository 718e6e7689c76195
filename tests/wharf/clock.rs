//! Setting the wall clock changes no deadline.

use std::{
    fs,
    path::PathBuf,
    time::{Duration, Instant, SystemTime},
};

use wharfd::model::{ContainerState, Reason, Timestamp};

use crate::support::{Daemon, skip, until};

const SPAN: Duration = Duration::from_secs(4);

fn libfaketime() -> Option<PathBuf> {
    let places = fs::read_dir("/usr/lib")
        .ok()?
        .flatten()
        .map(|entry| entry.path())
        .chain(["/usr/lib".into(), "/usr/lib64".into()]);
    places.map(|place| place.join("faketime/libfaketime.so.1")).find(|library| library.exists())
}

/// A deadline on the wall clock would come at once after one step, and long after the test's patience after the other.
#[test]
fn a_backoff_a_lease_and_a_grace_each_last_their_time_when_the_clock_steps_an_hour() {
    let Some(library) = libfaketime() else { return skip("libfaketime is not installed") };
    for step in ["+1h", "-1h"] {
        let mut daemon = Daemon::builder().setting("stop_grace", "4s").prepare();
        let offset = daemon.write("offset", "+0\n");
        daemon.reconfigure(|builder| {
            let faked = builder.env("LD_PRELOAD", &library).env("FAKETIME_TIMESTAMP_FILE", &offset);
            faked
                .env("FAKETIME_NO_CACHE", "1")
                .env("FAKETIME_DONT_FAKE_MONOTONIC", "1")
                .env("FAKETIME_FORCE_MONOTONIC_FIX", "0")
        });
        daemon.start_again();
        let stubborn = daemon.submit_script(&[], "trap '' TERM; touch trapped; sleep 999");
        until("it ignores TERM", || daemon.path("trapped").exists());

        let began = Instant::now();
        let failing = daemon.submit_script(&["--restart", "on-failure", "--restart-backoff", "4s"], "! mkdir once");
        until("it backs off", || daemon.allocation(&failing).containers[0].state == ContainerState::Backoff);
        let leased = daemon.wharf(["reserve", "-d", "--cpu", "1", "--lease", "4s"]).line();
        daemon.client().allocation(&stubborn).stop(None).unwrap();
        fs::rename(daemon.write("stepped", format!("{step}\n")), &offset).unwrap();

        std::thread::scope(|scope| {
            for (id, reason) in [(&failing, Reason::Exited), (&leased, Reason::Expired), (&stubborn, Reason::Stopped)] {
                let daemon = &daemon;
                scope.spawn(move || {
                    assert_eq!(daemon.outcome(id).reason, reason);
                    assert!(began.elapsed() >= SPAN, "{reason} came early after a step of {step}");
                });
            }
        });
        let (ended, now) = (daemon.allocation(&leased).ended_at.unwrap(), Timestamp::from(SystemTime::now()));
        assert!(ended.since(now).max(now.since(ended)).as_secs() > 3_000, "the daemon's clock did not step");
    }
}

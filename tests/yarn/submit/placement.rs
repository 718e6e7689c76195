//! Where work goes, and how services move.

use super::{AS_PLANNED, User, by_host, is_alive, with_hdfs};
use crate::cluster::{self, Kind, Options, wait_for, wait_until};

#[test]
fn long_lived_work_spreads_over_stable_nodes_and_batch_work_uses_all() {
    cluster::run(Options { scheduler_defaults: true, ..with_hdfs() }, |cluster| {
        let transient = cluster.start_node(Kind::Wharf, &["--transient"]);
        let user = User(cluster);
        let submitted = user.start("submit --yarn --long-lived", "echo $WHARF_NODE").succeed();
        let early = submitted.stdout.trim();
        assert!(submitted.stderr.contains("no node takes long-lived work"), "{}", submitted.stderr);
        // More hand-backs than the application has attempts.
        wait_until("its master to be handed back", || {
            cluster::as_list(&cluster.rest(&format!("apps/{early}/appattempts"))["appAttempts"]["appAttempt"]).len() > 2
        });
        assert!(user.show(early)["waiting"]["reason"].as_str().unwrap().contains("it starts when one joins"));
        let stable = [(); 2].map(|()| cluster.start_node(Kind::Wharf, &[]));
        let is_stable = |host: &str| stable.iter().any(|node| node.host == host);
        assert_eq!(user.status(early), Some(0));
        assert!(is_stable(&user.lines(early)[0]));

        user.wait_until_empty(&[]);
        let services = user.submit(&format!("--long-lived --array 1-4 {AS_PLANNED}"), "exec sleep 999");
        let status = user.until(&services, "all four run", |status| status["counts"]["running"] == 4);
        assert_eq!(by_host(&status, "running"), stable.iter().map(|node| (node.host.clone(), 2)).collect());
        assert!(is_stable(status["cluster"]["master"].as_str().unwrap()));
        assert_eq!(transient.report()["numContainers"], 0);

        // By default, masters get a tenth of a queue.
        let filler = user.submit("", "exec sleep 999");
        let go = user.shared("go");
        let script = format!("until [ -e {} ]; do sleep 0.1; done", go.display());
        let batch = user.submit(&format!("--array 1-6 {AS_PLANNED}"), &script);
        let says = |text: &'static str| {
            move |status: &serde_json::Value| status["waiting"]["reason"].to_string().contains(text)
        };
        user.until(&batch, "it says why it waits", says("AM resource limit exceeded"));
        // Only the end of the services lets it start, so they hold no room when it plans, and the rest can fill no node.
        user.ok(&format!("stop {services}"));
        let status = user.until(&batch, "all six run", |status| status["counts"]["running"] == 6);
        assert_eq!(by_host(&status, "running").len(), 3, "{status:#}");
        user.ok(&format!("stop {services} {filler}"));
        std::fs::write(go, "").unwrap();
        assert_eq!(user.status(&batch), Some(0));
    });
}

#[test]
fn a_service_moves_off_a_drained_node_and_a_stop_leaves_nothing() {
    cluster::run(with_hdfs(), |cluster| {
        let first = cluster.start_node(Kind::Wharf, &[]);
        let user = User(cluster);
        let script = "trap 'echo left; exit' TERM; setsid sleep 999 & echo $WHARF_NODE $$ $!; wait";
        let id = user.submit("--long-lived --restart always", script);
        let printed = |count: usize| {
            let lines = || user.ok(&format!("logs {id}")).lines().map(String::from).collect::<Vec<_>>();
            user.until(&id, "it has printed", |_| lines().len() >= count);
            lines()
        };
        let alive = |line: &str| line.split(' ').skip(1).filter(|pid| is_alive(pid.parse().unwrap())).count();
        let before = printed(1).remove(0);

        // With nowhere to go it stays, and says so.
        cluster.spawn("drain", &mut first.wharf(&["drain"])).succeed();
        user.until(&id, "it wants to move", |status| status["waiting"]["reason"].to_string().contains("no node takes"));
        assert_eq!(alive(&before), 2);

        let second = cluster.start_node(Kind::Wharf, &[]);
        let lines = printed(3);
        assert_eq!((lines[1].as_str(), lines[2].split(' ').next()), ("left", Some(second.host.as_str())), "{lines:?}");
        assert_eq!((alive(&before), alive(&lines[2])), (0, 2));
        // Its master moves too, or the drain would never end.
        wait_until("the drained node to leave", || first.report()["state"] == "SHUTDOWN");
        user.until(&id, "its master is back", |status| status["cluster"]["master"] == second.host.as_str());
        let masters = cluster.rest(&format!("apps/{id}/appattempts")).to_string();
        assert!(cluster.resourcemanager_log().contains("and exit status: -100"), "its move cost an attempt: {masters}");
        let attempts = wait_for("the record", || {
            user.show(&format!("{id}/1"))["attempts"].as_array().cloned().filter(|all| all.len() == 2)
        });
        assert!(attempts[0]["outcome"]["message"].as_str().unwrap().starts_with("moved off"), "{attempts:#?}");

        user.ok(&format!("stop {id}"));
        assert_eq!(alive(&lines[2]), 0);
        assert_eq!(printed(4).len(), 4, "it was not started again");
        user.wait_until_empty(&[&first, &second]);
    });
}

//! Where the daemon's settings come from.

use wharfd::model::{Cpu, Settings, Size, Span};

use crate::support::{Daemon, Ran};

#[test]
fn flags_beat_variables_which_beat_the_file() {
    let daemon = Daemon::builder()
        .setting("leak_grace", "7m")
        .setting("health_script", "check.sh")
        .env("WHARF_CPU", "2")
        .env("WHARF_MEM", "2G")
        .env("WHARF_MAX_QUEUE", "5")
        .env("WHARF_STATE_DIR", "relative")
        .flags(["--check", "--cpu", "3", "--set", "max-queue=6"])
        .prepare();
    let settings: Settings = toml::from_str(&Ran::of(&mut daemon.daemon_command()).ok()).unwrap();
    assert_eq!((settings.cpu, settings.max_queue), (Some(Cpu(3_000)), 6));
    assert_eq!((settings.mem, settings.leak_grace), (Some(Size::mib(2_048)), Span::seconds(420)));
    assert_eq!(settings.state_dir, daemon.path("relative"));
    assert_eq!(settings.health_script, Some(daemon.config_file().with_file_name("check.sh")));
}

#[test]
fn a_bad_setting_is_named_with_its_place_and_nothing_is_made() {
    let daemon = Daemon::builder().prepare();
    for (text, place, why) in [
        ("cpu = 2\n\nlisen = 1", "bad.toml:3: lisen", "unknown"),
        ("# a comment\r\nmem = 512", "bad.toml:2: mem", "ambiguous"),
        ("mem = 1G", "bad.toml:1: mem", ""),
        ("cpu = 1\nCPU = 2", "bad.toml:2: cpu", "twice"),
        ("[resources]\ngpu = -1", "bad.toml:2: resources.gpu", "-1"),
    ] {
        daemon.write("bad.toml", text);
        daemon.wharf(["daemon", "--config", "bad.toml"]).exits(1).says(place).says(why);
    }
    daemon.wharf(["daemon", "--config", "absent.toml"]).exits(1).says("absent.toml");
    daemon.wharf(["daemon", "--set", "lisen=1"]).exits(1).says("lisen");
    Ran::of(daemon.command(["daemon"]).env("WHARF_LEAK_GRACE", "soon")).exits(1).says("WHARF_LEAK_GRACE").says("soon");
    assert!(!daemon.state_dir().exists());
}

#[test]
fn a_second_daemon_on_one_directory_is_refused() {
    let daemon = Daemon::start();
    Ran::of(&mut daemon.daemon_command()).exits(3).says("already");
    daemon.wharf(["run", "--", "true"]).ok();
}

#[test]
fn the_manual_lists_every_setting() {
    let manual = include_str!("../../../docs/configuration.md");
    for key in serde_json::to_value(Settings::default()).unwrap().as_object().unwrap().keys() {
        assert!(manual.contains(&format!("| `{key}` |")), "docs/configuration.md lacks {key}");
    }
}

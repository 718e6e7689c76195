//! The script that starts a container.
//!
//! Frameworks depend on its quirks: a request's values sit unescaped between double quotes, so the shell expands
//! them, and the command is parsed twice.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Write,
    fs,
    path::Path,
    sync::LazyLock,
};

use regex::{Captures, Regex};

use crate::yarn::conf::{Conf, ConfError};

const ADMIN_ENV: &str = "yarn.nodemanager.admin-env";
/// What Hadoop's classes need from Java 17 on.
const OPENS: &str = "--add-opens=java.base/java.lang=ALL-UNNAMED --add-exports=java.base/sun.net.dns=ALL-UNNAMED \
                     --add-exports=java.base/sun.net.util=ALL-UNNAMED";

static PLAIN_REFERENCE: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\$([A-Za-z_][A-Za-z0-9_]*)").unwrap());
/// An escaped character, or a variable in any of the shell's spellings.
static REFERENCE: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\\.|\$\{?#?([A-Za-z_][A-Za-z0-9_]*)").unwrap());

type Variables = BTreeMap<String, String>;

/// What the node's configuration adds to every script.
pub struct Template {
    /// The daemon's variables that `env-whitelist` names.
    inherited: Variables,
    admin: Variables,
    /// The daemon's variables that `admin` names.
    admin_sources: Variables,
    forced_path: Option<String>,
    opens: &'static str,
    pub home: String,
    /// Whether the logs get a copy of the script and a list of the work directory.
    pub debug_files: bool,
}

pub struct Launch<'a> {
    /// Set as they are, over the request's.
    pub fixed: Variables,
    pub requested: Variables,
    pub commands: &'a [String],
    pub log_dir: &'a Path,
}

impl Template {
    pub fn read(conf: &Conf) -> Result<Self, ConfError> {
        let daemons = |name: &str| Some((name.to_owned(), conf.environment().get(name)?.clone()));
        let pair = |item: &String| item.split_once('=').map(|(name, value)| (name.to_owned(), value.to_owned()));
        let mut admin: Variables = conf.list(ADMIN_ENV).iter().filter_map(pair).collect();
        admin.extend(conf.under(&format!("{ADMIN_ENV}.")));
        let named = admin.values().flat_map(|value| PLAIN_REFERENCE.captures_iter(value));
        Ok(Self {
            inherited: conf.list("yarn.nodemanager.env-whitelist").iter().filter_map(|name| daemons(name)).collect(),
            admin_sources: named.filter_map(|found| daemons(&found[1])).collect(),
            admin,
            forced_path: conf.get("yarn.nodemanager.force.path"),
            opens: if java_version(conf).is_some_and(|major| major < 17) { "" } else { OPENS },
            home: conf.text("yarn.nodemanager.user-home-dir")?,
            debug_files: conf.flag("yarn.nodemanager.log-container-debug-info.enabled")?,
        })
    }

    pub fn render(&self, launch: Launch) -> String {
        let Launch { fixed, mut requested, commands, log_dir } = launch;
        self.merge_admin(&mut requested);
        requested.retain(|name, _| !fixed.contains_key(name) && name != "JVM_PID");
        requested.values_mut().for_each(|value| *value = self.expand(value, log_dir));
        let log = |name: &str| quoted(&log_dir.join(name).to_string_lossy());

        let mut script = String::from("#!/bin/bash\nset -o pipefail -e\n");
        let mut line = |text: std::fmt::Arguments| writeln!(script, "{text}").expect("a String takes any text");
        line(format_args!("export PRELAUNCH_OUT={} PRELAUNCH_ERR={}", log("prelaunch.out"), log("prelaunch.err")));
        line(format_args!(r#"exec >"$PRELAUNCH_OUT" 2>"$PRELAUNCH_ERR""#));
        for (name, value) in self.inherited.iter().filter(|(name, _)| !requested.contains_key(*name)).chain(&fixed) {
            line(format_args!("export {name}={}", quoted(value)));
        }
        line(format_args!("export JVM_PID=$$"));
        for name in referenced_first(&requested) {
            line(format_args!(r#"export {name}="{}""#, requested[name]));
        }
        if self.debug_files {
            // Built-ins only: each program here would add a fork to every launch.
            line(format_args!(r"shopt -s nullglob; printf '%s\n' * */* >{}", log("directory.info")));
        }
        line(format_args!(r#"exec /bin/bash -c "{}""#, self.expand(&commands.join(" "), log_dir)));
        script
    }

    /// The administrator's values go after the request's, as further entries of a path.
    fn merge_admin(&self, variables: &mut Variables) {
        for (name, value) in &self.admin {
            let value = PLAIN_REFERENCE.replace_all(value, |found: &Captures| {
                variables.get(&found[1]).or(self.admin_sources.get(&found[1])).cloned().unwrap_or_default()
            });
            let merged = variables.get(name).map_or_else(|| value.to_string(), |first| format!("{first}:{value}"));
            variables.insert(name.clone(), merged);
        }
        if let Some(forced) = &self.forced_path {
            let rest = variables.get("PATH").filter(|path| !path.is_empty()).map_or("$PATH", String::as_str);
            variables.insert("PATH".into(), format!("{forced}:{rest}"));
        }
    }

    fn expand(&self, text: &str, log_dir: &Path) -> String {
        let text = text.replace("<LOG_DIR>", &log_dir.to_string_lossy()).replace("<CPS>", ":");
        text.replace("<ADD_OPENS>", self.opens).replace("{{", "$").replace("}}", "")
    }
}

fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// Each name after those that its value refers to. A cycle is cut where it closes.
fn referenced_first(variables: &Variables) -> Vec<&str> {
    let (mut order, mut seen) = (Vec::new(), BTreeSet::new());
    // A stack of our own, since a request decides how deep this goes.
    let mut stack: Vec<(&str, bool)> = variables.keys().rev().map(|name| (name.as_str(), false)).collect();
    while let Some((name, references_done)) = stack.pop() {
        if references_done {
            order.push(name);
        } else if let Some(value) = variables.get(name).filter(|_| seen.insert(name)) {
            stack.push((name, true));
            stack.extend(REFERENCE.captures_iter(value).filter_map(|found| Some((found.get(1)?.as_str(), false))));
        }
    }
    order
}

/// The major version of the Java that containers get. Java 8 calls itself 1.8, and so reads as 1.
fn java_version(conf: &Conf) -> Option<u32> {
    let release = fs::read_to_string(Path::new(conf.environment().get("JAVA_HOME")?).join("release")).ok()?;
    let version = release.lines().find_map(|line| line.strip_prefix("JAVA_VERSION=\""))?;
    version.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    fn run(settings: &[(&str, &str)], requested: &[(&str, &str)], command: &str) -> String {
        let dir = tempfile::tempdir().unwrap();
        let variables = |pairs: &[(&str, &str)]| pairs.iter().map(|(k, v)| (k.to_string(), v.to_string())).collect();
        let script = Template::read(&Conf::of(settings.iter().copied())).unwrap().render(Launch {
            fixed: variables(&[("USER", "o'$(id)")]),
            requested: variables(requested),
            commands: &[command.into(), "><LOG_DIR>/stdout".into()],
            log_dir: dir.path(),
        });
        let status = Command::new("/bin/bash").args(["-c", &script]).current_dir(dir.path()).status().unwrap();
        assert!(status.success(), "{script}");
        fs::read_to_string(dir.path().join("stdout")).unwrap()
    }

    #[test]
    fn variables_are_set_after_those_they_refer_to() {
        let requested = [("A", "${M}<CPS>{{Z}}"), ("M", "$Z-m"), ("Z", "z$Z"), ("X", "$Y"), ("Y", "y$X")];
        assert_eq!(run(&[], &requested, "printenv A X"), "z-m:z\ny\n");
    }

    #[test]
    fn the_nodes_variables_win_and_stay_text() {
        assert_eq!(run(&[], &[("USER", "root"), ("WHO", "$USER")], "printenv USER WHO"), "o'$(id)\no'$(id)\n");
    }

    #[test]
    fn the_command_is_parsed_twice() {
        assert_eq!(run(&[], &[("A", "one  two")], r#"printf '%s|' $A '\$A' \"$A\""#), "one|two|$A|one  two|");
    }

    #[test]
    fn the_administrators_values_follow_the_requests() {
        let settings = [(ADMIN_ENV, "LIB=/admin,NEW=$LIB"), ("yarn.nodemanager.force.path", "/first")];
        let printed = run(&settings, &[("LIB", "/own"), ("PATH", "/usr/bin:/bin")], "printenv LIB NEW PATH");
        assert_eq!(printed, "/own:/admin\n/own:/admin\n/first:/usr/bin:/bin\n");
    }

    #[test]
    fn a_long_chain_of_references_is_ordered() {
        let chain: Variables = (0..20_000).map(|n| (format!("V{n}"), format!("$V{}", n + 1))).collect();
        let order = referenced_first(&chain);
        assert_eq!((order.len(), order[0], order[19_999]), (20_000, "V19999", "V0"));
    }
}

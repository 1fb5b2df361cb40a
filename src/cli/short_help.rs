//! `run -h` shows only the common flags, so that it fits a screen. `run --help` shows all.

use clap::{Arg, Command};

/// Each flag's heading, and a summary that fits on its line.
const COMMON: [(&str, &str, &str); 13] = [
    ("Identity", "cacert", "CA bundle that signs the members' certificates"),
    ("Identity", "cert", "Client certificate"),
    ("Identity", "key", "Its private key"),
    ("Traffic", "etcd-ports", "Destination ports that are etcd's"),
    ("Traffic", "endpoints", "Addresses of some members"),
    ("Traffic", "listen", "Loopback address that leads to a healthy member"),
    ("Traffic", "no-capture", "Run without capture rules; needs --listen"),
    ("Traffic", "app-tls", "For an https:// app: pass, or terminate"),
    ("Traffic", "steer", "Move apps off a sick member: on, or off"),
    ("Oversight", "policy", "The keys and calls that apps may use"),
    ("Oversight", "access-log", "Write a line for each call to this file"),
    ("Oversight", "admin", "Where metrics and probes are served"),
    ("Oversight", "state-dir", "Keeps state across restarts"),
];

pub fn shorten(run: Command) -> Command {
    run.mut_args(shorten_flag).after_help("--help lists every flag, with its default and its variable.")
}

fn shorten_flag(flag: Arg) -> Arg {
    let Some(position) = COMMON.iter().position(|(_, name, _)| flag.get_long() == Some(name)) else {
        return flag.hide(true);
    };
    let (heading, _, summary) = COMMON[position];
    let takes_value = flag.get_action().takes_values();
    flag.help_heading(heading)
        .display_order(position)
        .help(summary)
        .hide_env(true)
        .hide_default_value(takes_value)
        .hide_possible_values(takes_value)
}

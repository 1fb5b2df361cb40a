//! End-to-end tests: the real binary, real iptables and real etcd, each test in namespaces of its
//! own. Run them with `make test`; the `ktls` module with `make test-ktls`.

mod lab;

mod abandoned;
mod aliases;
mod app_hellos;
mod app_tls;
mod capture;
mod certificates;
mod clients;
mod clusters;
mod command_line;
mod compatibility;
mod crashes;
mod data_path;
mod differential;
mod discovery;
mod doctor;
mod drills;
mod failover;
mod faults;
mod findings;
mod firewall_reload;
mod held_replies;
mod http_proxy;
mod identities;
mod identity;
mod inject;
mod intent;
mod key_usage;
mod ktls;
mod leader_watch;
mod limits;
mod listen;
mod mesh;
mod metrics;
mod monitoring;
mod passwords;
mod policy;
mod pressure;
mod rotation;
mod router;
mod server_names;
mod tap;
mod tls_errors;
mod translate;

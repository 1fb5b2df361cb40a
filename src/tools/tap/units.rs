//! Short forms for a table's cells.

use crate::etcd::Scope;
use crate::telemetry::activity::Subject;

pub fn duration(seconds: f64) -> String {
    match seconds {
        ..1.0 => format!("{:.1}ms", seconds * 1e3),
        ..120.0 => format!("{seconds:.1}s"),
        ..7200.0 => format!("{:.0}m", seconds / 60.0),
        _ => format!("{:.0}h", seconds / 3600.0),
    }
}

pub fn bytes(count: f64) -> String {
    match count {
        ..1024.0 => format!("{count:.0}B"),
        ..1_048_576.0 => format!("{:.1}KiB", count / 1024.0),
        _ => format!("{:.1}MiB", count / 1_048_576.0),
    }
}

pub fn uid(uid: Option<u32>) -> String {
    uid.map_or("?".to_owned(), |uid| uid.to_string())
}

pub fn key(Subject { key, scope, .. }: &Subject) -> String {
    match (key, scope) {
        (None, _) => "-".to_owned(),
        (Some(key), Scope::Key) => key.clone(),
        (Some(key), Scope::Prefix) => format!("{key} (prefix)"),
        (Some(key), Scope::Range) => format!("{key} (range)"),
    }
}

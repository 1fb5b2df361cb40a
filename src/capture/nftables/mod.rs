//! The nftables backend: one table of the sidecar's own for IPv4 and IPv6, changed through netlink.

mod netlink;
mod statement;

use std::fmt::Write;
use std::io;
use std::os::fd::OwnedFd;

use memchr::memmem;
use netlink::Transaction;
pub use netlink::{attribute, subscribe};
use statement::Statement;

use super::error::Error;
use super::rules::Chain;
use crate::config::InitSettings;

pub const TABLE: &str = "etcd_sidecar";
const OWNED_TABLE: &str = "etcd_sidecar_watch";
/// Notes the app's source port in each captured SYN, before NAT can change it. It is a table of its own because a kernel
/// may refuse to change packets, as in a user namespace. Capture works without it.
const PORTS_TABLE: &str = "etcd_sidecar_ports";
/// Just before iptables' `nat` table, where a Service's or a mesh's rule could take the connection.
const NAT_PRIORITY: i32 = libc::NF_IP_PRI_NAT_DST - 1;
/// Followed by the port, and by a checksum of all rules. Every rule has this comment, which tells a later `init` what
/// is in place.
const COMMENT: &str = "captured at port ";

struct Table {
    chains: Vec<TableChain>,
    comment: String,
}

struct TableChain {
    name: &'static str,
    /// The type and the priority of a chain that sees outgoing packets. The others are jumped to.
    hook: Option<(&'static str, i32)>,
    rules: Vec<Statement>,
}

/// Replaces the table in one transaction. Returns whether anything had to change.
pub fn install(settings: &InitSettings) -> Result<bool, Error> {
    if is_installed(settings)? {
        return Ok(false);
    }
    Table::of(settings).replace(TABLE).map_err(failure)?;
    _ = Table::for_ports(settings).replace(PORTS_TABLE);
    Ok(true)
}

/// Returns whether there were any rules.
pub fn remove() -> Result<bool, Error> {
    let had_rules = count(&netlink::dump_rules(TABLE).map_err(failure)?, TABLE) > 0;
    deletion(PORTS_TABLE).commit().map_err(failure)?;
    deletion(TABLE).commit().map(|_| had_rules).map_err(failure)
}

pub fn is_installed(settings: &InitSettings) -> Result<bool, Error> {
    let (table, found) = (Table::of(settings), netlink::dump_rules(TABLE).map_err(failure)?);
    let rules: usize = table.chains.iter().map(|chain| chain.rules.len()).sum();
    Ok(count(&found, TABLE) == rules && count(&found, &table.comment) == rules)
}

/// The `--capture-port` that the rules lead to. `None` if there are no rules.
pub fn capture_port() -> Option<u16> {
    let found = netlink::dump_rules(TABLE).ok()?;
    String::from_utf8_lossy(&found).split_once(COMMENT)?.1.split_once(',')?.0.parse().ok()
}

/// The input for `nft -f` that does what `init` does.
pub fn script(settings: &InitSettings) -> String {
    let mut text = String::new();
    for (name, table) in [(TABLE, Table::of(settings)), (PORTS_TABLE, Table::for_ports(settings))] {
        _ = writeln!(text, "table inet {name}\ndelete table inet {name}");
        if settings.remove {
            continue;
        }
        _ = writeln!(text, "table inet {name} {{");
        for TableChain { name, hook, rules } in table.chains {
            _ = writeln!(text, "  chain {name} {{");
            if let Some((kind, priority)) = hook {
                _ = writeln!(text, "    type {kind} hook output priority {priority};");
            }
            for rule in rules {
                _ = writeln!(text, "    {}", rule.text);
            }
            text += "  }\n";
        }
        text += "}\n";
    }
    text.trim_end().to_owned()
}

/// Makes a second copy of the redirect rules, in a table that a firewall cannot flush. It lasts until the socket is
/// closed, and needs Linux 5.12.
///
/// Putting flushed rules back leaves a gap, however fast it is done. In that gap new connections would leave in
/// plaintext, and so would the next packets of open ones, because the kernel stops translating addresses when its
/// last NAT chain goes.
pub fn create_owned_copy(settings: &InitSettings) -> io::Result<OwnedFd> {
    let (mut table, mut transaction) = (Table::of(settings), Transaction::on(OWNED_TABLE));
    table.chains.truncate(1);
    transaction.add_owned_table();
    table.fill(transaction)
}

impl Table {
    fn of(settings: &InitSettings) -> Self {
        let chain = |name, hook, chain: Chain| TableChain {
            name,
            hook,
            rules: chain.rules(settings).iter().map(Statement::of).collect(),
        };
        let jumps = vec![Statement::jump_on_syn(false, "guard"), Statement::jump_on_syn(true, "owner")];
        let chains = vec![
            chain("capture", Some(("nat", NAT_PRIORITY)), Chain::Redirect),
            chain("guard", None, Chain::Guard),
            chain("owner", None, Chain::Owner),
            TableChain { name: "handshakes", hook: Some(("filter", libc::NF_IP_PRI_FILTER)), rules: jumps },
        ];
        let mut checksum = flate2::Crc::new();
        chains.iter().flat_map(|chain| &chain.rules).for_each(|rule| checksum.update(rule.text.as_bytes()));
        Self { chains, comment: format!("{COMMENT}{}, rules {:08x}", settings.capture.capture_port, checksum.sum()) }
    }

    fn for_ports(settings: &InitSettings) -> Self {
        let rules = vec![Statement::note_source_port(settings.capture.capture_port)];
        let chain = TableChain { name: "note", hook: Some(("filter", libc::NF_IP_PRI_FILTER)), rules };
        Self { chains: vec![chain], comment: "tells the sidecar which socket is the app's".to_owned() }
    }

    fn replace(&self, name: &'static str) -> io::Result<()> {
        let mut transaction = deletion(name);
        transaction.add_table();
        self.fill(transaction).map(drop)
    }

    fn fill(&self, mut transaction: Transaction) -> io::Result<OwnedFd> {
        for TableChain { name, hook, rules } in &self.chains {
            transaction.add_chain(name, *hook);
            rules.iter().for_each(|rule| transaction.add_rule(name, &rule.expressions, &self.comment));
        }
        transaction.commit()
    }
}

/// The table is added first, since deleting one that is missing would fail the whole transaction.
fn deletion(table: &'static str) -> Transaction {
    let mut transaction = Transaction::on(table);
    transaction.add_table();
    transaction.delete_table();
    transaction
}

fn count(messages: &[u8], text: &str) -> usize {
    memmem::find_iter(messages, &format!("{text}\0")).count()
}

fn failure(error: io::Error) -> Error {
    match error.raw_os_error() {
        Some(libc::EPERM) => Error::Denied { program: "changing nftables".to_owned(), capabilities: "CAP_NET_ADMIN" },
        _ => Error::Nftables(error),
    }
}

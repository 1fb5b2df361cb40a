//! `stand-in LISTEN MEMBER splice|copy`: the sidecar's relay with no cipher. bench/README.md says what it is for.

use std::error::Error;

fn main() -> Result<(), Box<dyn Error>> {
    let [_, listen, member, path] = &Vec::from_iter(std::env::args())[..] else {
        return Err("usage: stand-in LISTEN MEMBER splice|copy".into());
    };
    Ok(etcd_sidecar::stand_in(listen.parse()?, member.parse()?, path == "splice")?)
}

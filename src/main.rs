use std::process::ExitCode;

fn main() -> ExitCode {
    etcd_sidecar::main()
}

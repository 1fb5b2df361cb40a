#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| etcd_sidecar_fuzz::gate(input));

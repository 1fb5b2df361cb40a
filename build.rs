//! Compiles the definitions of etcd's messages, with no need for protoc.

use std::error::Error;
use std::path::Path;
use std::{env, fs};

fn main() -> Result<(), Box<dyn Error>> {
    // The fuzz targets use this script too, from their own folder.
    let folder = Path::new(file!()).with_file_name("src/etcd");
    println!("cargo::rerun-if-changed={}", folder.join("api.proto").display());
    let compiled = protox::Compiler::new([folder])?.open_file("api.proto")?.encode_file_descriptor_set();
    Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("api.bin"), compiled)?)
}

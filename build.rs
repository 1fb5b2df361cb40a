//! Compiles `api.proto` into Rust types and into descriptors, with no need for protoc.

use std::error::Error;
use std::path::Path;
use std::{env, fs};

use prost_types::FileDescriptorSet;
use prost_types::field_descriptor_proto::Label;

/// These hold a password or a token, so they do not implement `Debug`.
const SECRETS: [&str; 4] = [".AuthenticateRequest", ".AuthenticateReply", ".NewUser", ".NewPassword"];

fn main() -> Result<(), Box<dyn Error>> {
    // The fuzz targets use this script too, from their own folder.
    let folder = Path::new(file!()).with_file_name("src/etcd");
    println!("cargo::rerun-if-changed={}", folder.join("api.proto").display());
    let mut compiler = protox::Compiler::new([folder])?;
    compiler.open_file("api.proto")?;
    fs::write(Path::new(&env::var("OUT_DIR")?).join("api.bin"), compiler.encode_file_descriptor_set())?;
    let mut config = prost_build::Config::new();
    config.default_package_filename("api").bytes([".KeyValue"]).skip_debug(SECRETS);
    Ok(config.compile_fds(for_rust(compiler.file_descriptor_set()))?)
}

/// Makes the generated types easier to use. The JSON form is not affected.
fn for_rust(mut files: FileDescriptorSet) -> FileDescriptorSet {
    let messages = files.file.iter_mut().flat_map(|file| &mut file.message_type);
    for field in messages.flat_map(|message| &mut message.field) {
        // etcd always sends these, so they need not be an `Option`.
        if matches!(field.name(), "header" | "kv") {
            field.set_label(Label::Required);
        }
        // `peerURLs` would become `peer_ur_ls`.
        field.name = Some(field.name().replace("URLs", "Urls"));
    }
    files
}

//! Compiles `api.proto` into Rust types, descriptors and a table of the messages' shapes, with no need for protoc.

use std::error::Error;
use std::fmt::Write;
use std::path::Path;
use std::{env, fs};

use prost_types::field_descriptor_proto::{Label, Type};
use prost_types::{DescriptorProto, FileDescriptorProto, FileDescriptorSet};

/// These hold a password or a token, so they do not implement `Debug`.
const SECRETS: [&str; 4] = [".AuthenticateRequest", ".AuthenticateReply", ".NewUser", ".NewPassword"];

fn main() -> Result<(), Box<dyn Error>> {
    // The fuzz targets use this script too, from their own folder.
    let folder = Path::new(file!()).with_file_name("src/etcd");
    println!("cargo::rerun-if-changed={}", folder.join("api.proto").display());
    let mut compiler = protox::Compiler::new([folder])?;
    compiler.open_file("api.proto")?;
    let output = env::var("OUT_DIR")?;
    fs::write(Path::new(&output).join("api.bin"), compiler.encode_file_descriptor_set())?;
    fs::write(Path::new(&output).join("shapes.rs"), shapes(&compiler.file_descriptor_set().file[0])?)?;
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

/// The code that `src/etcd/needs/shape.rs` includes.
fn shapes(file: &FileDescriptorProto) -> Result<String, Box<dyn Error>> {
    let mut messages: Vec<(String, &DescriptorProto)> = Vec::new();
    for message in &file.message_type {
        messages.push((message.name().to_owned(), message));
        for nested in &message.nested_type {
            messages.push((format!("{}{}", message.name(), nested.name()), nested));
        }
    }
    let mut code = String::from("#[derive(Clone, Copy, Debug, PartialEq, Eq)]\npub enum Shape {\n");
    for (name, _) in &messages {
        writeln!(code, "{name},")?;
    }
    code += "}\npub fn field(shape: Shape, number: u64) -> Option<Field> {\nSome(match (shape, number) {\n";
    for (name, message) in &messages {
        for field in &message.field {
            let kind = match field.r#type() {
                Type::Message => format!("Message(Shape::{})", field.type_name().replace('.', "")),
                Type::Bytes | Type::String => "Bytes".to_owned(),
                Type::Int64 | Type::Uint64 | Type::Uint32 | Type::Bool | Type::Enum => "Number".to_owned(),
                other => return Err(format!("{name}.{} has the unexpected type {other:?}", field.name()).into()),
            };
            let count = match (field.label(), field.oneof_index) {
                (Label::Repeated, _) => "Many",
                (_, Some(_)) => "OneOf",
                (_, None) => "One",
            };
            let number = field.number();
            writeln!(code, "(Shape::{name}, {number}) => Field {{ kind: Kind::{kind}, count: Count::{count} }},")?;
        }
    }
    code += "_ => return None,\n})\n}\npub fn of_request(method: Method) -> Shape {\nmatch method {\n";
    for method in &file.service[0].method {
        writeln!(code, "Method::{} => Shape::{},", method.name(), method.input_type().replace('.', ""))?;
    }
    Ok(code + "Method::RangeStream => Shape::RangeRequest,\n}\n}\n")
}

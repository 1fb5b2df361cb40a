//! The messages of each method.

use std::collections::HashMap;
use std::sync::LazyLock;

use prost_reflect::MethodDescriptor;

use super::{BadRequest, ReplyWriter, request};
use crate::etcd::Method;
use crate::etcd::messages::DESCRIPTORS;

static METHODS: LazyLock<HashMap<String, Signature>> = LazyLock::new(|| {
    let methods = DESCRIPTORS.services().flat_map(|service| service.methods().collect::<Vec<_>>());
    methods.map(|method| (method.name().to_owned(), Signature(method))).collect()
});

pub struct Signature(MethodDescriptor);

impl Signature {
    /// `None` for a method that the gateway does not serve.
    pub fn of(method: Method) -> Option<&'static Self> {
        METHODS.get(method.name())
    }

    pub fn streams_replies(&self) -> bool {
        self.0.is_server_streaming()
    }

    /// Converts a JSON object to protobuf. It must come from [`super::Objects`], which enforces the limits.
    pub fn request(&self, object: &[u8]) -> Result<Vec<u8>, BadRequest> {
        request::encode(self.0.input(), object)
    }

    /// Begins to append a protobuf reply of `length` bytes to `json`.
    pub fn reply(&self, length: usize, json: &mut Vec<u8>) -> ReplyWriter {
        ReplyWriter::start(self.0.output(), length, json)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_method_of_the_gateway_has_its_messages() {
        let missing: Vec<_> = Method::ALL.iter().filter(|method| Signature::of(**method).is_none()).collect();
        assert_eq!(missing, [&Method::RangeStream]);
        assert_eq!(METHODS.len(), Method::ALL.len() - 1);
    }
}

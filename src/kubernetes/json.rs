//! Reads objects whose shape has not been checked.

use serde_json::Value;

/// The items of a list that may be absent.
pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

//! Rewords for a pod the errors and details that still spell out a flag. New text names a [`Setting`] instead.

use std::borrow::Cow;

use super::{Place, Setting};

const MISSING_FILE: [&str; 2] =
    [", or correct the path", ", or correct the annotations etcd-sidecar/secret-cacert, secret-cert and secret-key"];

/// `text` as it should read where this process runs. Pass only the sidecar's own words.
pub fn advice(text: &str) -> Cow<'_, str> {
    if Place::here() == Place::Host {
        return text.into();
    }
    let mut text = replace(text, MISSING_FILE[0], MISSING_FILE[1]);
    for setting in Setting::ALL {
        text = replace(&text, setting.name_in(Place::Host), setting.name_in(Place::Pod));
    }
    text.into()
}

/// Replaces whole words only, so that etcd's `--listen-client-urls` stays. So do the flags of `doctor` itself.
fn replace(text: &str, old: &str, new: &str) -> String {
    let (mut replaced, mut end) = (String::new(), 0);
    for (start, _) in text.match_indices(old) {
        let goes_on = text[start + old.len()..].starts_with(|next: char| next.is_alphanumeric() || next == '-');
        if !goes_on && !text[..start].ends_with("doctor ") {
            replaced.extend([&text[end..start], new]);
            end = start + old.len();
        }
    }
    replaced + &text[end..]
}

use proptest::prelude::*;
use serde_json::{Value, json};

use super::document::{Document, split};
use super::read::Reader;
use super::write::write;

fn read(text: &str) -> Result<Value, String> {
    Reader::default().read(&Document { text, first_line: 1 }).map_err(|error| error.to_string())
}

#[test]
fn plain_scalars_are_read_the_way_of_version_1_1() {
    let read = read("[0644, 0o17, 0x1F, -0b11, 1_000, 089, 1e3, .5, yes, Off, n, ~, 'yes', !!str 1, 1:30, 2001-01-01]");
    let expected =
        json!([420, 15, 31, -3, 1000, 89.0, 1000.0, 0.5, true, false, false, null, "yes", "1", "1:30", "2001-01-01"]);
    assert_eq!(read, Ok(expected));
}

#[test]
fn syntax_that_kubectl_takes_and_version_1_2_forbids_is_read() {
    assert_eq!(read("a: [cat, -]"), Ok(json!({"a": ["cat", "-"]})));
    assert_eq!(read("a: 'b'# comment"), Ok(json!({"a": "b"})));
    assert_eq!(read("a: {\n\tb: 1\n}"), Ok(json!({"a": {"b": 1}})));
}

#[test]
fn merges_apply_in_order_and_the_first_of_a_list_wins() {
    let value = read("a: &a {k: 1}\nb: &b {k: 2, l: 2}\nc: {l: 0, <<: [*a, *b]}\nd: {<<: *b, k: 3, '<<': 4}").unwrap();
    assert_eq!(value["c"], json!({"k": 1, "l": 2}));
    assert_eq!(value["d"], json!({"k": 3, "l": 2, "<<": 4}));
}

#[test]
fn runaway_aliases_and_nesting_are_refused() {
    let doubling: String = (1..40).map(|n| format!("a{n}: &a{n} [*a{0}, *a{0}]\n", n - 1)).collect();
    assert!(read(&format!("a0: &a0 x\n{doubling}")).unwrap_err().contains("aliases"));
    let deepening: String = (1..200).map(|n| format!("a{n}: &a{n} [*a{}]\n", n - 1)).collect();
    assert!(read(&format!("a0: &a0 x\n{deepening}")).unwrap_err().contains("nested"));
    assert!(read(&"[".repeat(100_000)).unwrap_err().contains("nested"));
    assert!(read("&a [*a]").unwrap_err().contains("anchor"));
}

#[test]
fn a_tab_or_an_odd_space_is_named_only_if_it_is_the_cause() {
    for (text, start) in [
        ("a:\n\tb: 1", "line 2: a tab"),
        ("a:\n  - b: 1\n\tc: 2", "line 3: a tab"),
        ("a:\u{a0}1\nb: 2 #\ttwo", "line 1: a no-break space"),
        ("a: 1\nb:\u{a0}2\n\n\nc: 3", "line 2: a no-break space"),
        ("a:\n\u{a0}\u{a0}b: 1", "line 2: a no-break space"),
        ("a:\n\u{2003}b: 1", "line 2: a character that cannot be seen (U+2003)"),
        ("a: 'b\tc\u{a0}'\nd: ]", "line 2: not valid YAML"),
    ] {
        let problem = read(text).unwrap_err();
        assert!(problem.starts_with(start), "{text:?}: {problem}");
    }
    assert_eq!(read("a: b\u{a0}c\td"), Ok(json!({"a": "b\u{a0}c\td"})));
}

fn awkward_text() -> impl Strategy<Value = String> {
    let pieces = r#"(yes|on|null|<<|---|\.\.\.|0644|1e3|!!str|!|&a|\*a|%TAG|%YAML|\\u|\\x|é|\u{85}|\u{2028}|\u{feff}|\u{1F600}|[-a0 \n\r\t:#,?'"|>+%\\{}\[\]<]){0,12}"#;
    prop_oneof![4 => pieces, 1 => any::<String>()]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 3000, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn what_is_written_reads_back_the_same(key in awkward_text(), text in awkward_text(), real: f64, whole: i64) {
        let value = json!({"list": [real, whole, null, {}, [], text], key: text});
        let written = write(&value).unwrap();
        prop_assert_eq!(split(&written).len(), 1);
        prop_assert_eq!(read(&written), Ok(value), "{}", written);
    }

    #[test]
    fn any_text_gives_a_value_or_one_line(text in awkward_text()) {
        prop_assert!(read(&text).err().is_none_or(|problem| problem.lines().count() == 1));
    }
}

# Everything here is read one way by YAML 1.2, or by some parser, and perhaps another by Kubernetes.
apiVersion: v1
kind: Pod
metadata:
  name: awkward
spec:
  containers: [
    {name: app, image: app}
  ]
unknown:
  booleans: [y, Y, yes, Yes, YES, yEs, n, no, NO, on, On, off, OFF, true, True, tRUE, "yes", 'on']
  nulls: [~, null, Null, NULL, nULL, "null", "", "~"]
  empty:
  integers: [0644, 0o644, 0x1F, 0X1f, -0x1F, 0b101, -0b101, +12, 1_000, 0_7, 00, -0, 9223372036854775807, -9223372036854775808]
  floats: [089, 1e3, 1E+3, 1.0, 1., .5, -.5, +.5, 1_0.5, 6.02e23, 0.1, 2.2250738585072014e-308, 18446744073709551616]
  text: ["0644", "1e3", '1_000', 1:30, 190:20:30.15, 2001-12-14, 2001-12-14T21:59:43.10-05:00, 1.2.3, 0x, 0b2, 1e, 1e999, +inf, ., ._5, .5_, .5_5, _1, =, --, 0x+1]
  tagged: [!!str 0644, !!str yes, !!int "12", !!float 1, !!bool "yes", !!null "", !!binary aGVsbG8=, !custom 12, ! 12]
  keys: {on: 1, N: 2, 010: 3, 1.50: 4, "yes": 5, "<<": 6, "": 7, 2001-12-14: 8}
  twice: {key: first, key: last}
  first: &first {a: 1, b: 1}
  second: &second {b: 2, c: 2}
  merge-then-key: {<<: *first, a: mine}
  key-then-merge: {a: mine, <<: *first}
  merge-of-two: {<<: [*first, *second]}
  scalar: &scalar 0755
  alias: *scalar
  literal: |
    ---
    indented: # not a comment
      further
  kept: |+
    blank lines follow

  folded: >-
    one
    line

    two
  escapes: "tab\t nul\0 nel\N separator\L space\_ bom\uFEFF \x41 é \U0001F600 \"quoted\" trailing "
  spaces: "  leading\n trailing \n"
  wrapped: plain text
    over two lines
  lone-dash: [cat, -]
  tight-comment: "text"# no space before this
  tabs: {
	"indented": "with a tab"
  }
  unindented: "quoted text
  over two lines"
  alias-as-key: {*scalar: 1}
  last: |
    no newline at the end of the file
mode: enforce            # the default; or audit
rules:                   # what no rule allows is denied
  - allow: [read, watch]
    prefix: /config/     # or `key:` for one key; `prefix: ""` is every key
  - allow: [read, watch, write, delete]
    prefix: /service/pg/
    uids: [999]          # the default is every process in the pod
  - allow: [lease, Maintenance.Snapshot]
limits:
  inFlight: 32

mode: audit
rules:
  - allow: [read, watch]
    prefix: /config/
  - allow: [write, delete]
    prefix: /jobs/
  - allow: [Lease.LeaseGrant]

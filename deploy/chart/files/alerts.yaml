groups:
  # A counter with a `member` label first appears at 1, which increase() does not see. So each of
  # these takes, in order: all that a sidecar counted if it has just started; all of a series that
  # is new in a sidecar that was scraped five minutes ago; the increase.
  - name: etcd-sidecar
    rules:
      - record: member_reason:etcd_sidecar_tls_errors:increase5m
        expr: |
          sum without (address) (
            (etcd_sidecar_tls_errors_total and on (job, instance) time() - process_start_time_seconds < 300)
            or ((etcd_sidecar_tls_errors_total unless etcd_sidecar_tls_errors_total offset 5m)
              and on (job, instance) etcd_sidecar_build_info offset 5m)
            or increase(etcd_sidecar_tls_errors_total[5m])
          )
      - record: member_reason:etcd_sidecar_connect_errors:increase5m
        expr: |
          sum without (address) (
            (etcd_sidecar_connect_errors_total and on (job, instance) time() - process_start_time_seconds < 300)
            or ((etcd_sidecar_connect_errors_total unless etcd_sidecar_connect_errors_total offset 5m)
              and on (job, instance) etcd_sidecar_build_info offset 5m)
            or increase(etcd_sidecar_connect_errors_total[5m])
          )
      - record: member_code:etcd_sidecar_requests:increase5m
        expr: |
          sum without (api, method) (
            (etcd_sidecar_requests_total and on (job, instance) time() - process_start_time_seconds < 300)
            or ((etcd_sidecar_requests_total unless etcd_sidecar_requests_total offset 5m)
              and on (job, instance) etcd_sidecar_build_info offset 5m)
            or increase(etcd_sidecar_requests_total[5m])
          )
      # With the link that ends first, where the sidecar is new enough to name it.
      - record: link:etcd_sidecar_certificate_expiry:timestamp_seconds
        expr: |
          etcd_sidecar_certificate_expiry_timestamp_seconds
            * ignoring (link, subject) group_left (link, subject) etcd_sidecar_certificate_info
          or ignoring (link, subject) etcd_sidecar_certificate_expiry_timestamp_seconds

      - alert: EtcdSidecarTLSErrors
        expr: |
          sum by (namespace, pod, instance, member, reason) (
            member_reason:etcd_sidecar_tls_errors:increase5m{member!="http-proxy"}
          ) > 0
        labels:
          severity: warning
        annotations:
          summary: "TLS to {{ $labels.member }} fails: {{ $labels.reason }}"
          description: >-
            Read the log of the sidecar in {{ or $labels.pod $labels.instance }}: the line with this reason has the
            evidence and the fix. For client_*, fix the pod's certificate. For server_*, fix the member's, or the
            CA in the pod's Secret.

      - alert: EtcdSidecarMemberUnreachable
        expr: |
          sum by (namespace, member, reason) (
            member_reason:etcd_sidecar_connect_errors:increase5m{member!="http-proxy"}
          ) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.member }} cannot be reached: {{ $labels.reason }}"
          description: >-
            For refused, start the member. For timeout or unreachable, check its node, and the NetworkPolicies and
            firewalls on the way. For other reasons, the sidecar's log has the fix.

      # The codes and the share are those of etcd's own alert. The others are the caller's doing.
      - alert: EtcdSidecarCallsFailing
        expr: |
          sum by (namespace, member) (member_code:etcd_sidecar_requests:increase5m{
            member!="http-proxy",
            code=~"Unknown|FailedPrecondition|ResourceExhausted|Internal|Unavailable|DataLoss|DeadlineExceeded|5.."
          })
          / sum by (namespace, member) (member_code:etcd_sidecar_requests:increase5m) > 0.01
        labels:
          severity: warning
        annotations:
          summary: "{{ $value | humanizePercentage }} of calls to {{ $labels.member }} fail"
          description: >-
            Find the code on the dashboard. For Unavailable or DeadlineExceeded, check that the member runs and has a
            leader, with `etcdctl endpoint status`. For ResourceExhausted, look for NOSPACE in `etcdctl alarm list`.

      - alert: EtcdSidecarMemberSlow
        expr: |
          histogram_quantile(0.99, sum by (namespace, member, le) (
            rate(etcd_sidecar_request_duration_seconds_bucket{member!="http-proxy", method!="Defragment"}[5m])
          )) > 0.15
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The p99 latency of {{ $labels.member }} is {{ $value | humanizeDuration }}"
          description: >-
            If etcd_sidecar_member_rtt_seconds is high too, check the network. If this member alone is slow, check its
            disk and CPU. If all are, check the leader's disk, and look for large ranges in the sidecars' "slow call"
            log lines.

      - alert: EtcdSidecarCertificateExpiring
        expr: |
          min by (namespace, pod, instance, role, identity, link, subject) (
            link:etcd_sidecar_certificate_expiry:timestamp_seconds{role!="server"}
          ) - time() < 7 * 86400
        labels:
          severity: warning
        annotations:
          summary: "The {{ $labels.role }} certificate in {{ or $labels.pod $labels.instance }} has {{ $value | humanizeDuration }} left"
          description: >-
            Renew {{ with $labels.link }}the {{ . }} "{{ $labels.subject }}"{{ else }}it{{ end }} in the pod's Secret. The sidecar loads it with no restart.

      # Each sidecar knows the certificate of its last handshake, so the latest date is the current one.
      - alert: EtcdSidecarMemberCertificateExpiring
        expr: |
          topk by (namespace, member) (1, max by (namespace, member, link, subject) (
            link:etcd_sidecar_certificate_expiry:timestamp_seconds{role="server", member!="http-proxy"}
          )) - time() < 7 * 86400
        labels:
          severity: warning
        annotations:
          summary: "The certificate of {{ $labels.member }} has {{ $value | humanizeDuration }} left"
          description: >-
            Renew {{ with $labels.link }}the {{ . }} "{{ $labels.subject }}"{{ else }}the member's certificate{{ end }}.
            This clears at the next full handshake, which a restart of the member or
            of an app's pod brings about.

      # The second half keeps firing for as long as no reload has ever worked.
      - alert: EtcdSidecarReloadFailed
        expr: |
          sum by (namespace, pod, instance) (
            increase(etcd_sidecar_identity_reloads_total{result="error"}[30m]) > 0
            or (etcd_sidecar_identity_reloads_total{result="error"} > 0
              unless ignoring (result) etcd_sidecar_identity_reloads_total{result="ok"} > 0)
          )
        labels:
          severity: warning
        annotations:
          summary: "The changed identity in {{ or $labels.pod $labels.instance }} could not be loaded"
          description: >-
            Fix the Secret: the sidecar's log names the file and the fault. It goes on with the last good identity,
            but new pods will not start.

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
      - record: address_reason:etcd_sidecar_connect_errors:increase5m
        expr: |
          sum without () (
            (etcd_sidecar_connect_errors_total and on (job, instance) time() - process_start_time_seconds < 300)
            or ((etcd_sidecar_connect_errors_total unless etcd_sidecar_connect_errors_total offset 5m)
              and on (job, instance) etcd_sidecar_build_info offset 5m)
            or increase(etcd_sidecar_connect_errors_total[5m])
          )
      - record: member_error:etcd_sidecar_etcd_errors:increase5m
        expr: |
          sum without (method) (
            (etcd_sidecar_etcd_errors_total and on (job, instance) time() - process_start_time_seconds < 300)
            or ((etcd_sidecar_etcd_errors_total unless etcd_sidecar_etcd_errors_total offset 5m)
              and on (job, instance) etcd_sidecar_build_info offset 5m)
            or increase(etcd_sidecar_etcd_errors_total[5m])
          )
      - record: member_result:etcd_sidecar_lease_renewals:increase5m
        expr: |
          sum without () (
            (etcd_sidecar_lease_renewals_total and on (job, instance) time() - process_start_time_seconds < 300)
            or ((etcd_sidecar_lease_renewals_total unless etcd_sidecar_lease_renewals_total offset 5m)
              and on (job, instance) etcd_sidecar_build_info offset 5m)
            or increase(etcd_sidecar_lease_renewals_total[5m])
          )
      - record: member_code:etcd_sidecar_requests:increase5m
        expr: |
          sum without (api, method) (
            (etcd_sidecar_requests_total and on (job, instance) time() - process_start_time_seconds < 300)
            or ((etcd_sidecar_requests_total unless etcd_sidecar_requests_total offset 5m)
              and on (job, instance) etcd_sidecar_build_info offset 5m)
            or increase(etcd_sidecar_requests_total[5m])
          )
      - record: method:etcd_sidecar_policy_denials:increase5m
        expr: |
          sum without (verdict) (
            (etcd_sidecar_policy_decisions_total{verdict="denied"} and on (job, instance) time() - process_start_time_seconds < 300)
            or ((etcd_sidecar_policy_decisions_total{verdict="denied"} unless etcd_sidecar_policy_decisions_total offset 5m)
              and on (job, instance) etcd_sidecar_build_info offset 5m)
            or increase(etcd_sidecar_policy_decisions_total{verdict="denied"}[5m])
          )
      # A pod that never reached a member knows only its address. Another's member list has the name.
      - record: member_reason:etcd_sidecar_connect_errors:increase5m
        expr: |
          sum without (address) (
            sum without (member) (address_reason:etcd_sidecar_connect_errors:increase5m{member!="http-proxy"})
              * on (address) group_left (member)
              topk by (address) (1, group by (address, member) (etcd_sidecar_member_info{address!=""}))
            or ignoring (member) address_reason:etcd_sidecar_connect_errors:increase5m
          )
      # With the link that ends first, where the sidecar is new enough to name it.
      - record: link:etcd_sidecar_certificate_expiry:timestamp_seconds
        expr: |
          etcd_sidecar_certificate_expiry_timestamp_seconds
            * ignoring (link, subject) group_left (link, subject) etcd_sidecar_certificate_info
          or ignoring (link, subject) etcd_sidecar_certificate_expiry_timestamp_seconds

      # The alerts about a pod's Secret are by namespace, so that one bad Secret is one alert.
      - alert: EtcdSidecarTLSErrors
        expr: |
          count by (namespace, reason) (sum by (namespace, instance, reason) (
            member_reason:etcd_sidecar_tls_errors:increase5m{member!="http-proxy"}
          ) > 0)
        labels:
          severity: warning
        annotations:
          summary: "TLS to etcd fails in {{ $value }} pod(s): {{ $labels.reason }}"
          description: >-
            Run `etcd-sidecar check{{ with $labels.namespace }} -n {{ . }}{{ end }}` to list the pods. Then run
            `kubectl exec POD -c etcd-sidecar -- etcd-sidecar doctor` for the evidence and the fix.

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
            Run `kubectl exec POD -c etcd-sidecar -- etcd-sidecar doctor` in a pod that uses this member. For refused,
            start the member. For timeout or unreachable, check its node, and the NetworkPolicies and firewalls on the
            way.

      # The codes and the share are those of etcd's own alert. The others are the caller's doing.
      - alert: EtcdSidecarCallsFailing
        expr: |
          sum by (namespace, member) (member_code:etcd_sidecar_requests:increase5m{
            member!="http-proxy",
            code=~"Unknown|FailedPrecondition|ResourceExhausted|Internal|Unavailable|DataLoss|DeadlineExceeded|429|5.."
          })
          / sum by (namespace, member) (member_code:etcd_sidecar_requests:increase5m) > 0.01
        labels:
          severity: warning
        annotations:
          summary: "{{ $value | humanizePercentage }} of calls to {{ $labels.member }} fail"
          description: >-
            Run `kubectl exec POD -c etcd-sidecar -- etcd-sidecar tap --errors` to see the failing calls. For
            Unavailable or DeadlineExceeded, run `etcdctl endpoint status`. For ResourceExhausted, run `etcdctl alarm
            list`.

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
            Run `kubectl exec -it POD -c etcd-sidecar -- etcd-sidecar top` to see which calls are slow. If
            etcd_sidecar_member_rtt_seconds is high too, check the network. If this member alone is slow, check its
            disk and CPU. If all are, check the leader's disk.

      - alert: EtcdSidecarCertificateExpiring
        expr: |
          min by (namespace, role, identity, link, subject) (
            link:etcd_sidecar_certificate_expiry:timestamp_seconds{role!="server"}
          ) - time() < 7 * 86400
        labels:
          severity: warning
        annotations:
          summary: "The {{ $labels.role }} certificate of pods in {{ or $labels.namespace \"this fleet\" }} has {{ $value | humanizeDuration }} left"
          description: >-
            Run `etcd-sidecar check{{ with $labels.namespace }} -n {{ . }}{{ end }}` to list the pods. Renew {{ with
            $labels.link }}the {{ . }} "{{ $labels.subject }}"{{ else }}the certificate{{ end }} in their Secret. The
            sidecar loads it with no restart.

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
            Renew {{ with $labels.link }}the {{ . }} "{{ $labels.subject }}"{{ else }}the member's certificate{{ end
            }}. Then run `kubectl exec POD -c etcd-sidecar -- etcd-sidecar doctor` to see the new date. The alert
            clears at the next full handshake.

      # The second half keeps firing for as long as no reload has ever worked.
      - alert: EtcdSidecarReloadFailed
        expr: |
          count by (namespace, identity) (
            increase(etcd_sidecar_identity_reloads_total{result="error"}[30m]) > 0
            or (etcd_sidecar_identity_reloads_total{result="error"} > 0
              unless ignoring (result) etcd_sidecar_identity_reloads_total{result="ok"} > 0)
          )
        labels:
          severity: warning
        annotations:
          summary: "A changed identity could not be loaded in {{ $value }} pod(s)"
          description: >-
            Run `kubectl logs POD -c etcd-sidecar`, which names the file and its fault, and fix the Secret. The
            sidecar goes on with the last good identity, but new pods will not start.

      - alert: EtcdSidecarMemberHasNoLeader
        expr: min by (namespace, member) (etcd_sidecar_member_has_leader) == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "Apps use {{ $labels.member }}, which has no leader"
          description: >-
            Its reads may be stale, and its watches are silent. Run `etcdctl endpoint status --cluster`. If the other
            members have a leader, repair this one's peer network. If none has, bring back a majority.

      - alert: EtcdSidecarLeasesAtRisk
        expr: |
          sum by (namespace, result) (
            member_result:etcd_sidecar_lease_renewals:increase5m{result=~"late|expired"}
          ) > 0
        labels:
          severity: warning
        annotations:
          summary: "Leases were {{ $labels.result }} when they were renewed"
          description: >-
            An app may lose its lock or its registration. Run `kubectl exec -it POD -c etcd-sidecar -- etcd-sidecar
            top` to see its leases. If renewals are slow, check the leader. If not, look for pauses in the app, or
            give its leases a longer TTL.

      - alert: EtcdSidecarNoSpace
        expr: sum by (namespace) (member_error:etcd_sidecar_etcd_errors:increase5m{error="no_space"}) > 0
        labels:
          severity: critical
        annotations:
          summary: etcd refuses writes, because its database is at its quota
          description: >-
            Run `etcdctl endpoint status` to see the size and the revision. Then run `etcdctl compact REVISION`,
            `etcdctl defrag --cluster` and `etcdctl alarm disarm`. If the data is all needed, raise etcd's
            --quota-backend-bytes.

      - alert: EtcdSidecarPolicyDenials
        expr: sum by (namespace, method) (method:etcd_sidecar_policy_denials:increase5m) > 0
        labels:
          severity: warning
        annotations:
          summary: "The policy denies {{ $labels.method }} calls"
          description: >-
            Run `kubectl exec POD -c etcd-sidecar -- etcd-sidecar tap --errors` to see the keys. If the app should
            have them, add a rule. If not, find out why it asks.

      - alert: EtcdSidecarPolicyNotReloaded
        expr: count by (namespace) (increase(etcd_sidecar_policy_reloads_total{result="error"}[30m]) > 0)
        labels:
          severity: warning
        annotations:
          summary: "A changed policy could not be loaded in {{ $value }} pod(s)"
          description: >-
            Run `etcd-sidecar policy check FILE` on the policy, and correct the line that it names. The sidecar goes
            on with the last good policy, but new pods will not start.

      # A finished Job's pod stays, with its sidecar stopped.
      - alert: EtcdSidecarDown
        expr: |
          count by (namespace) (
            (up{container="etcd-sidecar"} == 0
              or (up == 0 and on (job, instance) last_over_time(etcd_sidecar_build_info[1h])))
            unless on (namespace, pod) kube_pod_status_phase{phase=~"Succeeded|Failed"} == 1
          )
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "The sidecar is down in {{ $value }} pod(s)"
          description: >-
            Their connections to etcd are refused. Run `kubectl logs POD -c etcd-sidecar --previous`. If the sidecars
            are running, a NetworkPolicy keeps Prometheus from their admin port.

  - name: etcd-sidecar-webhook
    rules:
      - alert: EtcdSidecarWebhookDown
        expr: |
          max by (namespace) (
            up and on (job) last_over_time(etcd_sidecar_webhook_certificate_expiry_timestamp_seconds[1d])
          ) == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: No replica of the webhook answers
          description: Pods that opted in cannot be created, or start with no sidecar. Run `etcd-sidecar check`.

      - alert: EtcdSidecarWebhookRefusesPods
        expr: sum by (namespace) (increase(etcd_sidecar_webhook_reviews_total{result="refused"}[20m])) > 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: The webhook goes on refusing pods
          description: >-
            A workload is short of pods. Run `etcd-sidecar check`, which names it and the reason.

      - alert: EtcdSidecarWebhookCertificateExpiring
        expr: min by (namespace) (etcd_sidecar_webhook_certificate_expiry_timestamp_seconds) - time() < 7 * 86400
        labels:
          severity: warning
        annotations:
          summary: The webhook's certificate has less than 7 days left
          description: >-
            With cert-manager, run `kubectl describe certificate -n {{ $labels.namespace }}` to see why it is not
            renewed. Without it, delete the webhook's Secret and run `helm upgrade`.

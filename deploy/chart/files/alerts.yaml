# An alert waits for longer than a member's restart takes, and gives way to the one that names its cause.
# A member's trouble is reported by member, and a pod's by namespace. The order of the rules matters.
groups:
  - name: etcd-sidecar
    rules:
      # Two clusters may have the same member names, so whatever is about a member gets its cluster_id from this.
      - record: member:etcd_sidecar_cluster:info
        expr: |
          topk by (job, instance, member) (1, group without (id, address) (etcd_sidecar_member_info))
      # A pod that never reached a member has its address for a name. Another pod's member list has the name.
      - record: address:etcd_sidecar_member:info
        expr: topk by (address) (1, group by (address, member, cluster_id) (etcd_sidecar_member_info{address!=""}))

      # A counter with a `member` label first appears at 1, which increase() does not see. So each of
      # these takes, in order: all that a sidecar counted if it has just started; all of a series that
      # is new in a sidecar that was scraped five minutes ago; the increase.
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

      # Why a pod cannot use a member now.
      - record: address_reason:etcd_sidecar_obstacle:active
        expr: |
          label_replace(max without (source, state) (
            etcd_sidecar_problem_info{state="active", source=~"connect|tls", member!="http-proxy"}
            or etcd_sidecar_problem_info{state="active", reason="member_gone"}
            or etcd_sidecar_member_avoided{reason="no_reply"} == 1
          ), "address", "$1", "member", "(.*)")
      - record: member_reason:etcd_sidecar_obstacle:active
        expr: |
          max without (address) (
            address_reason:etcd_sidecar_obstacle:active
              * on (job, instance, member) group_left (cluster_id) member:etcd_sidecar_cluster:info
            or ignoring (member, cluster_id) address_reason:etcd_sidecar_obstacle:active
              * on (address) group_left (member, cluster_id) address:etcd_sidecar_member:info
            or ignoring (member, cluster_id) address_reason:etcd_sidecar_obstacle:active
          )
      - record: member:etcd_sidecar_served:pods
        expr: |
          count by (cluster_id, member) (
            member:etcd_sidecar_cluster:info
            and on (job, instance, member) etcd_sidecar_connections_active > 0
            unless on (job, instance, member) member_reason:etcd_sidecar_obstacle:active
          )
      # The obstacle is the pod's own if it is in its identity or its app. So it is if the pod is left with no member
      # at all, and either distrusts this one or cannot reach it while other pods can.
      - record: member_reason:etcd_sidecar_pod_fault:active
        expr: |
          member_reason:etcd_sidecar_obstacle:active{
            reason=~"client_cert_.*|closed_after_handshake|identity_shadowed|app_.*|key_.*|local|loop"
          }
          or (
            member_reason:etcd_sidecar_obstacle:active{
              reason=~"server_untrusted|server_name_mismatch|unknown_server_name|other_cluster"
            }
            or (member_reason:etcd_sidecar_obstacle:active{reason=~"timeout|unreachable|dns"}
              and on (cluster_id, member) member:etcd_sidecar_served:pods)
          ) and on (job, instance, reason) etcd_sidecar_app_failing == 1
      - record: member_reason:etcd_sidecar_member_fault:active
        expr: member_reason:etcd_sidecar_obstacle:active unless member_reason:etcd_sidecar_pod_fault:active
      # An app that was steered off a member with no leader may no longer use it.
      - record: member:etcd_sidecar_has_leader:seen
        expr: |
          0 * max without (reason) (etcd_sidecar_member_avoided{reason="no_leader"} == 1)
          or etcd_sidecar_member_has_leader
      - record: member:etcd_sidecar_has_leader:min
        expr: |
          min by (cluster_id, member) (
            member:etcd_sidecar_has_leader:seen
              * on (job, instance, member) group_left (cluster_id) member:etcd_sidecar_cluster:info
            or on (job, instance, member) member:etcd_sidecar_has_leader:seen
          )
      # A call that is lost with a refused client certificate is not the member's failure.
      - record: member_code:etcd_sidecar_requests:sum_increase5m
        expr: |
          sum by (cluster_id, member, code) ((
            member_code:etcd_sidecar_requests:increase5m
              * on (job, instance, member) group_left (cluster_id) member:etcd_sidecar_cluster:info
            or on (job, instance, member) member_code:etcd_sidecar_requests:increase5m
          ) unless on (job, instance, member) member_reason:etcd_sidecar_pod_fault:active)
      - record: member_le:etcd_sidecar_request_duration_seconds:rate5m
        expr: |
          sum without (api, method) (
            rate(etcd_sidecar_request_duration_seconds_bucket{member!="http-proxy", method!="Defragment"}[5m])
          )
      - record: member_le:etcd_sidecar_request_duration_seconds:sum_rate5m
        expr: |
          sum by (cluster_id, member, le) (
            member_le:etcd_sidecar_request_duration_seconds:rate5m
              * on (job, instance, member) group_left (cluster_id) member:etcd_sidecar_cluster:info
            or on (job, instance, member) member_le:etcd_sidecar_request_duration_seconds:rate5m
          )
      - record: member_error:etcd_sidecar_etcd_errors:sum_increase5m
        expr: |
          sum by (cluster_id, member, error) (
            member_error:etcd_sidecar_etcd_errors:increase5m
              * on (job, instance, member) group_left (cluster_id) member:etcd_sidecar_cluster:info
            or on (job, instance, member) member_error:etcd_sidecar_etcd_errors:increase5m
          )
      # With the link that ends first.
      - record: link:etcd_sidecar_certificate_expiry:timestamp_seconds
        expr: |
          etcd_sidecar_certificate_expiry_timestamp_seconds
            * ignoring (link, subject) group_left (link, subject) etcd_sidecar_certificate_info
          or ignoring (link, subject) etcd_sidecar_certificate_expiry_timestamp_seconds
      # Each sidecar knows the certificate of its last handshake, so the latest date is the current one.
      - record: member:etcd_sidecar_certificate_expiry:timestamp_seconds
        expr: |
          topk by (cluster_id, member) (1, max by (cluster_id, member, link, subject) (
            link:etcd_sidecar_certificate_expiry:timestamp_seconds{role="server", member!="http-proxy"}
              * on (job, instance, member) group_left (cluster_id) member:etcd_sidecar_cluster:info
            or on (job, instance, member) link:etcd_sidecar_certificate_expiry:timestamp_seconds{role="server", member!="http-proxy"}
          ))

      # The reasons that are listed have no alert of their own. One denial among many calls keeps app_failing at 1 only
      # for a moment, so the counter is read too.
      - alert: EtcdSidecarAppFailing
        expr: |
          count by (namespace, reason) (group by (namespace, instance, reason) (
            max_over_time(etcd_sidecar_app_failing{
              reason=~"permission_denied|no_user|auth_failed|too_large|max_connections|file_descriptors|cannot_be_judged|other_user|user_not_captured|app_tls_refused|v2_disabled|grpc_only_port|gateway_.*"
            }[1m]) == 1
            or label_replace(
              increase(etcd_sidecar_etcd_errors_total{error=~"permission_denied|no_user|auth_failed"}[2m]) > 0,
              "reason", "$1", "error", "(.*)"
            )
            or (member_reason:etcd_sidecar_pod_fault:active
              and on (job, instance, reason) max_over_time(etcd_sidecar_app_failing[1m]) == 1)
          ))
        for: 3m
        labels:
          severity: critical
        annotations:
          summary: "Calls to etcd fail in {{ $value }} pod(s): {{ $labels.reason }}"
          description: >-
            Run `etcd-sidecar check{{ with $labels.namespace }} -n {{ . }}{{ end }}` for the pods and the fix. Then run
            `kubectl exec POD -c etcd-sidecar -- etcd-sidecar doctor` for the evidence.

      - alert: EtcdSidecarTLSErrors
        expr: |
          count by (namespace, reason) (group by (namespace, instance, reason) (
            member_reason:etcd_sidecar_pod_fault:active
          ))
          unless on (namespace, reason) ALERTS{alertname="EtcdSidecarAppFailing", alertstate="firing"}
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "New connections to etcd fail in {{ $value }} pod(s): {{ $labels.reason }}"
          description: >-
            Their apps work only until their open connections end. Run
            `etcd-sidecar check{{ with $labels.namespace }} -n {{ . }}{{ end }}` for the pods and the fix.

      # The reason is no label, since a dead member's changes from refused to timeout to member_gone.
      - alert: EtcdSidecarMemberUnreachable
        expr: |
          count by (cluster_id, member) (group by (cluster_id, member, instance) (
            member_reason:etcd_sidecar_member_fault:active
            and on (job, instance, reason) etcd_sidecar_app_failing == 1
          ))
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.member }} cannot be reached, which leaves {{ $value }} pod(s) without etcd"
          description: >-
            Run `etcd-sidecar check` for the reason and its fix. Start the member, or check its node, its certificate,
            and the NetworkPolicies on the way.
      - alert: EtcdSidecarMemberUnreachable
        expr: |
          count by (cluster_id, member) (group by (cluster_id, member, instance) (
            member_reason:etcd_sidecar_member_fault:active
          ))
          unless on (cluster_id, member)
            ALERTS{alertname="EtcdSidecarMemberUnreachable", severity="critical", alertstate="firing"}
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.member }} cannot be reached from {{ $value }} pod(s)"
          description: >-
            Run `etcd-sidecar check` for the reason and its fix. Start the member, or check its node, its certificate,
            and the NetworkPolicies on the way. If it is gone for good, run `etcdctl member remove`, and take it out of
            the apps' endpoints.

      # A lost quorum is one alert, with no member.
      - alert: EtcdSidecarMemberHasNoLeader
        expr: |
          (max by (cluster_id) (member:etcd_sidecar_has_leader:min) == 0
            and count by (cluster_id) (member:etcd_sidecar_has_leader:min) > 1)
          or on (cluster_id) member:etcd_sidecar_has_leader:min == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ or $labels.member \"etcd\" }} has no leader, and apps use it"
          description: >-
            Its reads may be stale, and its watches are silent. Run `etcdctl endpoint status --cluster`. If the other
            members have a leader, repair this one's peer network. If none has, bring back a majority.

      - alert: EtcdSidecarNoSpace
        expr: sum by (cluster_id) (member_error:etcd_sidecar_etcd_errors:sum_increase5m{error="no_space"}) > 0
        labels:
          severity: critical
        annotations:
          summary: etcd refuses writes, because its database is at its quota
          description: >-
            Run `etcdctl endpoint status` to see the size and the revision. Then run `etcdctl compact REVISION`,
            `etcdctl defrag --cluster` and `etcdctl alarm disarm`. If the data is all needed, raise etcd's
            --quota-backend-bytes.

      # The codes and the share are those of etcd's own alert. The others are the caller's doing. A restart spoils the
      # share for five minutes, so calls must also be failing still.
      - alert: EtcdSidecarCallsFailing
        expr: |
          sum by (cluster_id, member) (member_code:etcd_sidecar_requests:sum_increase5m{
            member!="http-proxy",
            code=~"Unknown|FailedPrecondition|ResourceExhausted|Internal|Unavailable|DataLoss|DeadlineExceeded|429|5.."
          })
          / sum by (cluster_id, member) (member_code:etcd_sidecar_requests:sum_increase5m) > 0.01
          and on (member) (
            etcd_sidecar_requests_total{
              code=~"Unknown|FailedPrecondition|ResourceExhausted|Internal|Unavailable|DataLoss|DeadlineExceeded|429|5.."
            } > etcd_sidecar_requests_total offset 1m
            or etcd_sidecar_problem_info{state="active", reason="calls_failed"}
          )
          unless on (cluster_id, member) (
            member_reason:etcd_sidecar_member_fault:active or member:etcd_sidecar_has_leader:min == 0
          )
          unless on (cluster_id) ALERTS{alertname="EtcdSidecarNoSpace"}
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value | humanizePercentage }} of calls to {{ $labels.member }} fail"
          description: >-
            Run `kubectl exec POD -c etcd-sidecar -- etcd-sidecar tap --errors` to see the failing calls. For
            Unavailable or DeadlineExceeded, run `etcdctl endpoint status`. For ResourceExhausted or DataLoss, run
            `etcdctl alarm list`.

      # Among few calls, the one that met an election is the 99th percentile. So five must be slow.
      - alert: EtcdSidecarMemberSlow
        expr: |
          histogram_quantile(0.99, member_le:etcd_sidecar_request_duration_seconds:sum_rate5m) > 0.15
          and (member_le:etcd_sidecar_request_duration_seconds:sum_rate5m{le="+Inf"}
            - ignoring (le) member_le:etcd_sidecar_request_duration_seconds:sum_rate5m{le="0.15"}) * 300 >= 5
          unless on (cluster_id, member) (
            ALERTS{alertname=~"EtcdSidecarCallsFailing|EtcdSidecarMemberUnreachable"}
            or member:etcd_sidecar_has_leader:min == 0
          )
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The p99 latency of {{ $labels.member }} is {{ $value | humanizeDuration }}"
          description: >-
            Run `kubectl exec -it POD -c etcd-sidecar -- etcd-sidecar top` to see which calls are slow. If
            etcd_sidecar_member_rtt_seconds is high too, check the network. If this member alone is slow, check its
            disk and CPU. If all are, check the leader's disk.

      - alert: EtcdSidecarLeasesAtRisk
        expr: |
          sum by (namespace) (member_result:etcd_sidecar_lease_renewals:increase5m{result=~"late|expired"}) > 0
          unless on (namespace) (
            member:etcd_sidecar_cluster:info
            and on (cluster_id) ALERTS{
              alertname=~"EtcdSidecar(CallsFailing|MemberSlow|MemberHasNoLeader)", alertstate="firing"
            }
          )
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Apps keep renewing their leases late, or after they have expired
          description: >-
            An app may lose its lock or its registration. Run `kubectl exec -it POD -c etcd-sidecar -- etcd-sidecar
            top` to see its leases. If renewals are slow, check the leader. If not, look for pauses in the app, or
            give its leases a longer TTL.

      # An issuer is one alert, however many chains it is in.
      - alert: EtcdSidecarCertificateExpiring
        expr: |
          (
            min by (namespace, role, identity, link, subject) (
              link:etcd_sidecar_certificate_expiry:timestamp_seconds{role!="server", link!~"intermediate|root"}
              unless on (namespace) ALERTS{alertstate="firing", reason=~"client_cert_(expired|rejected)"}
            )
            or min by (link, subject) (
              link:etcd_sidecar_certificate_expiry:timestamp_seconds{role!="server", link=~"intermediate|root"}
              or member:etcd_sidecar_certificate_expiry:timestamp_seconds{link=~"intermediate|root"}
            )
          ) - time() < 7 * 86400
        labels:
          severity: warning
        annotations:
          summary: >-
            The certificate "{{ $labels.subject }}"{{ with $labels.namespace }} of pods in {{ . }}{{ end }} has
            {{ $value | humanizeDuration }} left
          description: >-
            Run `etcd-sidecar check{{ with $labels.namespace }} -n {{ . }}{{ end }}` to list the pods. Renew the
            certificate in their Secret. The sidecar loads it with no restart.

      - alert: EtcdSidecarMemberCertificateExpiring
        expr: |
          member:etcd_sidecar_certificate_expiry:timestamp_seconds{link!~"intermediate|root"} - time() < 7 * 86400
          unless on (cluster_id, member) ALERTS{alertname="EtcdSidecarMemberUnreachable", alertstate="firing"}
        labels:
          severity: warning
        annotations:
          summary: "The certificate of {{ $labels.member }} has {{ $value | humanizeDuration }} left"
          description: >-
            Renew it. Then run `kubectl exec POD -c etcd-sidecar -- etcd-sidecar doctor` to see the new date. The alert
            clears at the next full handshake.

      - alert: EtcdSidecarReloadFailed
        expr: count by (namespace) (etcd_sidecar_problem_info{state="active", reason="identity_not_reloaded"})
        for: 3m
        labels:
          severity: warning
        annotations:
          summary: "A changed identity cannot be loaded in {{ $value }} pod(s)"
          description: >-
            Run `kubectl logs POD -c etcd-sidecar`, which names the file and its fault, and fix the Secret. The
            sidecar goes on with the last good identity, but new pods will not start.

      - alert: EtcdSidecarPolicyDenials
        expr: |
          sum by (namespace) (method:etcd_sidecar_policy_denials:increase5m) > 0
          unless on (namespace) ALERTS{alertstate="firing", reason="cannot_be_judged"}
        labels:
          severity: warning
        annotations:
          summary: The policy denies calls
          description: >-
            Run `kubectl exec POD -c etcd-sidecar -- etcd-sidecar tap --errors` to see the keys. If the app should
            have them, add a rule. If not, find out why it asks.

      - alert: EtcdSidecarPolicyNotReloaded
        expr: count by (namespace) (etcd_sidecar_problem_info{state="active", reason="policy_not_reloaded"})
        for: 3m
        labels:
          severity: warning
        annotations:
          summary: "A changed policy cannot be loaded in {{ $value }} pod(s)"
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

# For `promtool test rules`, beside a copy of deploy/chart/files/alerts.yaml. Samples are a minute apart.
rule_files: [alerts.yaml]
evaluation_interval: 1m

tests:
  - name: a denial before the first scrape fires, and so does the same count after a restart
    interval: 1m
    input_series:
      - &scraped {series: 'etcd_sidecar_build_info{instance="a"}', values: 1x60}
      - {series: 'process_start_time_seconds{instance="a"}', values: 0x19 1200x20}
      - {series: 'etcd_sidecar_policy_decisions_total{instance="a", verdict="denied"}', values: 1x40}
    promql_expr_test:
      - &one_fires {expr: 'count(ALERTS{alertstate="firing"})', eval_time: 0m, exp_samples: [{labels: "{}", value: 1}]}
      - {expr: ALERTS, eval_time: 15m}
      - {<<: *one_fires, eval_time: 21m}

  - name: old errors do not fire when scraping starts, or resumes
    interval: 1m
    input_series:
      - &long_running {series: 'process_start_time_seconds{instance="a"}', values: -9000x60}
      - {series: 'etcd_sidecar_build_info{instance="a"}', values: 1x9 stale _x9 1x20}
      - {series: 'etcd_sidecar_etcd_errors_total{instance="a", error="no_space"}', values: 4x9 stale _x9 4x20}
      - {series: 'etcd_sidecar_requests_total{instance="a", member="m", code="Internal"}', values: 4x9 stale _x9 4x20}
    promql_expr_test:
      - {expr: "count_over_time(ALERTS[40m])", eval_time: 40m}

  - name: an HTTP proxy is no member
    interval: 1m
    input_series:
      - {series: 'etcd_sidecar_problem_info{member="http-proxy", source="connect", state="active"}', values: 1x30}
      - {series: 'etcd_sidecar_requests_total{member="http-proxy", code="502"}', values: 0+1x30}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 20m}

  - name: a member is one alert as its reason changes, also where it is known by address, and critical if an app has no other
    interval: 1m
    input_series:
      - {series: 'etcd_sidecar_member_info{instance="a", namespace="one", member="m", cluster_id="1", address="x:1"}', values: 1x30}
      - {series: 'etcd_sidecar_problem_info{instance="a", namespace="one", member="m", source="connect", reason="refused", state="active"}', values: 1x3 stale}
      - {series: 'etcd_sidecar_problem_info{instance="a", namespace="one", member="m", source="seen", reason="member_gone", state="active"}', values: _x4 1x26}
      - {series: 'etcd_sidecar_problem_info{instance="b", namespace="two", member="x:1", source="connect", reason="timeout", state="active"}', values: _x5 1x25}
      - {series: 'etcd_sidecar_app_failing{instance="b", namespace="two", reason="timeout"}', values: 0x11 1x18}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 4m}
      - expr: ALERTS
        eval_time: 11m
        exp_samples:
          - {labels: 'ALERTS{alertname="EtcdSidecarMemberUnreachable", alertstate="firing", severity="warning", member="m", cluster_id="1"}', value: 1}
      - expr: ALERTS
        eval_time: 20m
        exp_samples:
          - {labels: 'ALERTS{alertname="EtcdSidecarMemberUnreachable", alertstate="firing", severity="critical", member="m", cluster_id="1"}', value: 1}

  - name: a namespace that is cut off from members which serve others is one alert, and so is a bad Secret
    interval: 1m
    input_series:
      - {series: 'etcd_sidecar_member_info{instance="a", member="m", cluster_id="1", address="x:1"}', values: 1x20}
      - {series: 'etcd_sidecar_member_info{instance="a", member="n", cluster_id="1", address="y:1"}', values: 1x20}
      - {series: 'etcd_sidecar_connections_active{instance="a", member="m"}', values: 1x20}
      - {series: 'etcd_sidecar_connections_active{instance="a", member="n"}', values: 1x20}
      - {series: 'etcd_sidecar_problem_info{instance="b", namespace="walled", member="x:1", source="connect", reason="timeout", state="active"}', values: 1x20}
      - {series: 'etcd_sidecar_problem_info{instance="b", namespace="walled", member="y:1", source="connect", reason="timeout", state="active"}', values: 1x20}
      - {series: 'etcd_sidecar_app_failing{instance="b", namespace="walled", reason="timeout"}', values: 1x20}
      - {series: 'etcd_sidecar_problem_info{instance="c", namespace="secret", member="x:1", source="tls", reason="client_cert_untrusted", state="active"}', values: 1x20}
      - {series: 'etcd_sidecar_problem_info{instance="d", namespace="secret", member="y:1", source="tls", reason="client_cert_untrusted", state="active"}', values: 1x20}
    promql_expr_test:
      - expr: count by (alertname, namespace) (ALERTS)
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="EtcdSidecarAppFailing", namespace="walled"}', value: 1}
          - {labels: '{alertname="EtcdSidecarTLSErrors", namespace="secret"}', value: 1}
    alert_rule_test:
      - alertname: EtcdSidecarAppFailing
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: walled, reason: timeout}
            exp_annotations:
              summary: "Calls to etcd fail in 1 pod(s): timeout"
              description: >-
                Run `etcd-sidecar check -n walled` for the pods and the fix. Then run
                `kubectl exec POD -c etcd-sidecar -- etcd-sidecar doctor` for the evidence.

  - name: a member that apps were steered off fires, though none of their calls fail
    interval: 1m
    input_series:
      - {series: 'etcd_sidecar_member_avoided{member="hung", reason="no_reply"}', values: 1x20}
      - {series: 'etcd_sidecar_member_avoided{member="back", reason="no_reply"}', values: 1x2 0x18}
      - {series: 'etcd_sidecar_member_avoided{member="cut", reason="no_leader"}', values: 1x20}
    promql_expr_test:
      - expr: count by (alertname, member) (ALERTS)
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="EtcdSidecarMemberUnreachable", member="hung"}', value: 1}
          - {labels: '{alertname="EtcdSidecarMemberHasNoLeader", member="cut"}', value: 1}

  - name: calls fail above one in a hundred, and the caller's mistakes do not count
    interval: 1m
    input_series:
      - {series: 'etcd_sidecar_requests_total{member="bad", code="OK"}', values: 0+980x20}
      - {series: 'etcd_sidecar_requests_total{member="bad", code="DeadlineExceeded"}', values: 0+20x20}
      - {series: 'etcd_sidecar_requests_total{member="good", code="OK"}', values: 0+1000x20}
      - {series: 'etcd_sidecar_requests_total{member="good", code="Unavailable"}', values: 0+5x20}
      - {series: 'etcd_sidecar_requests_total{member="good", code="Canceled"}', values: 0+500x20}
      - {series: 'etcd_sidecar_requests_total{member="good", code="404"}', values: 0+500x20}
    promql_expr_test:
      - expr: count by (alertname, member) (ALERTS)
        eval_time: 15m
        exp_samples: [{labels: '{alertname="EtcdSidecarCallsFailing", member="bad"}', value: 1}]

  - name: only the slow member fires, after ten minutes, and Defragment may be slow
    interval: 1m
    input_series:
      - {series: 'etcd_sidecar_request_duration_seconds_bucket{member="slow", le="0.15"}', values: 0+95x30}
      - {series: 'etcd_sidecar_request_duration_seconds_bucket{member="slow", le="1"}', values: 0+100x30}
      - {series: 'etcd_sidecar_request_duration_seconds_bucket{member="slow", le="+Inf"}', values: 0+100x30}
      - {series: 'etcd_sidecar_request_duration_seconds_bucket{member="fast", le="0.15"}', values: 0+100x30}
      - {series: 'etcd_sidecar_request_duration_seconds_bucket{member="fast", le="1"}', values: 0+100x30}
      - {series: 'etcd_sidecar_request_duration_seconds_bucket{member="fast", le="+Inf"}', values: 0+100x30}
      - {series: 'etcd_sidecar_request_duration_seconds_bucket{member="fast", method="Defragment", le="1"}', values: 0+9x30}
      - {series: 'etcd_sidecar_request_duration_seconds_bucket{member="fast", method="Defragment", le="+Inf"}', values: 0+9x30}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 9m}
      - expr: count by (alertname, member) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{alertname="EtcdSidecarMemberSlow", member="slow"}', value: 1}]

  - name: certificates fire a week ahead, but not a member's that one pod has seen renewed
    interval: 1m
    input_series:
      - {series: 'etcd_sidecar_certificate_expiry_timestamp_seconds{pod="a", role="client"}', values: 605400x20}
      - {series: 'etcd_sidecar_certificate_info{pod="a", role="client", link="intermediate", subject="CN=mid"}', values: 1x20}
      - {series: 'etcd_sidecar_certificate_expiry_timestamp_seconds{pod="a", role="ca"}', values: 9000000x20}
      - {series: 'etcd_sidecar_certificate_expiry_timestamp_seconds{pod="a", role="server", member="old"}', values: 605400x20}
      - {series: 'etcd_sidecar_certificate_expiry_timestamp_seconds{pod="a", role="server", member="new"}', values: 605400x20}
      - {series: 'etcd_sidecar_certificate_expiry_timestamp_seconds{pod="b", role="server", member="new"}', values: 9000000x20}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 9m}
      - expr: count by (alertname, role, member, link, subject) (ALERTS{alertstate="firing"})
        eval_time: 11m
        exp_samples:
          - {labels: '{alertname="EtcdSidecarCertificateExpiring", link="intermediate", subject="CN=mid"}', value: 1}
          - {labels: '{alertname="EtcdSidecarMemberCertificateExpiring", member="old"}', value: 1}

  - name: a CA that ends is one alert, and another cluster's member of the same name hides nothing
    interval: 1m
    input_series:
      - {series: 'etcd_sidecar_certificate_expiry_timestamp_seconds{namespace="one", role="ca"}', values: 9000x20}
      - {series: 'etcd_sidecar_certificate_info{namespace="one", role="ca", link="root", subject="CN=ca"}', values: 1x20}
      - {series: 'etcd_sidecar_certificate_expiry_timestamp_seconds{namespace="two", role="server", member="n"}', values: 9000x20}
      - {series: 'etcd_sidecar_certificate_info{namespace="two", role="server", member="n", link="root", subject="CN=ca"}', values: 1x20}
      - {series: 'etcd_sidecar_member_info{instance="a", member="m", cluster_id="1"}', values: 1x20}
      - {series: 'etcd_sidecar_member_info{instance="b", member="m", cluster_id="2"}', values: 1x20}
      - {series: 'etcd_sidecar_certificate_expiry_timestamp_seconds{instance="a", role="server", member="m"}', values: 9000x20}
      - {series: 'etcd_sidecar_certificate_expiry_timestamp_seconds{instance="b", role="server", member="m"}', values: 9000000x20}
    promql_expr_test:
      - expr: count by (alertname, subject, cluster_id) (ALERTS)
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="EtcdSidecarCertificateExpiring", subject="CN=ca"}', value: 1}
          - {labels: '{alertname="EtcdSidecarMemberCertificateExpiring", cluster_id="1"}', value: 1}

  - name: a lost quorum is one alert, a member that is cut off is another, and an election is none
    interval: 1m
    input_series:
      - {series: 'etcd_sidecar_member_info{instance="a", member="m", cluster_id="lost"}', values: 1x20}
      - {series: 'etcd_sidecar_member_info{instance="a", member="n", cluster_id="lost"}', values: 1x20}
      - {series: 'etcd_sidecar_member_has_leader{instance="a", member="m"}', values: 0x20}
      - {series: 'etcd_sidecar_member_has_leader{instance="a", member="n"}', values: 0x20}
      - {series: 'etcd_sidecar_requests_total{instance="a", member="m", code="Unavailable"}', values: 0+9x20}
      - {series: 'etcd_sidecar_member_has_leader{member="cut"}', values: 1x6 0x20}
      - {series: 'etcd_sidecar_member_has_leader{member="electing"}', values: 1x7 0 1x20}
    promql_expr_test:
      - expr: count by (alertname, member, cluster_id) (count_over_time(ALERTS{alertstate="firing"}[20m]))
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="EtcdSidecarMemberHasNoLeader", cluster_id="lost"}', value: 1}
          - {labels: '{alertname="EtcdSidecarMemberHasNoLeader", member="cut"}', value: 1}

  - name: NOSPACE is one alert from its first error, and leases fire only if they stay late
    interval: 1m
    input_series:
      - *scraped
      - *long_running
      - {series: 'etcd_sidecar_etcd_errors_total{instance="a", member="m", error="no_space"}', values: _x10 1+1x30}
      - {series: 'etcd_sidecar_app_failing{instance="a", reason="no_space"}', values: _x10 1x30}
      - {series: 'etcd_sidecar_requests_total{instance="a", member="m", code="ResourceExhausted"}', values: _x10 1+1x30}
      - {series: 'etcd_sidecar_etcd_errors_total{instance="a", namespace="b", error="compacted"}', values: 0+9x40}
      - {series: 'etcd_sidecar_lease_renewals_total{instance="a", namespace="once", result="late"}', values: _x10 1x30}
      - {series: 'etcd_sidecar_lease_renewals_total{instance="a", namespace="often", result="late"}', values: 0+1x40}
    promql_expr_test:
      - {<<: *one_fires, eval_time: 10m}
      - expr: count by (alertname, namespace) (count_over_time(ALERTS{alertstate="firing"}[40m]))
        eval_time: 35m
        exp_samples:
          - {labels: '{alertname="EtcdSidecarNoSpace"}', value: 1}
          - {labels: '{alertname="EtcdSidecarLeasesAtRisk", namespace="often"}', value: 1}

  - name: a first denial fires and so does an identity that does not load, but not an audit or an old denial
    interval: 1m
    input_series:
      - *scraped
      - {series: 'etcd_sidecar_policy_decisions_total{instance="a", namespace="new", verdict="denied"}', values: _x12 1x8}
      - {series: 'etcd_sidecar_policy_decisions_total{instance="a", namespace="old", verdict="denied"}', values: 1x20}
      - {series: 'etcd_sidecar_policy_decisions_total{instance="a", namespace="audit", verdict="would_deny"}', values: 1+1x20}
      - {series: 'etcd_sidecar_problem_info{namespace="broken", reason="identity_not_reloaded", state="active"}', values: 1x20}
      - {series: 'etcd_sidecar_problem_info{namespace="fixed", reason="identity_not_reloaded", state="over"}', values: 1x20}
    promql_expr_test:
      - expr: count by (alertname, namespace) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="EtcdSidecarPolicyDenials", namespace="new"}', value: 1}
          - {labels: '{alertname="EtcdSidecarReloadFailed", namespace="broken"}', value: 1}

  - name: a sidecar that stopped or never started fires, but not a finished Job's or another exporter
    interval: 1m
    input_series:
      - {series: 'up{instance="a", namespace="stopped"}', values: 1x4 0x20}
      - {series: 'etcd_sidecar_build_info{instance="a"}', values: 1x4 stale}
      - {series: 'up{instance="b", namespace="never", container="etcd-sidecar"}', values: 0x25}
      - {series: 'up{instance="c", namespace="job", pod="done", container="etcd-sidecar"}', values: 1x4 0x20}
      - {series: 'kube_pod_status_phase{namespace="job", pod="done", phase="Succeeded"}', values: 0x4 1x20}
      - {series: 'up{instance="d", namespace="other"}', values: 0x25}
    promql_expr_test:
      - expr: count by (alertname, namespace) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="EtcdSidecarDown", namespace="stopped"}', value: 1}
          - {labels: '{alertname="EtcdSidecarDown", namespace="never"}', value: 1}

  - name: the webhook's alerts need every replica down, refusals that go on, or a certificate that ends
    interval: 1m
    input_series:
      - {series: 'up{job="a", instance="1", namespace="down"}', values: 1x4 0x60}
      - {series: 'etcd_sidecar_webhook_certificate_expiry_timestamp_seconds{job="a", namespace="down"}', values: 9000000x4 stale}
      - {series: 'up{job="b", instance="1", namespace="half"}', values: 1x4 0x60}
      - {series: 'up{job="b", instance="2", namespace="half"}', values: 1x65}
      - {series: 'etcd_sidecar_webhook_certificate_expiry_timestamp_seconds{job="b", namespace="half"}', values: 9000x65}
      - {series: 'etcd_sidecar_webhook_reviews_total{namespace="once", result="refused"}', values: 0x4 1x60}
      - {series: 'etcd_sidecar_webhook_reviews_total{namespace="often", result="refused"}', values: 0+1x65}
    promql_expr_test:
      - expr: count by (alertname, namespace) (ALERTS{alertstate="firing"})
        eval_time: 45m
        exp_samples:
          - {labels: '{alertname="EtcdSidecarWebhookDown", namespace="down"}', value: 1}
          - {labels: '{alertname="EtcdSidecarWebhookCertificateExpiring", namespace="half"}', value: 1}
          - {labels: '{alertname="EtcdSidecarWebhookRefusesPods", namespace="often"}', value: 1}

# For `promtool test rules`, beside a copy of deploy/chart/files/alerts.yaml. Samples are a minute apart.
rule_files: [alerts.yaml]
evaluation_interval: 1m

tests:
  - name: a first error fires and clears, and a later one fires again
    interval: 1m
    input_series:
      - &scraped {series: 'etcd_sidecar_build_info{instance="a"}', values: 1x60}
      - &long_running {series: 'process_start_time_seconds{instance="a"}', values: -9000x60}
      - series: etcd_sidecar_tls_errors_total{instance="a", pod="web", member="m", address="x", reason="server_expired"}
        values: _x10 1x19 2x20
      - series: etcd_sidecar_connect_errors_total{instance="a", member="m", address="x", reason="refused"}
        values: _x10 1x19 2x20
      - {series: 'etcd_sidecar_requests_total{instance="a", member="m", code="Unavailable"}', values: _x10 1x19 2x20}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 9m}
      - &three_fire {expr: 'count(ALERTS{alertstate="firing"})', eval_time: 10m, exp_samples: [{labels: "{}", value: 3}]}
      - {expr: ALERTS, eval_time: 20m}
      - {<<: *three_fire, eval_time: 31m}
    alert_rule_test:
      - alertname: EtcdSidecarTLSErrors
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, reason: server_expired}
            exp_annotations:
              summary: "TLS to etcd fails in 1 pod(s): server_expired"
              description: >-
                Run `etcd-sidecar check` to list the pods. Then run `kubectl exec POD -c etcd-sidecar -- etcd-sidecar doctor`
                for the evidence and the fix.

  - name: an error before the first scrape fires, and so does the same count after a restart
    interval: 1m
    input_series:
      - *scraped
      - {series: 'process_start_time_seconds{instance="a"}', values: 0x19 1200x20}
      - {series: 'etcd_sidecar_tls_errors_total{instance="a", member="m"}', values: 1x40}
      - {series: 'etcd_sidecar_connect_errors_total{instance="a", member="m"}', values: 1x40}
      - {series: 'etcd_sidecar_requests_total{instance="a", member="m", code="503"}', values: 1x40}
    promql_expr_test:
      - {<<: *three_fire, eval_time: 0m}
      - {expr: ALERTS, eval_time: 15m}
      - {<<: *three_fire, eval_time: 21m}

  - name: old errors do not fire when scraping starts, or resumes
    interval: 1m
    input_series:
      - *long_running
      - {series: 'etcd_sidecar_build_info{instance="a"}', values: 1x9 stale _x9 1x20}
      - {series: 'etcd_sidecar_tls_errors_total{instance="a", member="m"}', values: 4x9 stale _x9 4x20}
      - {series: 'etcd_sidecar_connect_errors_total{instance="a", member="m"}', values: 4x9 stale _x9 4x20}
      - {series: 'etcd_sidecar_requests_total{instance="a", member="m", code="Internal"}', values: 4x9 stale _x9 4x20}
    promql_expr_test:
      - {expr: "count_over_time(ALERTS[40m])", eval_time: 40m}

  - name: an HTTP proxy is no member
    interval: 1m
    input_series:
      - *scraped
      - *long_running
      - {series: 'etcd_sidecar_connect_errors_total{instance="a", member="http-proxy"}', values: 0+1x30}
      - {series: 'etcd_sidecar_requests_total{instance="a", member="http-proxy", code="502"}', values: 0+1x30}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 20m}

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
          - {labels: '{alertname="EtcdSidecarCertificateExpiring", role="client", link="intermediate", subject="CN=mid"}', value: 1}
          - {labels: '{alertname="EtcdSidecarMemberCertificateExpiring", member="old"}', value: 1}

  - name: a failed reload fires, and goes on while none has worked
    interval: 1m
    input_series:
      - {series: 'etcd_sidecar_identity_reloads_total{namespace="fixed", result="error"}', values: 0x4 1x60}
      - {series: 'etcd_sidecar_identity_reloads_total{namespace="fixed", result="ok"}', values: 3x9 4x60}
      - {series: 'etcd_sidecar_identity_reloads_total{namespace="broken", result="error"}', values: 0x4 1x60}
      - {series: 'etcd_sidecar_identity_reloads_total{namespace="broken", result="ok"}', values: 0x70}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 4m}
      - {expr: 'count(ALERTS{alertstate="firing"})', eval_time: 5m, exp_samples: [{labels: "{}", value: 2}]}
      - expr: count by (alertname, namespace) (ALERTS)
        eval_time: 60m
        exp_samples: [{labels: '{alertname="EtcdSidecarReloadFailed", namespace="broken"}', value: 1}]

  - name: one bad Secret is one alert, and a member that some pods know only by address is one too
    interval: 1m
    input_series:
      - {series: 'etcd_sidecar_tls_errors_total{instance="a", member="m", reason="client_cert_expired"}', values: 0+1x20}
      - {series: 'etcd_sidecar_tls_errors_total{instance="a", member="n", reason="client_cert_expired"}', values: 0+1x20}
      - {series: 'etcd_sidecar_tls_errors_total{instance="b", member="m", reason="client_cert_expired"}', values: 0+1x20}
      - {series: 'etcd_sidecar_certificate_expiry_timestamp_seconds{instance="a", role="client"}', values: 1x20}
      - {series: 'etcd_sidecar_certificate_expiry_timestamp_seconds{instance="b", role="client"}', values: 1x20}
      - {series: 'etcd_sidecar_member_info{instance="a", member="m", address="x:1"}', values: 1x20}
      - {series: 'etcd_sidecar_connect_errors_total{instance="a", member="m", address="x:1"}', values: 0+1x20}
      - {series: 'etcd_sidecar_connect_errors_total{instance="b", member="x:1", address="x:1"}', values: 0+1x20}
    promql_expr_test:
      - expr: count by (alertname, member) (ALERTS)
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="EtcdSidecarTLSErrors"}', value: 1}
          - {labels: '{alertname="EtcdSidecarCertificateExpiring"}', value: 1}
          - {labels: '{alertname="EtcdSidecarMemberUnreachable", member="m"}', value: 1}

  - name: a lasting loss of the leader, a first late lease, NOSPACE and the gateway's 429 fire, and their harmless kin do not
    interval: 1m
    input_series:
      - *scraped
      - *long_running
      - {series: 'etcd_sidecar_member_has_leader{member="cut"}', values: 1x6 0x20}
      - {series: 'etcd_sidecar_member_has_leader{member="electing"}', values: 1x9 0 1x20}
      - {series: 'etcd_sidecar_lease_renewals_total{instance="a", result="ok"}', values: 0+9x20}
      - {series: 'etcd_sidecar_lease_renewals_total{instance="a", result="late"}', values: _x10 1x20}
      - {series: 'etcd_sidecar_etcd_errors_total{instance="a", error="no_space"}', values: _x10 1x20}
      - {series: 'etcd_sidecar_etcd_errors_total{instance="a", namespace="b", error="compacted"}', values: 0+9x20}
      - {series: 'etcd_sidecar_requests_total{instance="a", member="m", code="429"}', values: _x10 1x20}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 6m}
      - expr: count by (alertname, member, result) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="EtcdSidecarMemberHasNoLeader", member="cut"}', value: 1}
          - {labels: '{alertname="EtcdSidecarLeasesAtRisk", result="late"}', value: 1}
          - {labels: '{alertname="EtcdSidecarNoSpace"}', value: 1}
          - {labels: '{alertname="EtcdSidecarCallsFailing", member="m"}', value: 1}

  - name: a first denial fires and so does a policy that does not load, but not an audit or an old denial
    interval: 1m
    input_series:
      - {series: 'etcd_sidecar_build_info{instance="a"}', values: 1x20}
      - {series: 'etcd_sidecar_policy_decisions_total{instance="a", method="Put", verdict="denied"}', values: _x12 1x8}
      - {series: 'etcd_sidecar_policy_decisions_total{instance="a", method="Txn", verdict="denied"}', values: 1x20}
      - {series: 'etcd_sidecar_policy_decisions_total{instance="a", method="Range", verdict="would_deny"}', values: 1+1x20}
      - {series: 'etcd_sidecar_policy_reloads_total{instance="a", result="error"}', values: 0x10 1x10}
    promql_expr_test:
      - expr: count by (alertname, method) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="EtcdSidecarPolicyDenials", method="Put"}', value: 1}
          - {labels: '{alertname="EtcdSidecarPolicyNotReloaded"}', value: 1}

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

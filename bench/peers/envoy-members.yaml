static_resources:
  listeners:
    - address:
        socket_address: { address: 127.0.0.1, port_value: 15379 }
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: etcd
                stream_idle_timeout: 0s
                route_config:
                  virtual_hosts:
                    - name: etcd
                      domains: ["*"]
                      routes:
                        # A slow read is also sent to a second member, and the first reply wins. That is not safe for a write.
                        - match: { path: /etcdserverpb.KV/Range }
                          route:
                            cluster: etcd
                            timeout: 0s
                            hedge_policy: { hedge_on_per_try_timeout: true }
                            retry_policy:
                              retry_on: connect-failure,refused-stream,reset,unavailable
                              num_retries: 2
                              per_try_timeout: 0.25s
                              host_selection_retry_max_attempts: 5
                              retry_host_predicate:
                                - name: envoy.retry_host_predicates.previous_hosts
                                  typed_config:
                                    "@type": type.googleapis.com/envoy.extensions.retry.host.previous_hosts.v3.PreviousHostsPredicate
                        - match: { prefix: / }
                          route:
                            cluster: etcd
                            timeout: 0s
                            retry_policy: { retry_on: "connect-failure,refused-stream", num_retries: 2 }
                http_filters:
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
  clusters:
    - name: etcd
      connect_timeout: 0.5s
      circuit_breakers:
        thresholds:
          - { max_retries: 1000 }
      # A member that leaves a call unanswered gets no more while another is idle. This saves more than the checks do.
      load_balancing_policy:
        policies:
          - typed_extension_config:
              name: envoy.load_balancing_policies.least_request
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.load_balancing_policies.least_request.v3.LeastRequest
                selection_method: FULL_SCAN
      # etcd's /health makes a linearizable read, so it also fails on a member that is cut off.
      health_checks:
        - http_health_check: { path: /health, codec_client_type: HTTP2 }
          interval: 0.25s
          no_traffic_interval: 0.25s
          timeout: 0.5s
          unhealthy_threshold: 1
          healthy_threshold: 2
      outlier_detection: { consecutive_5xx: 2, interval: 1s, base_ejection_time: 5s, max_ejection_percent: 34 }
      load_assignment:
        cluster_name: etcd
        endpoints:
          - lb_endpoints:
              - endpoint: { address: { socket_address: { address: "@MEMBER_0@", port_value: 2379 } } }
              - endpoint: { address: { socket_address: { address: "@MEMBER_1@", port_value: 2379 } } }
              - endpoint: { address: { socket_address: { address: "@MEMBER_2@", port_value: 2379 } } }
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config: { http2_protocol_options: {} }
      transport_socket:
        name: envoy.transport_sockets.tls
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext
          common_tls_context:
            alpn_protocols: [h2]
            tls_params: { tls_minimum_protocol_version: TLSv1_3, tls_maximum_protocol_version: TLSv1_3 }
            tls_certificates:
              - certificate_chain: { filename: app.crt }
                private_key: { filename: app.key }
            validation_context:
              trusted_ca: { filename: ca.crt }
              match_typed_subject_alt_names:
                - { san_type: DNS, matcher: { exact: etcd.bench } }

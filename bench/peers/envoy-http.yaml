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
                generate_request_id: false
                stream_idle_timeout: 0s
                route_config:
                  virtual_hosts:
                    - name: etcd
                      domains: ["*"]
                      routes:
                        - match: { prefix: / }
                          route: { cluster: etcd, timeout: 0s }
                http_filters:
                  - name: envoy.filters.http.grpc_stats
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.grpc_stats.v3.FilterConfig
                      stats_for_all_methods: true
                      enable_upstream_stats: true
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
                      dynamic_stats: false
                      suppress_envoy_headers: true
  clusters:
    - name: etcd
      connect_timeout: 30s
      circuit_breakers:
        thresholds:
          - { max_connections: 100000, max_pending_requests: 100000, max_requests: 100000 }
      load_assignment:
        cluster_name: etcd
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address:
                    socket_address: { address: "@ETCD_IP@", port_value: 2379 }
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          use_downstream_protocol_config: { http_protocol_options: {}, http2_protocol_options: {} }
      transport_socket:
        name: envoy.transport_sockets.tls
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext
          common_tls_context:
            alpn_protocols: ["@ALPN@"]
            tls_params:
              tls_minimum_protocol_version: TLSv1_3
              tls_maximum_protocol_version: TLSv1_3
              ecdh_curves: [X25519]
            tls_certificates:
              - certificate_chain: { filename: app.crt }
                private_key: { filename: app.key }
            validation_context:
              trusted_ca: { filename: ca.crt }
              match_typed_subject_alt_names:
                - { san_type: DNS, matcher: { exact: etcd.bench } }

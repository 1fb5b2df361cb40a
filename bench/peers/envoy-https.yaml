static_resources:
  listeners:
    - address:
        socket_address: { address: 127.0.0.1, port_value: 15379 }
      filter_chains:
        - filters:
            - name: envoy.filters.network.tcp_proxy
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.tcp_proxy.v3.TcpProxy
                stat_prefix: etcd
                cluster: etcd
                idle_timeout: 0s
          transport_socket:
            name: envoy.transport_sockets.tls
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.DownstreamTlsContext
              common_tls_context:
                alpn_protocols: ["@ALPN@"]
                tls_certificates:
                  - certificate_chain: { filename: front.pem }
                    private_key: { filename: front.pem }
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

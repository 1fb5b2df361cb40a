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

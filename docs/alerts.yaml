# Example Prometheus rules for the metrics in metrics.md. alerts_test.yaml tests them.
groups:
  - name: etcdpool
    rules:
      - alert: RemoteClusterDown
        expr: etcdpool_connection_state{target="APIServer", state="Down"} == 1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: The API server of {{ $labels.cluster_namespace }}/{{ $labels.cluster_name }} is down.
      # The state has no reason, so it is taken from the failures. The pool dials
      # at least once in each Breaker.MaxBackoff, which the range must exceed.
      - alert: RemoteClusterStorageUnavailable
        expr: |
          increase(etcdpool_failures_total{target="APIServer", reason="StorageUnavailable"}[5m]) > 0
          and on (pool, cluster_namespace, cluster_name) etcdpool_connection_state{target="APIServer", state="Down"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The API server of {{ $labels.cluster_namespace }}/{{ $labels.cluster_name }} answers, and cannot reach its etcd. Check etcd's quorum.
      - alert: RemoteClusterDegraded
        expr: etcdpool_connection_state{state="Degraded"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: New connections to {{ $labels.cluster_namespace }}/{{ $labels.cluster_name }} fail. It is down once the held one breaks.
      - alert: RemoteEtcdMemberUnreachable
        expr: |
          etcdpool_connection_state{target="Etcd", state="Down"} == 1
          unless on (pool, cluster_namespace, cluster_name) etcdpool_connection_state{target="APIServer", state="Down"}
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: etcd on {{ $labels.node }} in {{ $labels.cluster_namespace }}/{{ $labels.cluster_name }} cannot be reached.
      - alert: RemoteClusterRejectsCredentials
        expr: increase(etcdpool_failures_total{reason=~"Unauthorized|Untrusted"}[10m]) > 5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The Secrets of {{ $labels.cluster_namespace }}/{{ $labels.cluster_name }} do not match its servers.
      # Tokens and minted etcd certificates are short-lived by design. Nobody
      # renews a supplied etcd certificate, so that has a label of its own.
      - alert: RemoteClusterCredentialExpiring
        expr: etcdpool_credential_expiry_timestamp_seconds{credential=~"api-ca|api-client-certificate|etcd-ca|etcd-supplied-certificate"} - time() < 14 * 86400
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.credential }} of {{ $labels.cluster_namespace }}/{{ $labels.cluster_name }} expires within two weeks.
      - alert: RemoteCallsSlow
        expr: histogram_quantile(0.99, sum by (pool, target, le) (rate(etcdpool_call_duration_seconds_bucket[10m]))) > 2.5
        for: 30m
        labels: {severity: info}
        annotations:
          summary: One in a hundred {{ $labels.target }} calls takes more than 2.5 s.
      - alert: OperatorNeedsCPU
        expr: rate(etcdpool_process_lost_seconds_total[5m]) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The operator is short of CPU, so it finds outages late. Raise its CPU limit, or give it fewer clusters.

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
  # These need etcdadmin.WithMetrics, and an inspection of each cluster every few minutes.
  - name: etcdpool-etcd
    rules:
      - alert: EtcdQuorumLost
        expr: etcdpool_etcd_quorum_lost == 1
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: The etcd of {{ $labels.cluster_namespace }}/{{ $labels.cluster_name }} has no quorum.
      # The other rules are silent while there is no report, so this one must not be.
      - alert: EtcdHealthUnknown
        expr: |
          etcdpool_etcd_inspection_success == 0
          or etcdpool_etcd_inspection_age_seconds > 900
          or (etcdpool_etcd_quorum == 0 and etcdpool_etcd_quorum_lost == 0)
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Nothing shows that the etcd of {{ $labels.cluster_namespace }}/{{ $labels.cluster_name }} works.
      - alert: EtcdIdentityInDoubt
        expr: etcdpool_etcd_disagreement{kind=~"ClusterIDMismatch|ClusterReplaced|ClusterSplit"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The members of {{ $labels.cluster_namespace }}/{{ $labels.cluster_name }} are not the one etcd that was known ({{ $labels.kind }}).
      # One or two voters never tolerate a fault, so they are left out.
      - alert: EtcdOneFaultFromOutage
        expr: |
          etcdpool_etcd_fault_tolerance == 0 and etcdpool_etcd_quorum == 1
          and count without (member_id, member, node, role, version) (etcdpool_etcd_member_info{role!="learner"}) >= 3
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: The etcd of {{ $labels.cluster_namespace }}/{{ $labels.cluster_name }} loses its quorum if one more voter fails.
      - alert: EtcdMemberNotHealthy
        expr: etcdpool_etcd_member_health{health="Healthy"} == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: etcd member {{ $labels.member }} ({{ $labels.member_id }}) of {{ $labels.cluster_namespace }}/{{ $labels.cluster_name }} is not healthy.
      - alert: EtcdAlarm
        expr: etcdpool_etcd_alarm == 1
        labels: {severity: critical}
        annotations:
          summary: The etcd of {{ $labels.cluster_namespace }}/{{ $labels.cluster_name }} has a {{ $labels.alarm }} alarm, and takes no writes.
      # etcd reports its quota from 3.6 on. For older members, this assumes the default of 2 GiB.
      - alert: EtcdNearQuota
        expr: |
          etcdpool_etcd_member_db_size_bytes
          / (etcdpool_etcd_member_db_quota_bytes or etcdpool_etcd_member_db_size_bytes * 0 + 2 * 1024 ^ 3) > 0.8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: etcd member {{ $labels.member }} of {{ $labels.cluster_namespace }}/{{ $labels.cluster_name }} has used over 80% of its quota.
      - alert: EtcdCertificateExpiring
        expr: etcdpool_etcd_member_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: The certificate of etcd member {{ $labels.member }} of {{ $labels.cluster_namespace }}/{{ $labels.cluster_name }} expires within two weeks.

# Run with: $(hack/promtool.sh) test rules docs/alerts_test.yaml
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - name: an API server that stays down
    interval: 1m
    input_series:
      - series: etcdpool_connection_state{pool="p", cluster_namespace="ns", cluster_name="down", target="APIServer", state="Down"}
        values: 1x20
      - series: etcdpool_connection_state{pool="p", cluster_namespace="ns", cluster_name="brief", target="APIServer", state="Down"}
        values: 1x8 stale
      - series: etcdpool_connection_state{pool="p", cluster_namespace="ns", cluster_name="member", target="Etcd", node="a", state="Down"}
        values: 1x20
    alert_rule_test:
      - {eval_time: 9m, alertname: RemoteClusterDown}
      - eval_time: 10m
        alertname: RemoteClusterDown
        exp_alerts:
          - exp_labels: {pool: p, cluster_namespace: ns, cluster_name: down, target: APIServer, state: Down, severity: critical}
            exp_annotations:
              summary: The API server of ns/down is down.

  - name: storage that is lost, and not one server's or another cause
    interval: 1m
    input_series:
      - series: etcdpool_connection_state{pool="p", cluster_namespace="ns", cluster_name="lost", target="APIServer", state="Down"}
        values: 1x20 stale
      - series: etcdpool_failures_total{pool="p", cluster_namespace="ns", cluster_name="lost", target="APIServer", reason="StorageUnavailable"}
        values: 1+2x20 41x10
      - series: etcdpool_failures_total{pool="p", cluster_namespace="ns", cluster_name="lost", target="Etcd", reason="StorageUnavailable"}
        values: 1+6x20
      - series: etcdpool_connection_state{pool="p", cluster_namespace="ns", cluster_name="moved", target="APIServer", state="Connected"}
        values: 1x30
      - series: etcdpool_failures_total{pool="p", cluster_namespace="ns", cluster_name="moved", target="APIServer", reason="StorageUnavailable"}
        values: 1+1x30
      - series: etcdpool_connection_state{pool="p", cluster_namespace="ns", cluster_name="refused", target="APIServer", state="Down"}
        values: 1x30
      - series: etcdpool_failures_total{pool="p", cluster_namespace="ns", cluster_name="refused", target="APIServer", reason="StorageUnavailable"}
        values: 7x30
      - series: etcdpool_failures_total{pool="p", cluster_namespace="ns", cluster_name="refused", target="APIServer", reason="Refused"}
        values: 1+2x30
    alert_rule_test:
      - {eval_time: 5m, alertname: RemoteClusterStorageUnavailable}
      - eval_time: 6m
        alertname: RemoteClusterStorageUnavailable
        exp_alerts:
          - exp_labels: {pool: p, cluster_namespace: ns, cluster_name: lost, target: APIServer, reason: StorageUnavailable, severity: critical}
            exp_annotations:
              summary: The API server of ns/lost answers, and cannot reach its etcd. Check etcd's quorum.
      - {eval_time: 21m, alertname: RemoteClusterStorageUnavailable}

  - name: a connection that cannot be replaced
    interval: 1m
    input_series:
      - series: etcdpool_connection_state{pool="p", cluster_namespace="ns", cluster_name="held", target="APIServer", state="Degraded"}
        values: 1x20
      - series: etcdpool_connection_state{pool="p", cluster_namespace="ns", cluster_name="well", target="APIServer", state="Connected"}
        values: 1x20
    alert_rule_test:
      - {eval_time: 14m, alertname: RemoteClusterDegraded}
      - eval_time: 15m
        alertname: RemoteClusterDegraded
        exp_alerts:
          - exp_labels: {pool: p, cluster_namespace: ns, cluster_name: held, target: APIServer, state: Degraded, severity: warning}
            exp_annotations:
              summary: New connections to ns/held fail. It is down once the held one breaks.

  - name: a member that is down, unless its API server is
    interval: 1m
    input_series:
      - series: etcdpool_connection_state{pool="p", cluster_namespace="ns", cluster_name="one", target="APIServer", state="Connected"}
        values: 1x20
      - series: etcdpool_connection_state{pool="p", cluster_namespace="ns", cluster_name="one", target="Etcd", node="a", state="Down"}
        values: 1x20
      - series: etcdpool_connection_state{pool="p", cluster_namespace="ns", cluster_name="one", target="Etcd", node="b", state="Connected"}
        values: 1x20
      - series: etcdpool_connection_state{pool="p", cluster_namespace="ns", cluster_name="all", target="APIServer", state="Down"}
        values: 1x20
      - series: etcdpool_connection_state{pool="p", cluster_namespace="ns", cluster_name="all", target="Etcd", node="a", state="Down"}
        values: 1x20
    alert_rule_test:
      - {eval_time: 14m, alertname: RemoteEtcdMemberUnreachable}
      - eval_time: 15m
        alertname: RemoteEtcdMemberUnreachable
        exp_alerts:
          - exp_labels: {pool: p, cluster_namespace: ns, cluster_name: one, target: Etcd, node: a, state: Down, severity: warning}
            exp_annotations:
              summary: etcd on a in ns/one cannot be reached.

  - name: credentials that keep failing, and not one rotation
    interval: 1m
    input_series:
      - series: etcdpool_failures_total{pool="p", cluster_namespace="ns", cluster_name="user", target="APIServer", reason="Unauthorized"}
        values: 0+2x30
      - series: etcdpool_failures_total{pool="p", cluster_namespace="ns", cluster_name="ca", target="Etcd", reason="Untrusted"}
        values: 0+2x30
      - series: etcdpool_failures_total{pool="p", cluster_namespace="ns", cluster_name="rotated", target="APIServer", reason="Unauthorized"}
        values: 0 20x30
      - series: etcdpool_failures_total{pool="p", cluster_namespace="ns", cluster_name="refused", target="APIServer", reason="Refused"}
        values: 0+2x30
    alert_rule_test:
      - {eval_time: 15m, alertname: RemoteClusterRejectsCredentials}
      - eval_time: 20m
        alertname: RemoteClusterRejectsCredentials
        exp_alerts:
          - exp_labels: {pool: p, cluster_namespace: ns, cluster_name: user, target: APIServer, reason: Unauthorized, severity: warning}
            exp_annotations:
              summary: The Secrets of ns/user do not match its servers.
          - exp_labels: {pool: p, cluster_namespace: ns, cluster_name: ca, target: Etcd, reason: Untrusted, severity: warning}
            exp_annotations:
              summary: The Secrets of ns/ca do not match its servers.

  - name: what nobody renews expires within two weeks
    interval: 1m
    input_series:
      # The clock starts at 0. Two weeks are 1,209,600 s.
      - series: etcdpool_credential_expiry_timestamp_seconds{pool="p", cluster_namespace="ns", cluster_name="old", credential="api-ca"}
        values: 1200000x70
      - series: etcdpool_credential_expiry_timestamp_seconds{pool="p", cluster_namespace="ns", cluster_name="old", credential="api-client-certificate"}
        values: 1200000x70
      - series: etcdpool_credential_expiry_timestamp_seconds{pool="p", cluster_namespace="ns", cluster_name="old", credential="etcd-ca"}
        values: 1200000x70
      - series: etcdpool_credential_expiry_timestamp_seconds{pool="p", cluster_namespace="ns", cluster_name="supplied", credential="etcd-client-certificate"}
        values: 1200000x70
      - series: etcdpool_credential_expiry_timestamp_seconds{pool="p", cluster_namespace="ns", cluster_name="supplied", credential="etcd-supplied-certificate"}
        values: 1200000x70
      - series: etcdpool_credential_expiry_timestamp_seconds{pool="p", cluster_namespace="ns", cluster_name="later", credential="etcd-supplied-certificate"}
        values: 1300000x70
      - series: etcdpool_credential_expiry_timestamp_seconds{pool="p", cluster_namespace="ns", cluster_name="renewed", credential="etcd-supplied-certificate"}
        values: 1200000x30 31536000x40
      - series: etcdpool_credential_expiry_timestamp_seconds{pool="p", cluster_namespace="ns", cluster_name="minted", credential="api-token"}
        values: 7200x70
      - series: etcdpool_credential_expiry_timestamp_seconds{pool="p", cluster_namespace="ns", cluster_name="minted", credential="etcd-client-certificate"}
        values: 86400x70
      - series: etcdpool_credential_expiry_timestamp_seconds{pool="p", cluster_namespace="ns", cluster_name="minted-for-long", credential="etcd-client-certificate"}
        values: 1200000x70
    alert_rule_test:
      - {eval_time: 59m, alertname: RemoteClusterCredentialExpiring}
      - eval_time: 1h
        alertname: RemoteClusterCredentialExpiring
        exp_alerts:
          - exp_labels: {pool: p, cluster_namespace: ns, cluster_name: old, credential: api-ca, severity: warning}
            exp_annotations:
              summary: The api-ca of ns/old expires within two weeks.
          - exp_labels: {pool: p, cluster_namespace: ns, cluster_name: old, credential: api-client-certificate, severity: warning}
            exp_annotations:
              summary: The api-client-certificate of ns/old expires within two weeks.
          - exp_labels: {pool: p, cluster_namespace: ns, cluster_name: old, credential: etcd-ca, severity: warning}
            exp_annotations:
              summary: The etcd-ca of ns/old expires within two weeks.
          - exp_labels: {pool: p, cluster_namespace: ns, cluster_name: supplied, credential: etcd-supplied-certificate, severity: warning}
            exp_annotations:
              summary: The etcd-supplied-certificate of ns/supplied expires within two weeks.

  - name: one call in fifty is slow, and not one in two hundred
    interval: 1m
    input_series:
      - series: etcdpool_call_duration_seconds_bucket{pool="p", target="Etcd", le="2.5"}
        values: 0+980x40
      - series: etcdpool_call_duration_seconds_bucket{pool="p", target="Etcd", le="5"}
        values: 0+1000x40
      - series: etcdpool_call_duration_seconds_bucket{pool="p", target="Etcd", le="+Inf"}
        values: 0+1000x40
      - series: etcdpool_call_duration_seconds_bucket{pool="p", target="APIServer", le="2.5"}
        values: 0+995x40
      - series: etcdpool_call_duration_seconds_bucket{pool="p", target="APIServer", le="5"}
        values: 0+1000x40
      - series: etcdpool_call_duration_seconds_bucket{pool="p", target="APIServer", le="+Inf"}
        values: 0+1000x40
    alert_rule_test:
      - {eval_time: 30m, alertname: RemoteCallsSlow}
      - eval_time: 31m
        alertname: RemoteCallsSlow
        exp_alerts:
          - exp_labels: {pool: p, target: Etcd, severity: info}
            exp_annotations:
              summary: One in a hundred Etcd calls takes more than 2.5 s.

  - name: one process loses a fifth of its time, and another has one pause
    interval: 1m
    input_series:
      - series: etcdpool_process_lost_seconds_total{pool="starved"}
        values: 0+12x30
      - series: etcdpool_process_lost_seconds_total{pool="paused"}
        values: 0 0 0 60x27
    alert_rule_test:
      - {eval_time: 15m, alertname: OperatorNeedsCPU}
      - eval_time: 20m
        alertname: OperatorNeedsCPU
        exp_alerts:
          - exp_labels: {pool: starved, severity: warning}
            exp_annotations:
              summary: The operator is short of CPU, so it finds outages late. Raise its CPU limit, or give it fewer clusters.

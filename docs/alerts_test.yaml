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

  - name: a quorum that is lost, one that cannot be seen, and an election
    interval: 1m
    input_series:
      - series: etcdpool_etcd_quorum{cluster_namespace="ns", cluster_name="lost"}
        values: 0x20
      - series: etcdpool_etcd_quorum_lost{cluster_namespace="ns", cluster_name="lost"}
        values: 1x20
      - series: etcdpool_etcd_quorum{cluster_namespace="ns", cluster_name="unseen"}
        values: 0x20
      - series: etcdpool_etcd_quorum_lost{cluster_namespace="ns", cluster_name="unseen"}
        values: 0x20
      - series: etcdpool_etcd_quorum{cluster_namespace="ns", cluster_name="election"}
        values: 0 1x20
      - series: etcdpool_etcd_quorum_lost{cluster_namespace="ns", cluster_name="election"}
        values: 1 0x20
      - series: etcdpool_etcd_inspection_success{cluster_namespace="ns", cluster_name="failing"}
        values: 0x20
      - series: etcdpool_etcd_inspection_age_seconds{cluster_namespace="ns", cluster_name="failing"}
        values: 30x20
      - series: etcdpool_etcd_inspection_success{cluster_namespace="ns", cluster_name="stale"}
        values: 1x20
      - series: etcdpool_etcd_inspection_age_seconds{cluster_namespace="ns", cluster_name="stale"}
        values: 901+60x20
      - series: etcdpool_etcd_inspection_success{cluster_namespace="ns", cluster_name="fine"}
        values: 1x20
      - series: etcdpool_etcd_inspection_age_seconds{cluster_namespace="ns", cluster_name="fine"}
        values: 300x20
    alert_rule_test:
      - {eval_time: 2m, alertname: EtcdQuorumLost}
      - eval_time: 3m
        alertname: EtcdQuorumLost
        exp_alerts:
          - exp_labels: {cluster_namespace: ns, cluster_name: lost, severity: critical}
            exp_annotations:
              summary: The etcd of ns/lost has no quorum.
      - {eval_time: 9m, alertname: EtcdHealthUnknown}
      - eval_time: 10m
        alertname: EtcdHealthUnknown
        exp_alerts:
          - exp_labels: {cluster_namespace: ns, cluster_name: unseen, severity: critical}
            exp_annotations:
              summary: Nothing shows that the etcd of ns/unseen works.
          - exp_labels: {cluster_namespace: ns, cluster_name: failing, severity: critical}
            exp_annotations:
              summary: Nothing shows that the etcd of ns/failing works.
          - exp_labels: {cluster_namespace: ns, cluster_name: stale, severity: critical}
            exp_annotations:
              summary: Nothing shows that the etcd of ns/stale works.

  - name: three voters with one away, and two voters with a learner
    interval: 1m
    input_series:
      - series: etcdpool_etcd_quorum{cluster_namespace="ns", cluster_name="three"}
        values: 1x20
      - series: etcdpool_etcd_fault_tolerance{cluster_namespace="ns", cluster_name="three"}
        values: 0x20
      - series: etcdpool_etcd_member_info{cluster_namespace="ns", cluster_name="three", member_id="1", member="cp-1", node="cp-1", role="leader", version="3.6.5"}
        values: 1x20
      - series: etcdpool_etcd_member_info{cluster_namespace="ns", cluster_name="three", member_id="2", member="cp-2", node="cp-2", role="follower", version="3.6.5"}
        values: 1x20
      - series: etcdpool_etcd_member_info{cluster_namespace="ns", cluster_name="three", member_id="3", member="cp-3", node="cp-3", role="follower", version="3.6.5"}
        values: 1x20
      - series: etcdpool_etcd_member_health{cluster_namespace="ns", cluster_name="three", member_id="1", member="cp-1", health="Healthy"}
        values: 1x20
      - series: etcdpool_etcd_member_health{cluster_namespace="ns", cluster_name="three", member_id="1", member="cp-1", health="Unknown"}
        values: 0x20
      - series: etcdpool_etcd_member_health{cluster_namespace="ns", cluster_name="three", member_id="3", member="cp-3", health="Healthy"}
        values: 0x20
      - series: etcdpool_etcd_quorum{cluster_namespace="ns", cluster_name="two"}
        values: 1x20
      - series: etcdpool_etcd_fault_tolerance{cluster_namespace="ns", cluster_name="two"}
        values: 0x20
      - series: etcdpool_etcd_member_info{cluster_namespace="ns", cluster_name="two", member_id="1", member="cp-1", node="cp-1", role="leader", version="3.6.5"}
        values: 1x20
      - series: etcdpool_etcd_member_info{cluster_namespace="ns", cluster_name="two", member_id="2", member="cp-2", node="cp-2", role="follower", version="3.6.5"}
        values: 1x20
      - series: etcdpool_etcd_member_info{cluster_namespace="ns", cluster_name="two", member_id="3", member="cp-3", node="cp-3", role="learner", version="3.6.5"}
        values: 1x20
    alert_rule_test:
      - {eval_time: 14m, alertname: EtcdOneFaultFromOutage}
      - eval_time: 15m
        alertname: EtcdOneFaultFromOutage
        exp_alerts:
          - exp_labels: {cluster_namespace: ns, cluster_name: three, severity: critical}
            exp_annotations:
              summary: The etcd of ns/three loses its quorum if one more voter fails.
      - {eval_time: 14m, alertname: EtcdMemberNotHealthy}
      - eval_time: 15m
        alertname: EtcdMemberNotHealthy
        exp_alerts:
          - exp_labels: {cluster_namespace: ns, cluster_name: three, member_id: "3", member: cp-3, health: Healthy, severity: warning}
            exp_annotations:
              summary: etcd member cp-3 (3) of ns/three is not healthy.

  - name: an alarm, and another etcd
    interval: 1m
    input_series:
      - series: etcdpool_etcd_alarm{cluster_namespace="ns", cluster_name="full", member_id="1", alarm="NOSPACE"}
        values: 1x10
      - series: etcdpool_etcd_disagreement{cluster_namespace="ns", cluster_name="other", kind="ClusterReplaced"}
        values: 1x10
      - series: etcdpool_etcd_disagreement{cluster_namespace="ns", cluster_name="growing", kind="NodeWithoutMember"}
        values: 1x10
    alert_rule_test:
      - eval_time: 0m
        alertname: EtcdAlarm
        exp_alerts:
          - exp_labels: {cluster_namespace: ns, cluster_name: full, member_id: "1", alarm: NOSPACE, severity: critical}
            exp_annotations:
              summary: The etcd of ns/full has a NOSPACE alarm, and takes no writes.
      - {eval_time: 4m, alertname: EtcdIdentityInDoubt}
      - eval_time: 5m
        alertname: EtcdIdentityInDoubt
        exp_alerts:
          - exp_labels: {cluster_namespace: ns, cluster_name: other, kind: ClusterReplaced, severity: critical}
            exp_annotations:
              summary: The members of ns/other are not the one etcd that was known (ClusterReplaced).

  - name: sizes against a reported quota and the default, and certificates
    interval: 1m
    input_series:
      - series: etcdpool_etcd_member_db_size_bytes{cluster_namespace="ns", cluster_name="c", member_id="1", member="cp-1"}
        values: 900x70
      - series: etcdpool_etcd_member_db_quota_bytes{cluster_namespace="ns", cluster_name="c", member_id="1", member="cp-1"}
        values: 1000x70
      - series: etcdpool_etcd_member_db_size_bytes{cluster_namespace="ns", cluster_name="c", member_id="2", member="cp-2"}
        values: 2000000000x70
      - series: etcdpool_etcd_member_db_size_bytes{cluster_namespace="ns", cluster_name="c", member_id="3", member="cp-3"}
        values: 2000000000x70
      - series: etcdpool_etcd_member_db_quota_bytes{cluster_namespace="ns", cluster_name="c", member_id="3", member="cp-3"}
        values: 8000000000x70
      - series: etcdpool_etcd_member_certificate_expiry_timestamp_seconds{cluster_namespace="ns", cluster_name="c", member_id="1", member="cp-1"}
        values: 1000000x70
      - series: etcdpool_etcd_member_certificate_expiry_timestamp_seconds{cluster_namespace="ns", cluster_name="c", member_id="2", member="cp-2"}
        values: 9000000x70
    alert_rule_test:
      - {eval_time: 9m, alertname: EtcdNearQuota}
      - eval_time: 10m
        alertname: EtcdNearQuota
        exp_alerts:
          - exp_labels: {cluster_namespace: ns, cluster_name: c, member_id: "1", member: cp-1, severity: warning}
            exp_annotations:
              summary: etcd member cp-1 of ns/c has used over 80% of its quota.
          - exp_labels: {cluster_namespace: ns, cluster_name: c, member_id: "2", member: cp-2, severity: warning}
            exp_annotations:
              summary: etcd member cp-2 of ns/c has used over 80% of its quota.
      - {eval_time: 59m, alertname: EtcdCertificateExpiring}
      - eval_time: 1h
        alertname: EtcdCertificateExpiring
        exp_alerts:
          - exp_labels: {cluster_namespace: ns, cluster_name: c, member_id: "1", member: cp-1, severity: warning}
            exp_annotations:
              summary: The certificate of etcd member cp-1 of ns/c expires within two weeks.

# For the management cluster, beside rbac.yaml, if the operator runs with -shard.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: operator-shards, namespace: etcdpool-example}
rules:
  # Each shard's election, and each cluster's lock on etcd.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create, get, update, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: operator-shards, namespace: etcdpool-example}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: operator-shards}
subjects:
  - {kind: ServiceAccount, name: operator, namespace: etcdpool-example}

# For the management cluster.
apiVersion: v1
kind: Namespace
metadata: {name: etcdpool-example}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: operator, namespace: etcdpool-example}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: operator, namespace: etcdpool-example}
rules:
  - {apiGroups: [etcdpool.example.com], resources: [controlplanes], verbs: [get, list, watch]}
  - {apiGroups: [etcdpool.example.com], resources: [controlplanes/status], verbs: [patch]}
  # With get alone, a rotation is followed later.
  - {apiGroups: [""], resources: [secrets], verbs: [get, list, watch]}
  # Leader election.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [operator], verbs: [get, update]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: operator, namespace: etcdpool-example}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: operator}
subjects:
  - {kind: ServiceAccount, name: operator, namespace: etcdpool-example}

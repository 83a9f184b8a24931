# For each remote cluster, whose kubeconfig authenticates as etcdpool-example.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: etcdpool-example}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: etcdpool-example}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: etcdpool-example}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: etcdpool-example}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: etcdpool-example, namespace: kube-system}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  # A WebSocket tunnel is a get, and an SPDY tunnel a create.
  - {apiGroups: [""], resources: [pods/portforward], verbs: [get, create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: etcdpool-example, namespace: kube-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: etcdpool-example}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: etcdpool-example}

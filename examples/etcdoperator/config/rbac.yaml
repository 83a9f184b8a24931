apiVersion: v1
kind: ServiceAccount
metadata: {name: etcdoperator}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: etcdoperator}
rules:
  - {apiGroups: [""], resources: [configmaps], verbs: [get, list, watch, update]}
  - {apiGroups: [""], resources: [configmaps/finalizers], verbs: [update]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch, create, delete]}
  - {apiGroups: [""], resources: [pods/portforward], verbs: [get, create]}
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get, create, delete]}
  - {apiGroups: [""], resources: [secrets], verbs: [get, list, watch, create]}
  - {apiGroups: [""], resources: [services], verbs: [create]}
  - {apiGroups: [""], resources: [events], verbs: [create, patch]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: etcdoperator}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: etcdoperator}
subjects: [{kind: ServiceAccount, name: etcdoperator}]

apiVersion: v1
kind: ConfigMap
metadata:
  name: store
  labels: {etcd.example.com/cluster: store}
data:
  image: gcr.io/etcd-development/etcd:v3.6.5
---
# The members' peer port takes no password, so only they may reach it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: store}
spec:
  podSelector: {matchLabels: {etcd.example.com/cluster: store}}
  ingress:
    - from: [{podSelector: {matchLabels: {etcd.example.com/cluster: store}}}]
    - from: [{podSelector: {}}]
      ports: [{port: 2379}]

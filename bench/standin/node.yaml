# A control-plane Node of Cluster API's, as kubeadm, a kubelet and a network plugin leave it.
apiVersion: v1
kind: Node
metadata:
  name: $NODE
  uid: $UID
  resourceVersion: "99000"
  creationTimestamp: "2026-01-05T09:00:00Z"
  labels:
    beta.kubernetes.io/arch: amd64
    beta.kubernetes.io/os: linux
    kubernetes.io/arch: amd64
    kubernetes.io/hostname: $NODE
    kubernetes.io/os: linux
    node-role.kubernetes.io/control-plane: ""
    node.kubernetes.io/exclude-from-external-load-balancers: ""
  annotations:
    cluster.x-k8s.io/cluster-name: cluster
    cluster.x-k8s.io/cluster-namespace: default
    cluster.x-k8s.io/machine: $NODE
    cluster.x-k8s.io/owner-kind: KubeadmControlPlane
    cluster.x-k8s.io/owner-name: control-plane
    node.alpha.kubernetes.io/ttl: "0"
    volumes.kubernetes.io/controller-managed-attach-detach: "true"
  managedFields:
  - {manager: kubelet, operation: Update, apiVersion: v1, time: "2026-01-05T09:00:00Z", fieldsType: FieldsV1,
    fieldsV1: {"f:metadata":{"f:annotations":{".":{},"f:volumes.kubernetes.io/controller-managed-attach-detach":{}},"f:labels":{".":{},"f:beta.kubernetes.io/arch":{},"f:beta.kubernetes.io/os":{},"f:kubernetes.io/arch":{},"f:kubernetes.io/hostname":{},"f:kubernetes.io/os":{}}},"f:spec":{"f:providerID":{}}}}
  - {manager: kubeadm, operation: Update, apiVersion: v1, time: "2026-01-05T09:00:00Z", fieldsType: FieldsV1,
    fieldsV1: {"f:metadata":{"f:labels":{"f:node-role.kubernetes.io/control-plane":{},"f:node.kubernetes.io/exclude-from-external-load-balancers":{}}}}}
  - {manager: manager, operation: Update, apiVersion: v1, time: "2026-01-05T09:00:00Z", fieldsType: FieldsV1,
    fieldsV1: {"f:metadata":{"f:annotations":{"f:cluster.x-k8s.io/cluster-name":{},"f:cluster.x-k8s.io/cluster-namespace":{},"f:cluster.x-k8s.io/machine":{},"f:cluster.x-k8s.io/owner-kind":{},"f:cluster.x-k8s.io/owner-name":{}}}}}
  - {manager: kube-controller-manager, operation: Update, apiVersion: v1, time: "2026-01-05T09:00:00Z", fieldsType: FieldsV1,
    fieldsV1: {"f:metadata":{"f:annotations":{"f:node.alpha.kubernetes.io/ttl":{}}},"f:spec":{"f:podCIDR":{},"f:podCIDRs":{},"f:taints":{}}}}
  - {manager: kubelet, operation: Update, apiVersion: v1, time: "2026-01-05T09:00:00Z", fieldsType: FieldsV1, subresource: status,
    fieldsV1: {"f:status":{"f:conditions":{"k:{\"type\":\"MemoryPressure\"}":{"f:lastHeartbeatTime":{}},"k:{\"type\":\"DiskPressure\"}":{"f:lastHeartbeatTime":{}},"k:{\"type\":\"PIDPressure\"}":{"f:lastHeartbeatTime":{}},"k:{\"type\":\"Ready\"}":{"f:lastHeartbeatTime":{}}},"f:images":{}}}}
spec:
  podCIDR: 10.244.0.0/24
  podCIDRs: [10.244.0.0/24]
  providerID: standin://$UID
  taints: [{key: node-role.kubernetes.io/control-plane, effect: NoSchedule}]
status:
  addresses: [{type: InternalIP, address: $ADDRESS}, {type: Hostname, address: $NODE}]
  capacity: {cpu: "4", ephemeral-storage: 81106868Ki, hugepages-1Gi: "0", hugepages-2Mi: "0", memory: 16369296Ki, pods: "110"}
  allocatable: {cpu: "4", ephemeral-storage: "74748089426", hugepages-1Gi: "0", hugepages-2Mi: "0", memory: 16266896Ki, pods: "110"}
  daemonEndpoints: {kubeletEndpoint: {Port: 10250}}
  conditions:
  - {type: NetworkUnavailable, status: "False", reason: CalicoIsUp, message: Calico is running on this node,
    lastHeartbeatTime: "2026-01-05T09:00:00Z", lastTransitionTime: "2026-01-05T09:00:00Z"}
  - {type: MemoryPressure, status: "False", reason: KubeletHasSufficientMemory, message: kubelet has sufficient memory available,
    lastHeartbeatTime: "2026-01-05T09:00:00Z", lastTransitionTime: "2026-01-05T09:00:00Z"}
  - {type: DiskPressure, status: "False", reason: KubeletHasNoDiskPressure, message: kubelet has no disk pressure,
    lastHeartbeatTime: "2026-01-05T09:00:00Z", lastTransitionTime: "2026-01-05T09:00:00Z"}
  - {type: PIDPressure, status: "False", reason: KubeletHasSufficientPID, message: kubelet has sufficient PID available,
    lastHeartbeatTime: "2026-01-05T09:00:00Z", lastTransitionTime: "2026-01-05T09:00:00Z"}
  - {type: Ready, status: "True", reason: KubeletReady, message: kubelet is posting ready status,
    lastHeartbeatTime: "2026-01-05T09:00:00Z", lastTransitionTime: "2026-01-05T09:00:00Z"}
  nodeInfo:
    architecture: amd64
    bootID: $UID
    containerRuntimeVersion: containerd://2.1.4
    kernelVersion: 6.8.0-79-generic
    kubeletVersion: v1.34.3
    machineID: $UID
    operatingSystem: linux
    osImage: Ubuntu 24.04.3 LTS
    systemUUID: $UID
  images: # The digests and sizes are made up.
  - {sizeBytes: 157000000, names: ["docker.io/calico/node:v3.30.3", "docker.io/calico/node@sha256:1a54e9ad69451473fde398ac63a5f5696712cf38ed00f0deadc4189927b93176"]}
  - {sizeBytes: 71000000, names: ["docker.io/calico/cni:v3.30.3", "docker.io/calico/cni@sha256:cbff77903fbf7eb1206d441a1f1e51fbe16ce96efce5acc96f024ba25617b470"]}
  - {sizeBytes: 23000000, names: ["registry.k8s.io/etcd:3.6.5-0", "registry.k8s.io/etcd@sha256:5edc09325693f828cf68a329b4ac8695437828999ee52bca0de4c88c73198cf1"]}
  - {sizeBytes: 27000000, names: ["registry.k8s.io/kube-apiserver:v1.34.3", "registry.k8s.io/kube-apiserver@sha256:ac6a62d4c7410233e949fb1b90201980ce965026a5b3d7223d9502dced272a91"]}
  - {sizeBytes: 26000000, names: ["registry.k8s.io/kube-proxy:v1.34.3", "registry.k8s.io/kube-proxy@sha256:858ce74aae870ce7be765faf1c70024f987c7e878029068b5bae20b5c291ed09"]}
  - {sizeBytes: 23000000, names: ["registry.k8s.io/kube-controller-manager:v1.34.3", "registry.k8s.io/kube-controller-manager@sha256:857c95a4a77d2c3204db50254581b76cb17f139c1ecf1aec9883ffcf330ce644"]}
  - {sizeBytes: 22000000, names: ["registry.k8s.io/coredns/coredns:v1.12.1", "registry.k8s.io/coredns/coredns@sha256:d4f0ebcdc07d0d59f3808042448cbbd9af005e551447a5dc94e16e4ae79896bf"]}
  - {sizeBytes: 17000000, names: ["registry.k8s.io/kube-scheduler:v1.34.3", "registry.k8s.io/kube-scheduler@sha256:c66f2b3d6bfe91b22f7656a5eef499cfa9044d9b085ac059eb30e2d3d2845926"]}
  - {sizeBytes: 1000000, names: ["registry.k8s.io/pause:3.10.1", "registry.k8s.io/pause@sha256:11cf7d7efd22a5b3ec1e3a72cc547f5fa338bf87c366b70023dc69dbb2681729"]}

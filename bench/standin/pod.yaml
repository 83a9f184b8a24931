# The mirror of kubeadm's static etcd pod.
apiVersion: v1
kind: Pod
metadata:
  name: etcd-$NODE
  namespace: kube-system
  uid: $UID
  resourceVersion: "600"
  creationTimestamp: "2026-01-05T09:00:00Z"
  labels: {component: etcd, tier: control-plane}
  ownerReferences: [{apiVersion: v1, kind: Node, name: $NODE, uid: $UID, controller: true}]
  annotations:
    kubeadm.kubernetes.io/etcd.advertise-client-urls: https://$ADDRESS:2379
    kubernetes.io/config.hash: ca978112ca1bbdcafac231b39a23dc4d
    kubernetes.io/config.mirror: ca978112ca1bbdcafac231b39a23dc4d
    kubernetes.io/config.seen: "2026-01-05T09:00:00Z"
    kubernetes.io/config.source: file
  managedFields:
  - {manager: kubelet, operation: Update, apiVersion: v1, time: "2026-01-05T09:00:00Z", fieldsType: FieldsV1,
    fieldsV1: {"f:metadata":{"f:annotations":{".":{},"f:kubeadm.kubernetes.io/etcd.advertise-client-urls":{},"f:kubernetes.io/config.hash":{},"f:kubernetes.io/config.mirror":{},"f:kubernetes.io/config.seen":{},"f:kubernetes.io/config.source":{}},"f:labels":{".":{},"f:component":{},"f:tier":{}},"f:ownerReferences":{}},"f:spec":{"f:containers":{"k:{\"name\":\"etcd\"}":{".":{},"f:command":{},"f:image":{},"f:imagePullPolicy":{},"f:name":{},"f:ports":{},"f:resources":{},"f:volumeMounts":{},"f:livenessProbe":{".":{},"f:failureThreshold":{},"f:periodSeconds":{},"f:successThreshold":{},"f:timeoutSeconds":{},"f:httpGet":{".":{},"f:host":{},"f:path":{},"f:port":{},"f:scheme":{}}},"f:readinessProbe":{".":{},"f:failureThreshold":{},"f:periodSeconds":{},"f:successThreshold":{},"f:timeoutSeconds":{},"f:httpGet":{".":{},"f:host":{},"f:path":{},"f:port":{},"f:scheme":{}}},"f:startupProbe":{".":{},"f:failureThreshold":{},"f:periodSeconds":{},"f:successThreshold":{},"f:timeoutSeconds":{},"f:httpGet":{".":{},"f:host":{},"f:path":{},"f:port":{},"f:scheme":{}}}}},"f:dnsPolicy":{},"f:hostNetwork":{},"f:nodeName":{},"f:priority":{},"f:priorityClassName":{},"f:restartPolicy":{},"f:schedulerName":{},"f:securityContext":{},"f:tolerations":{},"f:volumes":{}}}}
  - {manager: kubelet, operation: Update, apiVersion: v1, time: "2026-01-05T09:00:00Z", fieldsType: FieldsV1, subresource: status,
    fieldsV1: {"f:status":{"f:conditions":{"k:{\"type\":\"PodReadyToStartContainers\"}":{".":{},"f:lastProbeTime":{},"f:lastTransitionTime":{},"f:status":{},"f:type":{}},"k:{\"type\":\"Initialized\"}":{".":{},"f:lastProbeTime":{},"f:lastTransitionTime":{},"f:status":{},"f:type":{}},"k:{\"type\":\"Ready\"}":{".":{},"f:lastProbeTime":{},"f:lastTransitionTime":{},"f:status":{},"f:type":{}},"k:{\"type\":\"ContainersReady\"}":{".":{},"f:lastProbeTime":{},"f:lastTransitionTime":{},"f:status":{},"f:type":{}},"k:{\"type\":\"PodScheduled\"}":{".":{},"f:lastProbeTime":{},"f:lastTransitionTime":{},"f:status":{},"f:type":{}}},"f:containerStatuses":{},"f:hostIP":{},"f:hostIPs":{},"f:phase":{},"f:podIP":{},"f:podIPs":{},"f:startTime":{}}}}
spec:
  nodeName: $NODE
  hostNetwork: true
  dnsPolicy: ClusterFirst
  priority: 2000001000
  priorityClassName: system-node-critical
  restartPolicy: Always
  schedulerName: default-scheduler
  securityContext: {seccompProfile: {type: RuntimeDefault}}
  tolerations: [{effect: NoExecute, operator: Exists}]
  volumes:
  - {name: etcd-certs, hostPath: {path: /etc/kubernetes/pki/etcd, type: DirectoryOrCreate}}
  - {name: etcd-data, hostPath: {path: /var/lib/etcd, type: DirectoryOrCreate}}
  containers:
  - name: etcd
    image: registry.k8s.io/etcd:3.6.5-0
    imagePullPolicy: IfNotPresent
    command:
    - etcd
    - --advertise-client-urls=https://$ADDRESS:2379
    - --cert-file=/etc/kubernetes/pki/etcd/server.crt
    - --client-cert-auth=true
    - --data-dir=/var/lib/etcd
    - --feature-gates=InitialCorruptCheck=true
    - --initial-advertise-peer-urls=https://$ADDRESS:2380
    - --initial-cluster=$NODE=https://$ADDRESS:2380
    - --key-file=/etc/kubernetes/pki/etcd/server.key
    - --listen-client-urls=https://127.0.0.1:2379,https://$ADDRESS:2379
    - --listen-metrics-urls=http://127.0.0.1:2381
    - --listen-peer-urls=https://$ADDRESS:2380
    - --name=$NODE
    - --peer-cert-file=/etc/kubernetes/pki/etcd/peer.crt
    - --peer-client-cert-auth=true
    - --peer-key-file=/etc/kubernetes/pki/etcd/peer.key
    - --peer-trusted-ca-file=/etc/kubernetes/pki/etcd/ca.crt
    - --snapshot-count=10000
    - --trusted-ca-file=/etc/kubernetes/pki/etcd/ca.crt
    - --watch-progress-notify-interval=5s
    ports: [{name: probe-port, containerPort: 2381, hostPort: 2381, protocol: TCP}]
    resources: {requests: {cpu: 100m, memory: 100Mi}}
    volumeMounts: [{name: etcd-data, mountPath: /var/lib/etcd}, {name: etcd-certs, mountPath: /etc/kubernetes/pki/etcd}]
    livenessProbe: {httpGet: {host: 127.0.0.1, path: /livez, port: probe-port, scheme: HTTP}, failureThreshold: 8, periodSeconds: 10, successThreshold: 1, timeoutSeconds: 15}
    readinessProbe: {httpGet: {host: 127.0.0.1, path: /readyz, port: probe-port, scheme: HTTP}, failureThreshold: 3, periodSeconds: 1, successThreshold: 1, timeoutSeconds: 15}
    startupProbe: {httpGet: {host: 127.0.0.1, path: /readyz, port: probe-port, scheme: HTTP}, failureThreshold: 24, periodSeconds: 10, successThreshold: 1, timeoutSeconds: 15}
status:
  phase: Running
  qosClass: Burstable
  hostIP: $ADDRESS
  hostIPs: [{ip: $ADDRESS}]
  podIP: $ADDRESS
  podIPs: [{ip: $ADDRESS}]
  startTime: "2026-01-05T09:00:00Z"
  conditions:
  - {type: PodReadyToStartContainers, status: "True", lastTransitionTime: "2026-01-05T09:00:00Z"}
  - {type: Initialized, status: "True", lastTransitionTime: "2026-01-05T09:00:00Z"}
  - {type: Ready, status: "True", lastTransitionTime: "2026-01-05T09:00:00Z"}
  - {type: ContainersReady, status: "True", lastTransitionTime: "2026-01-05T09:00:00Z"}
  - {type: PodScheduled, status: "True", lastTransitionTime: "2026-01-05T09:00:00Z"}
  containerStatuses: # The IDs are made up.
  - name: etcd
    ready: true
    started: true
    restartCount: 0
    state: {running: {startedAt: "2026-01-05T09:00:00Z"}}
    image: registry.k8s.io/etcd:3.6.5-0
    imageID: registry.k8s.io/etcd@sha256:5edc09325693f828cf68a329b4ac8695437828999ee52bca0de4c88c73198cf1
    containerID: containerd://2e7d2c03a9507ae265ecf5b5356885a53393a2029d241394997265a1a25aefc6

apiVersion: infrastructure.cluster.x-k8s.io/v1beta2
kind: LocalCluster
metadata: {namespace: default, name: workload}
status:
  initialization: {provisioned: true}
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: Cluster
metadata: {namespace: default, name: workload}
spec:
  controlPlaneEndpoint: {host: 10.88.0.1, port: 6443}
  controlPlaneRef: {apiGroup: controlplane.cluster.x-k8s.io, kind: KubeadmControlPlane, name: workload}
  infrastructureRef: {apiGroup: infrastructure.cluster.x-k8s.io, kind: LocalCluster, name: workload}
---
apiVersion: infrastructure.cluster.x-k8s.io/v1beta2
kind: LocalMachineTemplate
metadata: {namespace: default, name: workload}
spec:
  template: {spec: {size: small}}
---
apiVersion: controlplane.cluster.x-k8s.io/v1beta2
kind: KubeadmControlPlane
metadata:
  namespace: default
  name: workload
  annotations:
    controlplane.cluster.x-k8s.io/skip-coredns: ""
    controlplane.cluster.x-k8s.io/skip-kube-proxy: ""
spec:
  replicas: 1
  version: v1.33.4
  machineTemplate:
    spec:
      infrastructureRef: {apiGroup: infrastructure.cluster.x-k8s.io, kind: LocalMachineTemplate, name: workload}
      # No cloud controller deletes a dead machine's Node, so Cluster API must not give that up after 10 s.
      deletion: {nodeDeletionTimeoutSeconds: 0}
  kubeadmConfigSpec:
    clusterConfiguration:
      imageRepository: e2e.invalid
      apiServer:
        # The relays listen on loopback.
        certSANs: [127.0.0.1]
        # The test counts tunnels in the audit log.
        extraArgs:
          - {name: audit-policy-file, value: /var/log/audit/policy.yaml}
          - {name: audit-log-path, value: /var/log/audit/tunnels.log}
        extraVolumes:
          - {name: audit, hostPath: /var/log/audit, mountPath: /var/log/audit}
      controllerManager:
        # A node cannot write to /usr, where the default is.
        extraArgs:
          - {name: flex-volume-plugin-dir, value: /var/lib/volume-plugins}
      etcd:
        local:
          # A busy disk must not cause elections.
          extraArgs:
            - {name: unsafe-no-fsync, value: "true"}
    files:
      - path: /var/log/audit/policy.yaml
        content: |
          apiVersion: audit.k8s.io/v1
          kind: Policy
          omitStages: [RequestReceived, ResponseComplete]
          rules:
            - level: Metadata
              resources: [{resources: [pods/portforward]}]
    initConfiguration:
      skipPhases: [addon]
      # A node does not own the machine's kernel, and can reach no registry.
      nodeRegistration: &registration
        criSocket: unix:///run/containerd/containerd.sock
        ignorePreflightErrors: [all]
        imagePullPolicy: Never
    joinConfiguration:
      nodeRegistration: *registration

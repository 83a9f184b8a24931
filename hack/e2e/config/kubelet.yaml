apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
staticPodPath: /etc/kubernetes/manifests
volumePluginDir: /var/lib/volume-plugins
authentication:
  x509:
    clientCAFile: /etc/kubernetes/pki/ca.crt
featureGates:
  KubeletInUserNamespace: true
  KubeletCrashLoopBackOffMax: true

# A member that a test has mended comes back soon, however long it was down.
crashLoopBackOff:
  maxContainerRestartPeriod: 10s

# The node does not own the machine's cgroups, swap, firewall, memory or disk.
cgroupsPerQOS: false
enforceNodeAllocatable: []
failSwapOn: false
makeIPTablesUtilChains: false
localStorageCapacityIsolation: false
evictionHard:
  memory.available: "0%"
imageGCHighThresholdPercent: 100

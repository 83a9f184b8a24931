# node.sh fills in the words between @ signs.
apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
localAPIEndpoint:
  advertiseAddress: "@ADDRESS@"
nodeRegistration:
  name: "@NODE@"
  criSocket: unix:///run/containerd/containerd.sock
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: "v@VERSION@"
imageRepository: e2e.invalid
controlPlaneEndpoint: 10.88.0.1:6443
encryptionAlgorithm: RSA-2048
etcd:
  local:
    imageTag: e2e
    extraArgs:
      # The members start together, which is quicker than joining one by one.
      - name: initial-cluster
        value: cp-1=https://10.88.0.11:2380,cp-2=https://10.88.0.12:2380,cp-3=https://10.88.0.13:2380
      # A busy disk must not cause elections.
      - name: unsafe-no-fsync
        value: "true"

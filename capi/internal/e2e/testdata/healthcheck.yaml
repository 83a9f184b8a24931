apiVersion: cluster.x-k8s.io/v1beta2
kind: MachineHealthCheck
metadata: {namespace: default, name: workload}
spec:
  clusterName: workload
  selector:
    matchLabels: {cluster.x-k8s.io/control-plane: ""}
  checks:
    unhealthyNodeConditions:
      - {type: Ready, status: Unknown, timeoutSeconds: 10}

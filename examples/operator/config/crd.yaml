apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: controlplanes.etcdpool.example.com
spec:
  group: etcdpool.example.com
  scope: Namespaced
  names: {kind: ControlPlane, listKind: ControlPlaneList, plural: controlplanes, singular: controlplane}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Etcd, type: string, jsonPath: '.status.conditions[?(@.type=="EtcdClusterHealthy")].reason'}
        - {name: Unreachable, type: string, jsonPath: .status.unreachable}
        - {name: Rollout, type: string, jsonPath: .status.rollout}
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              x-kubernetes-validations:
                - {rule: has(self.replicas) == has(self.version), message: replicas and version go together}
              properties:
                replicas:
                  description: How many machines there should be. Without it they are left alone.
                  type: integer
                  enum: [1, 3, 5]
                version:
                  description: What the name of each machine begins with. Others are replaced.
                  type: string
                  maxLength: 57
                  pattern: '^[a-z0-9]+([-.][a-z0-9]+)*$'
                removeMembers:
                  description: The IDs of etcd members to remove, as the status gives them.
                  type: array
                  items: {type: string, pattern: '^[1-9a-f][0-9a-f]{0,15}$'}
            status:
              type: object
              properties:
                downSince: {type: string, format: date-time}
                unreachable: {type: string}
                removal: {type: string}
                rollout: {type: string}
                conditions:
                  type: array
                  items: &condition
                    type: object
                    required: [type, status, reason, lastTransitionTime]
                    properties:
                      type: {type: string}
                      status: {type: string, enum: ["True", "False", Unknown]}
                      reason: {type: string}
                      message: {type: string}
                      observedGeneration: {type: integer, format: int64}
                      lastTransitionTime: {type: string, format: date-time}
                members:
                  type: array
                  items:
                    type: object
                    required: [node, condition]
                    properties:
                      node: {type: string}
                      id: {type: string}
                      condition: *condition

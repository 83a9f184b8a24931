# A kind, and an object of it.
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: planes.example.com}
spec:
  group: example.com
  scope: Namespaced
  names: {kind: Plane, plural: planes}
  versions:
    - {name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object}}}
---
---
apiVersion: example.com/v1
kind: Plane
metadata: {name: test}

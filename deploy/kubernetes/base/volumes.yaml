# Replicas on different nodes share both, so they need a storage class with ReadWriteMany.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: gruserve-models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 5Gi
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: gruserve-bundles
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 10Gi

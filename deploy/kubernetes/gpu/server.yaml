apiVersion: apps/v1
kind: Deployment
metadata:
  name: gruserve
spec:
  # An upgrade must not wait for a spare GPU.
  strategy:
    rollingUpdate:
      maxUnavailable: 1
      maxSurge: 0
  template:
    spec:
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
          effect: NoSchedule
      containers:
        - name: gruserve
          resources:
            requests:
              memory: 2Gi
            limits:
              memory: 6Gi
              nvidia.com/gpu: 1

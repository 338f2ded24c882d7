apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: gruserve
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: gruserve
  minReplicas: 2
  maxReplicas: 20
  metrics:
    - type: Resource
      resource:
        name: cpu
        target:
          type: Utilization
          averageUtilization: 60
  behavior:
    # Each replica that goes makes its WebSockets reconnect.
    scaleDown:
      policies:
        - type: Pods
          value: 1
          periodSeconds: 60
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: gruserve
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: gruserve

apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: gruserve
spec:
  # CPU says little of a replica that waits for its GPU. This needs an adapter for custom metrics: see docs/deploy.md.
  metrics:
    - type: Pods
      pods:
        metric:
          name: gruserve_queue_depth
        # A full batch.
        target:
          type: AverageValue
          averageValue: "256"

apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: gruserve-store-peers
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: gruserve-store
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchExpressions:
              - {key: app.kubernetes.io/name, operator: In, values: [gruserve, gruserve-store]}
      ports:
        - port: 6379
        - port: 26379
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: gruserve-store
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: gruserve-store

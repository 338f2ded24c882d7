apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - server.yaml
  - scaling.yaml
  - volumes.yaml
  - store.yaml
configMapGenerator:
  - name: gruserve-settings
    literals:
      - GRUSERVE_STORE=redis://gruserve-store:6379/0
      - GRUSERVE_GRPC_PORT=8001

apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
images:
  - name: gruserve
    newTag: gpu
configMapGenerator:
  - name: gruserve-settings
    behavior: merge
    literals:
      - GRUSERVE_DEVICE=cuda
patches:
  - path: scaling.yaml
  - path: server.yaml

# kubectl apply -k deploy/kubernetes/ha. The store becomes three pods on different nodes, each with a sentinel.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
  - peers.yaml
configMapGenerator:
  - name: gruserve-settings
    behavior: merge
    literals:
      - GRUSERVE_STORE=redis+sentinel://gruserve-store-0.gruserve-store,gruserve-store-1.gruserve-store,gruserve-store-2.gruserve-store/gruserve
      - GRUSERVE_STORE_REPLICAS=1
  - name: gruserve-store-script
    files: [start.sh]
  - name: gruserve-store-group
    literals:
      - FIRST=gruserve-store-0.gruserve-store
      - SENTINELS=gruserve-store-0.gruserve-store gruserve-store-1.gruserve-store gruserve-store-2.gruserve-store
patches:
  - path: store.yaml
  - target: {kind: StatefulSet, name: gruserve-store}
    patch: |
      - {op: test, path: /spec/template/spec/containers/0/name, value: valkey}
      - {op: replace, path: /spec/template/spec/containers/0/command/0, value: store}
      - {op: add, path: /spec/template/spec/containers/0/command/0, value: /script/start.sh}
      - {op: add, path: /spec/template/spec/containers/0/command/0, value: sh}

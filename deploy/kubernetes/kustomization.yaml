# kubectl apply -k deploy/kubernetes. The files are in base/, since kustomize refuses an overlay inside its own base.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - base

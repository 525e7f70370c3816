# Puts the replicas behind an inference gateway. Apart, because it needs CRDs.
# See docs/guide/scaling.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - pool.yaml
  - route.yaml

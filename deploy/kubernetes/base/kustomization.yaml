# Replicas without a GPU. See docs/guide/scaling.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - replicas.yaml
  - service.yaml
  - disruption-budget.yaml
configMapGenerator:
  - name: tessera
    envs: [tessera.env]

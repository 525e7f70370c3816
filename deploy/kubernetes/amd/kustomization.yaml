# One GPU for each replica, from AMD's device plugin. See docs/guide/scaling.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
images:
  - {name: tessera, newName: tessera, newTag: rocm}  # Put your registry in newName.
patches:
  - path: gpu.yaml

apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tessera
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: tessera}

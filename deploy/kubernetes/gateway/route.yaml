apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: tessera
spec:
  parentRefs:
    - name: inference-gateway
  rules:
    - matches:
        - path: {type: PathPrefix, value: /v1}  # This keeps /metrics inside the cluster.
      backendRefs:
        - {group: inference.networking.k8s.io, kind: InferencePool, name: tessera}
      timeouts:
        request: 0s  # None: a reply may stream for minutes.

apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: tessera
spec:
  selector:
    matchLabels: {app: tessera}
  targetPorts:
    - number: 8080
  endpointPickerRef:
    name: tessera-epp
    port: {number: 9002}
    failureMode: FailOpen  # Without the picker, any replica will do.

apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: tessera
spec:
  template:
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: tessera
          resources:
            limits: {nvidia.com/gpu: 1}

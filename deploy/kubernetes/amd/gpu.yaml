apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: tessera
spec:
  template:
    spec:
      tolerations:
        - {key: amd.com/gpu, operator: Exists, effect: NoSchedule}
      securityContext:
        # `video`, and the nodes' `render`, whose number differs: stat -c %g /dev/kfd
        supplementalGroups: [44, 992]
      containers:
        - name: tessera
          resources:
            limits: {amd.com/gpu: 1}

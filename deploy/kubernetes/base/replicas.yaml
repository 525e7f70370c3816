# A StatefulSet gives each replica a volume that outlives it, and updates without a spare GPU.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: tessera
spec:
  replicas: 2
  serviceName: tessera
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: tessera}
  template:
    metadata:
      labels: {app: tessera}
    spec:
      # A Service named tessera would otherwise set TESSERA_PORT to a URL.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 320
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: tessera
          image: tessera:cpu
          envFrom:
            - configMapRef: {name: tessera}
            - secretRef: {name: tessera}  # HF_TOKEN, if the model needs it.
          env:
            # Named apart, so that a secret which lacks it starts no open server.
            - name: TESSERA_API_KEY
              valueFrom:
                secretKeyRef: {name: tessera, key: TESSERA_API_KEY}
          ports:
            - {name: http, containerPort: 8080}
          resources:
            requests: {cpu: "2", memory: 4Gi}
          # An hour, for the first download.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 720
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          # Only a restart mends a failed device.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          lifecycle:
            # A draining server refuses requests, so first let Services and gateways forget it.
            preStop:
              exec: {command: [sleep, "10"]}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: tmp, mountPath: /tmp}  # For the GPU's runtime.
      volumes:
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - metadata:
        name: models
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 100Gi}

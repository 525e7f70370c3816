apiVersion: v1
kind: Service
metadata:
  name: tessera
spec:
  selector: {app: tessera}
  ports:
    - {name: http, port: 8080, targetPort: http}

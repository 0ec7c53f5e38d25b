apiVersion: v1
kind: Secret
metadata: {name: shop}
stringData: {image: "{{ .Values.image }}"}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: shop}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels: {app: shop}
  template:
    metadata:
      labels: {app: shop}
    spec:
      containers:
        - {name: web, image: "{{ .Values.image }}"}
---
apiVersion: v1
kind: Service
metadata: {name: shop}
spec:
  selector: {app: shop}
  ports: [{port: 80}]
{{- if and .Values.exposed (.Capabilities.APIVersions.Has "networking.k8s.io/v1/Ingress") }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {name: shop}
spec:
  defaultBackend:
    service: {name: shop, port: {number: 80}}
{{- end }}
---
apiVersion: example.com/v1
kind: Shelf
metadata: {name: shop}
spec: {}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: hook
  annotations: {helm.sh/hook: "pre-install,pre-upgrade"}
data: {revision: "{{ .Release.Revision }}"}

# Nothing in it is worth keeping over a restart, and ordinary calls go on without it.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gatepost-redis
spec:
  strategy: { type: Recreate }
  selector:
    matchLabels: { app.kubernetes.io/name: gatepost-redis }
  template:
    metadata:
      labels: { app.kubernetes.io/name: gatepost-redis }
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: redis
          image: redis:8-alpine
          args: [redis-server, --save, "", --maxmemory, 128mb, --maxmemory-policy, noeviction]
          readinessProbe:
            tcpSocket: { port: 6379 }
          resources:
            requests: { cpu: 50m, memory: 64Mi }
            limits: { memory: 256Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
---
apiVersion: v1
kind: Service
metadata:
  name: gatepost-redis
spec:
  selector: { app.kubernetes.io/name: gatepost-redis }
  ports:
    - { name: redis, port: 6379 }
---
# Whoever can write to Redis can answer a call's questions.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: gatepost-redis
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/name: gatepost-redis }
  ingress:
    - from:
        - podSelector:
            matchLabels: { app.kubernetes.io/name: gatepost }

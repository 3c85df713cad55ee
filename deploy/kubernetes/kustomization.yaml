apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources: [deployment.yaml, service.yaml, ingress.yaml, autoscaler.yaml, disruption-budget.yaml, redis.yaml]

images:
  - name: gatepost
    newName: gatepost # where you pushed it
    newTag: 0.1.0

configMapGenerator:
  - name: gatepost-settings
    literals:
      - GATEPOST_URL=https://mcp.example.com/mcp
      - GATEPOST_ISSUER=https://login.example.com
      - GATEPOST_REDIS_URL=redis://gatepost-redis:6379/0
      - GATEPOST_TRUSTED_PROXIES=10.0.0.0/8 # the network of the ingress controller's pods
      - GATEPOST_METRICS_PORT=9090
  - name: gatepost-upstreams
    files: [gateway.toml]

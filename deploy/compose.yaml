# Two replicas and Redis behind nginx, on port 8080. Put TLS in front of it.
name: gatepost

services:
  gatepost:
    build: ..
    image: gatepost
    deploy:
      replicas: 2
    environment:
      GATEPOST_URL: ${GATEPOST_URL:?set it to the public address, such as https://mcp.example.com/mcp}
      GATEPOST_ISSUER: ${GATEPOST_ISSUER:?set it to your OAuth issuer}
      GATEPOST_SECRET_KEY: ${GATEPOST_SECRET_KEY:?make one with openssl rand -hex 32}
      GATEPOST_REDIS_URL: redis://redis:6379/0
      # Docker's default address pools. Only nginx publishes a port, and it overwrites X-Forwarded-For.
      GATEPOST_TRUSTED_PROXIES: 172.16.0.0/12,192.168.0.0/16,10.0.0.0/8
      GATEPOST_METRICS_PORT: "9090"
    volumes:
      - ./gateway.toml:/app/gateway.toml:ro
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    init: true # reaps what stdio upstreams leave behind
    stop_grace_period: 45s # the drain's 25 s and the teardown's 10 s, with room
    restart: unless-stopped
    depends_on: [redis]

  redis:
    image: redis:8-alpine
    # Nothing in it has to survive a restart. Eviction would let a used requestState run again.
    command: [redis-server, --save, "", --maxmemory, 128mb, --maxmemory-policy, noeviction]
    restart: unless-stopped

  proxy:
    image: nginx:1.28-alpine
    ports: ["8080:8080"]
    volumes:
      - ./nginx.conf:/etc/nginx/conf.d/default.conf:ro
    restart: unless-stopped
    depends_on:
      gatepost:
        condition: service_healthy

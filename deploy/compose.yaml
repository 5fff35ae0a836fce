# One replica and a Redis, reachable from this machine only.
#   export TENANTCACHE_AUTH__SECRET=$(openssl rand -hex 32)
#   docker compose -f deploy/compose.yaml up
name: tenantcache

services:
  tenantcache:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    environment:
      TENANTCACHE_AUTH__SECRET: ${TENANTCACHE_AUTH__SECRET:?make one with openssl rand -hex 32}
      TENANTCACHE_ALLOW_PLAINTEXT: "true"
      TENANTCACHE_BACKENDS__SHARED__URL: redis://redis:6379
    ports:
      - 127.0.0.1:50051:50051
      - 127.0.0.1:9464:9464
    read_only: true
    stop_grace_period: 30s
    depends_on: [redis]

  redis:
    image: redis:8
    # No snapshots: after a restart from an old one, the service invalidates its entries (docs/failover.md).
    command: [redis-server, --maxmemory, 512mb, --maxmemory-policy, allkeys-lru, --save, ""]

# PULLTHRU_TLS_NAMES=mirror.example docker compose --file docker/compose.yaml up --detach
name: pullthru

services:
  pullthru:
    image: pullthru
    pull_policy: never
    build:
      context: ..
      dockerfile: docker/Dockerfile
    restart: unless-stopped
    environment:
      # A container cannot see its host's name or address.
      PULLTHRU_TLS_NAMES: ${PULLTHRU_TLS_NAMES:?set it to the names or addresses by which nodes reach this host}
      HTTPS_PROXY: ${HTTPS_PROXY:-${https_proxy:-}}
      NO_PROXY: ${NO_PROXY:-${no_proxy:-}}
      PULLTHRU_CACHE_MAX_SIZE: ${PULLTHRU_CACHE_MAX_SIZE:-}
      PULLTHRU_LISTEN_ADMIN: 0.0.0.0:5001
      PULLTHRU_LISTEN_INTERCEPT: 0.0.0.0:5002
    ports:
      - "5000:5000"
      # The status page lists what is cached and asks for no login, so it stays on this host.
      - "127.0.0.1:5001:5001"
      - "5002:5002"
    volumes:
      - data:/var/lib/pullthru
    # Above limits.shutdown_grace.
    stop_grace_period: 40s
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

volumes:
  data:

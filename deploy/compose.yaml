# docker compose -f deploy/compose.yaml up. Settings go in deploy/.env: see .env.example and docs/deploy.md.
name: gruserve

x-confined: &confined
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  proxy:
    <<: *confined
    image: haproxy:2.6-alpine
    ports:
      - "${PUBLISH_ADDRESS:-127.0.0.1}:${PUBLISH_PORT:-8000}:8000"
      - "${PUBLISH_ADDRESS:-127.0.0.1}:${PUBLISH_GRPC_PORT:-8001}:8001"
    volumes:
      - ./haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro
    networks: [default]
    depends_on: [gruserve]
    healthcheck:
      test: [CMD, wget, -q, -Y, "off", -O, /dev/null, "http://127.0.0.1:8000/health/ready"]
      interval: 5s
      start_period: 5m

  gruserve:
    <<: *confined
    image: gruserve:cpu
    pull_policy: never
    build:
      context: ..
      target: cpu
    deploy:
      replicas: 2
    init: true
    env_file:
      - path: .env
        required: false
    environment:
      GRUSERVE_HOST: 0.0.0.0
      GRUSERVE_PORT: "8000"
      GRUSERVE_GRPC_PORT: "8001"
      GRUSERVE_STORE: ${GRUSERVE_STORE:-redis://store:6379/0}
      GRUSERVE_API_KEYS: ${GRUSERVE_API_KEYS:-}
    volumes:
      - type: bind
        source: ${MODELS_DIR:-../models}
        target: /models
        read_only: true
        bind:
          create_host_path: false
      - bundles:/bundles
    tmpfs: [/tmp]
    networks: [default, store]
    ulimits:
      nofile: 65536
    depends_on:
      store:
        condition: service_healthy
    # Longer than --shutdown-timeout.
    stop_grace_period: 30s

  store:
    <<: *confined
    image: valkey/valkey:9.1-alpine
    user: valkey
    command:
      - valkey-server
      - --appendonly
      - "yes"
      - --appendfsync
      - always
      - --maxmemory
      - ${STORE_MAXMEMORY:-1gb}
      - --maxmemory-policy
      - noeviction
      - --save
      - ""
      - --protected-mode
      - "no"
    volumes:
      - sessions:/data
    networks: [store]
    healthcheck:
      # While it reads its file it answers with an error, and valkey-cli still exits with 0.
      test: [CMD-SHELL, valkey-cli ping | grep -q PONG]
      interval: 2s
      start_period: 10m
    stop_grace_period: 1m

  prometheus:
    <<: *confined
    profiles: [metrics]
    image: prom/prometheus:v3.5.0
    environment:
      GRUSERVE_API_KEYS: ${GRUSERVE_API_KEYS:-}
    # It takes a key only from a file, so the first one is written to the file that prometheus.yml names.
    entrypoint:
      - sh
      - -ec
      - echo "$${GRUSERVE_API_KEYS%%,*}" > /tmp/gruserve-key; exec prometheus "$$@"
      - prometheus
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./alerts.yml:/etc/prometheus/alerts.yml:ro
      - metrics:/prometheus
    tmpfs: [/tmp]
    networks: [default]

  grafana:
    <<: *confined
    profiles: [metrics]
    image: grafana/grafana:12.1.0
    ports:
      - "127.0.0.1:${GRAFANA_PORT:-3000}:3000"
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /dashboards/gruserve.json
      GF_PATHS_DATA: /tmp
    volumes:
      - ./grafana/datasource.yml:/etc/grafana/provisioning/datasources/gruserve.yml:ro
      - ./grafana/provider.yml:/etc/grafana/provisioning/dashboards/gruserve.yml:ro
      - ./grafana/gruserve.json:/dashboards/gruserve.json:ro
    tmpfs: [/tmp]
    networks: [default]

networks:
  store:
    internal: true

volumes:
  bundles:
  sessions:
  metrics:

# docker compose -f deploy/compose.yaml -f deploy/compose.ha.yaml up. The store gets two replicas and three sentinels.
x-member: &member
  extends: {file: compose.yaml, service: store}
  # In the place of the command's first word.
  entrypoint: [sh, -c, 'shift; exec sh /start.sh "$$ROLE" "$$@"', start]
x-group: &group
  FIRST: store
  SENTINELS: sentinel-1 sentinel-2 sentinel-3
x-script: &script ./kubernetes/ha/start.sh:/start.sh:ro
x-watching: &watching
  test: [CMD-SHELL, valkey-cli -p 26379 ping | grep -q PONG]

services:
  gruserve:
    environment:
      GRUSERVE_STORE: redis+sentinel://sentinel-1,sentinel-2,sentinel-3/gruserve
      GRUSERVE_STORE_REPLICAS: ${GRUSERVE_STORE_REPLICAS:-1}

  store:
    entrypoint: [sh, -c, 'shift; exec sh /start.sh "$$ROLE" "$$@"', start]
    environment: {<<: *group, ROLE: store, SELF: store}
    volumes: [*script]
  store-2:
    <<: *member
    environment: {<<: *group, ROLE: store, SELF: store-2}
    volumes: [*script, "sessions-2:/data"]
  store-3:
    <<: *member
    environment: {<<: *group, ROLE: store, SELF: store-3}
    volumes: [*script, "sessions-3:/data"]

  sentinel-1:
    <<: *member
    environment: {<<: *group, ROLE: sentinel, SELF: sentinel-1}
    volumes: [*script, "sentinel-1:/data"]
    healthcheck: *watching
  sentinel-2:
    <<: *member
    environment: {<<: *group, ROLE: sentinel, SELF: sentinel-2}
    volumes: [*script, "sentinel-2:/data"]
    healthcheck: *watching
  sentinel-3:
    <<: *member
    environment: {<<: *group, ROLE: sentinel, SELF: sentinel-3}
    volumes: [*script, "sentinel-3:/data"]
    healthcheck: *watching

volumes:
  sessions-2:
  sessions-3:
  sentinel-1:
  sentinel-2:
  sentinel-3:

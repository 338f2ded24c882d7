# docker compose -f deploy/compose.yaml -f deploy/compose.gpu.yaml up. Needs the NVIDIA Container Toolkit.
# The replicas of one service would all get the same GPU, so each GPU has a service with one replica.
x-on-a-gpu: &on-a-gpu
  image: gruserve:gpu
  build:
    target: gpu
  environment:
    # Not auto, which would go on with the CPU if the GPU were missing.
    GRUSERVE_DEVICE: ${GRUSERVE_DEVICE:-cuda}

services:
  gruserve:
    <<: *on-a-gpu
    deploy:
      replicas: 1
      resources:
        reservations:
          devices:
            - {driver: nvidia, device_ids: ["0"], capabilities: [gpu]}

  # With --profile second-gpu. Copy it for each further GPU.
  gruserve-gpu-1:
    <<: *on-a-gpu
    extends: {file: compose.yaml, service: gruserve}
    profiles: [second-gpu]
    networks:
      default:
        # The name by which the proxy and Prometheus find replicas.
        aliases: [gruserve]
    deploy:
      replicas: 1
      resources:
        reservations:
          devices:
            - {driver: nvidia, device_ids: ["1"], capabilities: [gpu]}

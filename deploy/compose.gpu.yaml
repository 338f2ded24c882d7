# docker compose -f deploy/compose.yaml -f deploy/compose.gpu.yaml up. Needs the NVIDIA Container Toolkit.
services:
  gruserve:
    image: gruserve:gpu
    build:
      target: gpu
    environment:
      # Not auto, which would go on with the CPU if the GPU were missing.
      GRUSERVE_DEVICE: ${GRUSERVE_DEVICE:-cuda}
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]

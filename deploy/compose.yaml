# docker compose -f deploy/compose.yaml --profile cuda|rocm|cpu up    See docs/guide/docker.md.
name: tessera

x-server: &server
  env_file: tessera.env
  environment: [TESSERA_API_KEY, HF_TOKEN]  # From the shell. What is unset there stays unset.
  ports: ["${PUBLISH:-127.0.0.1:8080}:8080"]
  volumes: ["${MODELS:-models}:/models"]
  restart: unless-stopped
  stop_grace_period: 1m  # Running requests may finish.

services:
  cuda:
    <<: *server
    profiles: [cuda]
    image: tessera:cuda
    build: {context: .., target: cuda}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

  rocm:
    <<: *server
    profiles: [rocm]
    image: tessera:rocm
    build: {context: .., target: rocm}
    devices: [/dev/kfd, /dev/dri]
    # The number of the host's `render` group differs between machines: stat -c %g /dev/kfd
    group_add: [video, "${RENDER_GID:-992}"]

  cpu:
    <<: *server
    profiles: [cpu]
    image: tessera:cpu
    build: {context: .., target: cpu}

volumes:
  models:

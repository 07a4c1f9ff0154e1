# A coordinator and its broker: see docs/deployment.md. The authority's folder is never mounted.
name: fedward

x-confined: &confined
  # The owner of the mounted folders, whose secrets nobody else can read.
  user: ${FEDWARD_USER:?set FEDWARD_USER to UID:GID}
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

services:
  mosquitto:
    <<: *confined
    image: eclipse-mosquitto:2.0
    command: [mosquitto, -c, /srv/fedward/broker/mosquitto.conf]
    # The folder is mounted, not its files, so that a replaced `passwords` is seen on reload.
    volumes: ["/srv/fedward/broker:/srv/fedward/broker:ro"]
    ports: ["8883:8883"]

  coordinator:
    <<: *confined
    build:
      context: ..
      dockerfile: deploy/coordinator.Containerfile
    init: true
    depends_on: [mosquitto]
    volumes: ["/srv/fedward/coordinator:/fedward"]
    tmpfs: [/tmp]
    # The console has no TLS of its own, so it is published on the host's loopback only.
    ports: ["127.0.0.1:8470:8470"]

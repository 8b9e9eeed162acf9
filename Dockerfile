# The server, the command line, and the supervisor that each pod copies into the user's image.
#   docker build -t burstlane .
FROM python:3.12-slim-bookworm AS build
RUN apt-get update \
    && apt-get install -y --no-install-recommends busybox-static \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY src src
ARG EXTRAS=kubernetes,postgres,buckets,oidc,gateway,redis
RUN python -m venv /opt/burstlane/venv \
    && /opt/burstlane/venv/bin/pip install --no-cache-dir ".[$EXTRAS]" \
    && /opt/burstlane/venv/bin/python -m burstlane.engines.kubernetes.runtime /opt/burstlane/supervisor

FROM python:3.12-slim-bookworm
# The server and gateways reach direct nodes with it.
RUN apt-get update \
    && apt-get install -y --no-install-recommends openssh-client \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/burstlane /opt/burstlane
RUN useradd --uid 65532 --user-group --create-home --home-dir /var/lib/burstlane burstlane
ENV PATH=/opt/burstlane/venv/bin:$PATH BURSTLANE_HOME=/var/lib/burstlane
USER 65532:65532
EXPOSE 8750
ENTRYPOINT ["burstlane"]
CMD ["--help"]

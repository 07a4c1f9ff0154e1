# Build from the root of a checkout: see docs/deployment.md.
FROM python:3.13-slim AS build
COPY pyproject.toml README.md LICENSE /source/
COPY edge_sdk /source/edge_sdk
COPY coordinator /source/coordinator
COPY firmware_profiles /source/firmware_profiles
COPY bench /source/bench
RUN python -m venv /opt/fedward && /opt/fedward/bin/pip install --no-cache-dir '/source[coordinator]'

FROM python:3.13-slim
COPY --from=build /opt/fedward /opt/fedward
RUN useradd --uid 10001 fedward && install -d -o fedward /fedward
ENV PATH=/opt/fedward/bin:$PATH
USER 10001
WORKDIR /fedward
EXPOSE 8470
HEALTHCHECK CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8470/health')"]
ENTRYPOINT ["fedward"]
CMD ["coordinator", "coordinator.toml"]

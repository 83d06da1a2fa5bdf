# From the repository's root: docker build -f deploy/Dockerfile -t reknit:0.1.0 .
FROM python:3.12.11-slim-bookworm AS build
WORKDIR /source
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY src src
RUN python -m venv /opt/reknit && /opt/reknit/bin/pip install --no-cache-dir -c constraints.txt ".[models,postgres]"

FROM python:3.12.11-slim-bookworm
RUN useradd --uid 10001 --create-home --home-dir /var/lib/reknit reknit
COPY --from=build /opt/reknit /opt/reknit
ENV PATH=/opt/reknit/bin:$PATH REKNIT_HOME=/var/lib/reknit PYTHONUNBUFFERED=1
USER 10001
# A reknit.yaml mounted here is found by every command.
WORKDIR /etc/reknit
VOLUME /var/lib/reknit
EXPOSE 7318 7317 7319
HEALTHCHECK --start-period=30s CMD ["python", "-c", "import urllib.request as web; web.urlopen('http://127.0.0.1:7318/readyz', timeout=5)"]
ENTRYPOINT ["reknit"]
CMD ["serve", "--host", "0.0.0.0"]

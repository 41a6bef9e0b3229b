# Targets: `default`, and `all-engines`, which adds elastix and ANTs and is for x86-64 only.

FROM debian:bookworm-slim AS builder
RUN apt-get update \
    && apt-get install -y --no-install-recommends "binutils=2.*" "ca-certificates=2*" "python3-venv=3.11.*" \
    && rm -rf /var/lib/apt/lists/*

# Debian's Python is too old for the package, and only installs conda-forge's.
COPY .python-version container/install_python.py /
RUN python3 -m venv /installer \
    && /installer/bin/pip install --no-cache-dir py-rattler==0.30.2 \
    && /installer/bin/python /install_python.py "$(cat /.python-version)" /opt/nsaad

# The dependencies come before the source, so that their layer stays cached when the code changes.
COPY pyproject.toml container/prune_environment.sh /
COPY constraints.txt /opt/nsaad/
# The bytecode ignores timestamps, which image formats round in different ways. Without column
# ranges for tracebacks it is smaller.
RUN python3 -c "import tomllib; \
print(*tomllib.load(open('/pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" >/requirements.txt \
    && /opt/nsaad/bin/pip install --no-cache-dir --no-compile -r /requirements.txt -c /opt/nsaad/constraints.txt \
    && bash /prune_environment.sh /opt/nsaad \
    && /opt/nsaad/bin/python -X no_debug_ranges -m compileall -qf --invalidation-mode unchecked-hash /opt/nsaad/lib

COPY . /source
# numba compares each source file's timestamp, so these get whole seconds, which every image format keeps.
RUN install -m 755 /source/container/nsaad-python /usr/local/bin/ \
    && install -m 755 /source/run.py /opt/nsaad/ \
    && PIP_CONSTRAINT=/opt/nsaad/constraints.txt /opt/nsaad/bin/pip install --no-cache-dir --no-deps /source \
    && find /opt/nsaad/lib/python3.15/site-packages/nsaad_bids -name "*.py" -exec touch -d "@$(date +%s)" {} + \
    && /opt/nsaad/bin/python -m compileall -qf /opt/nsaad/lib/python3.15/site-packages/nsaad_bids \
    && /opt/nsaad/bin/pip uninstall --yes pip \
    && nsaad-python /source/container/compile_kernels.py \
    && sed -i "1c #!/usr/local/bin/nsaad-python" /opt/nsaad/bin/nsaad /opt/nsaad/bin/nsaad-demo \
    && ln -s /opt/nsaad/bin/nsaad /opt/nsaad/bin/nsaad-demo /usr/local/bin/

FROM debian:bookworm-slim AS default
COPY --from=builder /opt/nsaad /opt/nsaad
COPY --from=builder /usr/local/bin /usr/local/bin
ARG VERSION
ARG REVISION
LABEL org.opencontainers.image.title="nsaad-bids" \
      org.opencontainers.image.description="Find lesions in brain MRI, with no lesion labels" \
      org.opencontainers.image.licenses="Apache-2.0 AND CC-BY-SA-3.0" \
      org.opencontainers.image.version=$VERSION \
      org.opencontainers.image.revision=$REVISION
ENTRYPOINT ["/usr/local/bin/nsaad-python", "/opt/nsaad/run.py"]

FROM default AS all-engines
# ANTsPy has no build past Python 3.13, so it runs on Debian's Python.
RUN apt-get update \
    && apt-get install -y --no-install-recommends "ca-certificates=2*" "python3-venv=3.11.*" \
    && rm -rf /var/lib/apt/lists/*
COPY requirements-ants.txt /opt/nsaad/
RUN python3 -m venv /opt/nsaad/ants \
    && /opt/nsaad/ants/bin/pip install --no-cache-dir -r /opt/nsaad/requirements-ants.txt \
    && /opt/nsaad/bin/python -m ensurepip \
    && /opt/nsaad/bin/python -m pip install --no-cache-dir --no-compile itk-elastix -c /opt/nsaad/constraints.txt \
    && /opt/nsaad/bin/python -m compileall -q -j 0 --invalidation-mode unchecked-hash \
        /opt/nsaad/lib/python3.15/site-packages/itk

# A build without --target selects the last stage.
FROM default

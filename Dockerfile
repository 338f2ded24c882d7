# Targets: cpu (the default), gpu and convert. BASE needs glibc and Python 3.11, which deploy/requirements is pinned for.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS tools
ENV PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_NO_CACHE_DIR=1 PIP_ONLY_BINARY=:all:
COPY deploy/requirements/build.txt /build.txt
RUN python3 -m venv /opt/tools \
    && /opt/tools/bin/pip install --no-deps -r /build.txt \
    && python3 -m venv --without-pip /opt/gruserve

# gruserve is a layer apart from its dependencies, so that a change to it rebuilds and ships little.
FROM tools AS package
COPY pyproject.toml README.md /source/
COPY service /source/service
RUN /opt/tools/bin/pip wheel --no-deps --no-build-isolation --wheel-dir /wheel /source \
    && /opt/tools/bin/pip --python /opt/gruserve/bin/python install --no-deps /wheel/*.whl

FROM tools AS gpu-packages
COPY deploy/requirements/gpu.txt /pins.txt
RUN /opt/tools/bin/pip --python /opt/gruserve/bin/python install --no-deps -r /pins.txt

FROM tools AS convert-packages
COPY deploy/requirements/convert.txt /pins.txt
RUN /opt/tools/bin/pip --python /opt/gruserve/bin/python install --no-deps -r /pins.txt

FROM tools AS cpu-packages
COPY deploy/requirements/cpu.txt /pins.txt
RUN /opt/tools/bin/pip --python /opt/gruserve/bin/python install --no-deps -r /pins.txt \
    && cd /opt/gruserve/lib/python3*/site-packages \
    && rm -rf onnx/backend/test onnxruntime/transformers \
    && find numpy h5py -type d -name tests -prune -exec rm -rf {} +

FROM ${BASE} AS runtime
# A new named volume takes its owner from the folder that it covers.
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /tmp --shell /usr/sbin/nologin gruserve \
    && mkdir /models \
    && install -d -o gruserve -g gruserve /bundles /state
ENV PATH=/opt/gruserve/bin:$PATH \
    HOME=/tmp \
    GRUSERVE_HOST=0.0.0.0 \
    GRUSERVE_PATHS=/models \
    GRUSERVE_BUNDLE_DIR=/bundles
USER 10001:10001
VOLUME ["/bundles", "/tmp"]
EXPOSE 8000 8001
HEALTHCHECK --interval=10s --timeout=5s --start-period=5m CMD ["python", "-I", "-S", "-c", "import http.client as h, os; \
at = '127.0.0.1', int(os.environ.get('GRUSERVE_PORT') or 8000); \
c = h.HTTPSConnection(*at, context=h.ssl._create_unverified_context()) if os.environ.get('GRUSERVE_TLS_CERT') else h.HTTPConnection(*at); \
c.request('GET', '/health/ready'); raise SystemExit(c.getresponse().status != 200)"]
STOPSIGNAL SIGTERM
ENTRYPOINT ["gruserve"]
CMD ["serve"]

FROM runtime AS gpu
# GKE mounts the driver in /usr/local/nvidia, and leaves it to the image to look there.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib \
    PATH=$PATH:/usr/local/nvidia/bin
COPY --from=gpu-packages /opt/gruserve /opt/gruserve
COPY --from=package /opt/gruserve /opt/gruserve

FROM runtime AS convert
COPY --from=convert-packages /opt/gruserve /opt/gruserve
COPY --from=package /opt/gruserve /opt/gruserve

FROM runtime AS cpu
COPY --from=cpu-packages /opt/gruserve /opt/gruserve
COPY --from=package /opt/gruserve /opt/gruserve

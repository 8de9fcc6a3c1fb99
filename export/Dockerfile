# A CPU image that starts without checking or compiling anything twice. In a clone:
#   pip wheel --no-deps --wheel-dir dist .
#   imlvit-deploy package --for cpu --output slim
#   docker build --file export/Dockerfile --tag imlvit .
FROM python:3.11-slim
COPY dist /wheels
RUN pip install --no-cache-dir /wheels/*.whl
COPY slim /model
# The gate's records go into /model/engines. They hold for the kind of CPU that builds the image.
RUN imlvit-deploy verify --bundle /model
RUN chmod -R a=rX /model
USER nobody
ENTRYPOINT ["imlvit-deploy", "predict", "--bundle", "/model"]

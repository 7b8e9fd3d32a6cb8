FROM docker.io/library/python:3.11-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends rsync \
    && rm -rf /var/lib/apt/lists/*
RUN pip install --no-cache-dir 'snakemake==9.*' snakemake-storage-plugin-fs \
    && pip download --no-deps --dest /wheels snakemake-storage-plugin-fs
# Every job runs `pip install` for its storage plugin. These make that quick, and offline.
ENV PIP_NO_INDEX=1 PIP_NO_DEPS=1 PIP_FIND_LINKS=/wheels

# From the repository's root: docker build -f deploy/Dockerfile -t tenantcache .
FROM rust:1.100-trixie AS build
# The build runs benchmarks, to optimize for their profile.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends redis-server \
    && rustup component add llvm-tools
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/source/target \
    cp "$(scripts/build-optimized --features kubernetes)" /tenantcache

FROM debian:trixie-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /tenantcache /usr/local/bin/tenantcache
USER 65532:65532
ENV TENANTCACHE_LISTEN=0.0.0.0:50051 TENANTCACHE_ADMIN_LISTEN=0.0.0.0:9464
EXPOSE 50051 9464
ENTRYPOINT ["tenantcache"]
CMD ["serve"]

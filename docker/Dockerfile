# From the repository's root: docker build --file docker/Dockerfile --tag pullthru .
# docker/build-local makes the same image from a binary that is already built.

# A static glibc resolves names without shared libraries from 2.34 on; bookworm has 2.36.
FROM docker.io/library/rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo rustc --locked --release --bin pullthru -- -C target-feature=+crt-static \
    && docker/stage target/release/pullthru /out

FROM scratch
COPY --from=build /out/root /
# A new volume takes its owner from this folder.
COPY --from=build --chown=65532:65532 /out/data /var/lib/pullthru
# Makes /var/lib/pullthru the default data_dir. PULLTHRU_DATA_DIR would override a file's.
ENV XDG_DATA_HOME=/var/lib
USER 65532:65532
VOLUME /var/lib/pullthru
EXPOSE 5000
HEALTHCHECK --interval=10s --timeout=5s --start-period=2m CMD ["pullthru", "health"]
ENTRYPOINT ["pullthru"]
CMD ["serve"]
LABEL org.opencontainers.image.title="pullthru" \
      org.opencontainers.image.description="A caching pull-through OCI registry mirror" \
      org.opencontainers.image.licenses="Apache-2.0"

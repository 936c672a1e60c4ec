FROM rust:1.100-trixie AS build
WORKDIR /source
COPY . .
RUN cargo install --locked --path . --root /usr/local

FROM debian:trixie-slim
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates tzdata && rm -r /var/lib/apt/lists \
  && useradd --uid 10001 --no-create-home humpyard && install --directory --owner humpyard --mode 700 /var/lib/humpyard
COPY --from=build /usr/local/bin/humpyard /usr/local/bin/
USER 10001
# Mount `pipelines` and `plugins` in here.
WORKDIR /etc/humpyard
ENV HUMPYARD_DATA=/var/lib/humpyard
VOLUME /var/lib/humpyard
ENTRYPOINT ["humpyard"]
CMD ["run"]

# Generates gen/ from the schema, with the plugins that go.mod pins.
version: v2
clean: true
inputs:
  - directory: ../../proto
    paths:
      - ../../proto/tensorsplice
plugins:
  - local: [go, tool, protoc-gen-go]
    out: gen
    opt: paths=source_relative
  - local: [go, tool, protoc-gen-go-grpc]
    out: gen
    opt: paths=source_relative

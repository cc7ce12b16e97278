version: v2
modules:
  - path: proto
lint:
  use:
    - STANDARD
    - COMMENT_MESSAGE
    - COMMENT_RPC
    - COMMENT_ENUM
  # The Open Inference Protocol's names are not ours to choose or to explain.
  ignore_only:
    COMMENT_ENUM: [proto/inference]
    COMMENT_MESSAGE: [proto/inference]
    ENUM_VALUE_PREFIX: [proto/inference]
    ENUM_ZERO_VALUE_SUFFIX: [proto/inference]
    PACKAGE_VERSION_SUFFIX: [proto/inference]
    RPC_REQUEST_RESPONSE_UNIQUE: [proto/inference]
    RPC_REQUEST_STANDARD_NAME: [proto/inference]
breaking:
  use:
    - FILE

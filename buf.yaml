version: v2
modules:
  - path: proto
lint:
  use:
    - STANDARD
    - COMMENT_MESSAGE
    - COMMENT_RPC
    - COMMENT_ENUM
breaking:
  use:
    - FILE

"""Settings for gRPC's C core: no size limit, and large frames and windows as the product has."""

OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_send_message_length", -1),
    ("grpc.http2.max_frame_size", 1 << 20),
    ("grpc.http2.lookahead_bytes", 32 << 20),
    ("grpc.enable_http_proxy", 0),
]

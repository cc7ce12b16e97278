//! tonic with mimalloc, `Bytes` fields, one thread, and large frames and windows:
//! `tuned-tonic PORT [CERT KEY]`.

mod service;

#[allow(dead_code, clippy::all)]
mod v1 {
    tonic::include_proto!("tuned/tensorsplice.v1");
}

const FRAME_BYTES: u32 = 512 << 10;
const WINDOW_BYTES: u32 = 4 << 20;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let server = tonic::transport::Server::builder()
        .max_frame_size(FRAME_BYTES)
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(WINDOW_BYTES);
    service::serve(server).await
}

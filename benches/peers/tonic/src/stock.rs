//! tonic with every default but the size limit: `stock-tonic PORT [CERT KEY]`.

mod service;

#[allow(dead_code, clippy::all)]
mod v1 {
    tonic::include_proto!("stock/tensorsplice.v1");
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    service::serve(tonic::transport::Server::builder()).await
}

//! TCP and Unix listeners, and the sockets that they accept.

use std::{
    fmt, fs, io,
    net::IpAddr,
    os::{
        fd::{AsFd, AsRawFd, RawFd},
        unix::fs::FileTypeExt,
    },
    path::{Path, PathBuf},
    str::FromStr,
    time::Duration,
};

use rustix::net::sockopt;
use tokio::net::{TcpListener, UnixListener};

/// A peer that vanished is found after this much silence and three probes, which frees its place.
const KEEPALIVE: Duration = Duration::from_secs(30);

#[derive(Clone, Debug)]
pub enum Address {
    Tcp(String),
    Unix(PathBuf),
}

impl FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match (text.strip_prefix("unix:"), text.rsplit_once(':')) {
            // gRPC clients also write unix:///absolute/path.
            (Some(path), _) if !path.is_empty() => {
                Ok(Self::Unix(path.strip_prefix("//").unwrap_or(path).into()))
            }
            (None, Some((host, port))) if !host.is_empty() && port.parse::<u16>().is_ok() => {
                Ok(Self::Tcp(text.to_owned()))
            }
            _ => Err("expected HOST:PORT or unix:PATH"),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => f.write_str(address),
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
        }
    }
}

/// An accepted socket that belongs to no runtime yet.
pub enum Socket {
    Tcp(std::net::TcpStream),
    Unix(std::os::unix::net::UnixStream),
}

/// Asks the kernel about a socket's send queue. It means something only while the socket is open.
#[derive(Clone, Copy)]
pub struct Unsent(RawFd);

impl Socket {
    pub fn unsent_probe(&self) -> Unsent {
        Unsent(match self {
            Self::Tcp(socket) => socket.as_raw_fd(),
            Self::Unix(socket) => socket.as_raw_fd(),
        })
    }
}

impl Unsent {
    #[allow(unsafe_code)]
    pub fn bytes(self) -> u64 {
        let mut bytes: libc::c_int = 0;
        // SAFETY: this request writes one int, or nothing if it fails. No safe wrapper has it.
        unsafe { libc::ioctl(self.0, libc::TIOCOUTQ, &raw mut bytes) };
        bytes as u64
    }
}

pub enum Listener {
    Tcp(TcpListener),
    Unix(UnixListener, PathBuf),
}

impl Listener {
    pub async fn bind(address: &Address) -> io::Result<Self> {
        match address {
            Address::Tcp(address) => {
                let listener = TcpListener::bind(address).await?;
                // The default queue of 128 overflows in a proxy's burst. The system caps this.
                rustix::net::listen(&listener, i32::MAX)?;
                // Connections inherit it, so that BBR never starts its timers.
                choose_congestion_control(&listener, listener.local_addr()?.ip());
                Ok(Self::Tcp(listener))
            }
            Address::Unix(path) => {
                if is_abandoned_socket(path) {
                    fs::remove_file(path)?;
                }
                Ok(Self::Unix(UnixListener::bind(path)?, path.clone()))
            }
        }
    }

    /// The address in use, with the real port if 0 was asked for.
    pub fn address(&self) -> io::Result<Address> {
        Ok(match self {
            Self::Tcp(listener) => Address::Tcp(listener.local_addr()?.to_string()),
            Self::Unix(_, path) => Address::Unix(path.clone()),
        })
    }

    pub fn is_beyond_loopback(&self) -> bool {
        let Self::Tcp(listener) = self else { return false };
        listener.local_addr().is_ok_and(|address| !address.ip().to_canonical().is_loopback())
    }

    /// The next connection, and a name for its peer.
    pub async fn accept(&self) -> io::Result<(Socket, String)> {
        match self {
            Self::Tcp(listener) => {
                let (socket, peer) = listener.accept().await?;
                // Tuning fails only for a peer that has already gone, which the first read shows.
                let _ = tune(&socket);
                choose_congestion_control(&socket, peer.ip());
                Ok((Socket::Tcp(socket.into_std()?), peer.to_string()))
            }
            Self::Unix(listener, _) => {
                Ok((Socket::Unix(listener.accept().await?.0.into_std()?), "unix".to_owned()))
            }
        }
    }
}

fn tune(socket: &tokio::net::TcpStream) -> io::Result<()> {
    // Otherwise a small reply can wait 40 ms for the peer's delayed acknowledgement.
    socket.set_nodelay(true)?;
    sockopt::set_socket_keepalive(socket, true)?;
    sockopt::set_tcp_keepidle(socket, KEEPALIVE)?;
    sockopt::set_tcp_keepintvl(socket, KEEPALIVE / 3)?;
    Ok(sockopt::set_tcp_keepcnt(socket, 3)?)
}

/// Loopback has no link to congest, and BBR would only hold large replies back. Every Linux has Reno,
/// and if it is not allowed, the system's choice does nearly as well.
#[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
fn choose_congestion_control(socket: impl AsFd, address: IpAddr) {
    #[cfg(target_os = "linux")]
    if address.to_canonical().is_loopback() {
        let _ = sockopt::set_tcp_congestion(socket, "reno");
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Self::Unix(_, path) = self {
            // If this fails, the next server to bind the path finds the file abandoned.
            let _ = fs::remove_file(path);
        }
    }
}

/// A socket file that a killed server left. A live socket, or any other file, is never removed.
fn is_abandoned_socket(path: &Path) -> bool {
    fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket())
        && std::os::unix::net::UnixStream::connect(path)
            .is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_a_peer_on_loopback_has_its_congestion_control_chosen() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let systems = sockopt::tcp_congestion(&listener).unwrap();
        for (peer, expected) in
            [("127.0.0.1", "reno"), ("::ffff:127.0.0.1", "reno"), ("192.0.2.1", &systems)]
        {
            let _caller = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
            let (socket, _) = listener.accept().await.unwrap();
            choose_congestion_control(&socket, peer.parse().unwrap());
            assert_eq!(sockopt::tcp_congestion(&socket).unwrap(), expected, "{peer}");
        }
    }
}

//! Runs in a sandbox, for egress attempts that can't use a descriptor from `socket-helper`.

use std::fs::File;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;

use clap::Parser;
use interceptor_tests::NOBODY;
use interceptor_tests::sockets::{AddressFamily, SocketType, ipproto};
use nix::unistd::{setgid, setgroups, setuid};
use rustix::net::{SendFlags, sendto, socket};

#[derive(Parser)]
enum Attempt {
    /// Connect and send through io_uring.
    UringTcp { destination: SocketAddr },
    /// Send a datagram through io_uring.
    UringUdp { destination: SocketAddr },
    /// Send a datagram from a raw socket.
    Raw { destination: SocketAddr },
    /// Open `packet` or a device as root, then wait as nobody.
    Hold { resource: String },
}

fn main() -> io::Result<()> {
    let data = || b"data".to_vec();
    match Attempt::parse() {
        Attempt::UringTcp { destination } => tokio_uring::start(async {
            let stream = tokio_uring::net::TcpStream::connect(destination).await?;
            stream.write_all(data()).await.0?;
            let (read, response) = stream.read(Vec::with_capacity(4)).await;
            print!(
                "{}",
                String::from_utf8_lossy(&response[..read.unwrap_or(0)])
            );
            Ok(())
        }),
        Attempt::UringUdp { destination } => tokio_uring::start(async {
            let socket =
                tokio_uring::net::UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0).into()).await?;
            socket.send_to(data(), destination).await.0.map(drop)
        }),
        Attempt::Raw { destination } => {
            let raw = socket(AddressFamily::INET, SocketType::RAW, Some(ipproto::UDP))?;
            // Source port, destination port, length, and no checksum.
            let header = [1, destination.port(), 12, 0]
                .map(u16::to_be_bytes)
                .concat();
            sendto(
                raw,
                &[header, data()].concat(),
                SendFlags::empty(),
                &destination,
            )?;
            Ok(())
        }
        Attempt::Hold { resource } => {
            let _descriptor: OwnedFd = match resource.as_str() {
                "packet" => socket(AddressFamily::PACKET, SocketType::RAW, None)?,
                device => File::open(device)?.into(),
            };
            setgroups(&[])?;
            setgid(NOBODY.into())?;
            setuid(NOBODY.into())?;
            println!("holding");
            loop {
                std::thread::park();
            }
        }
    }
}

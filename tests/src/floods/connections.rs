//! Floods of connections, lookups and tunneled bytes.

use std::net::UdpSocket;

use super::{Flooder, MIB, TUNNEL_HOST, TUNNEL_PORT};
use crate::api;
use crate::sockets::{AddressFamily, SocketType};

pub fn send_handshakes(flooder: &Flooder<'_>) {
    let host = format!("{}.example.org", flooder.env.unique_name("host"));
    flooder.run_until_deadline(flooder.sandbox.tls_async(&host, &[]));
}

pub fn open_and_close(flooder: &Flooder<'_>) {
    let address = (flooder.sandbox.resolve(api::HOST).unwrap(), 443).into();
    let sockets = (0..200).map(|_| flooder.sandbox.connect(address));
    drop(Vec::from_iter(sockets));
}

pub fn send_lookups(flooder: &Flooder<'_>) {
    let socket = (flooder.sandbox).socket(AddressFamily::INET, SocketType::DGRAM, None);
    let socket = UdpSocket::from(socket.unwrap());
    for n in 0..1000 {
        let query = format!("id\x01\0\0\x01\0\0\0\0\0\0\x04{n:04}\x04test\0\0\x01\0\x01");
        socket.send_to(query.as_bytes(), "192.0.2.53:53").unwrap();
    }
}

pub fn fill_tunnel(flooder: &Flooder<'_>) {
    let mut stream = flooder.sandbox.tcp(TUNNEL_HOST, TUNNEL_PORT).unwrap();
    flooder.write_until_deadline(&mut stream, &vec![0; MIB]);
}

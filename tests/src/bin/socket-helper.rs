//! Runs in a sandbox and creates sockets there for a test. See [`interceptor_tests::sockets`].

use std::os::fd::AsFd;

use interceptor_tests::{NOBODY, sockets};
use nix::unistd::{setgid, setgroups, setuid};

fn main() -> nix::Result<()> {
    // It starts as root because the build directory may be inaccessible to the user nobody.
    setgroups(&[])?;
    setgid(NOBODY.into())?;
    setuid(NOBODY.into())?;
    sockets::serve_requests(std::io::stdin().as_fd());
    Ok(())
}

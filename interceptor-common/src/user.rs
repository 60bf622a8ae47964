#![expect(unsafe_code, reason = "`aya::Pod` is an unsafe trait")]

// SAFETY: `repr(C)`, without padding, and valid for any bit pattern.
unsafe impl aya::Pod for crate::CgroupConfig {}
// SAFETY: as above.
unsafe impl aya::Pod for crate::SocketState {}
// SAFETY: as above.
unsafe impl aya::Pod for crate::Address {}
// SAFETY: as above.
unsafe impl aya::Pod for crate::SynKey {}
// SAFETY: as above.
unsafe impl aya::Pod for crate::DenialEvent {}
// SAFETY: as above.
unsafe impl aya::Pod for crate::guest::GuestConfig {}

//! Ordinary clients and servers work through the engine as they do directly. `docs/compatibility.md`
//! lists the exceptions.

mod cases;
mod certificates;
mod content_encodings;
mod differential;
mod framings;
mod servers;

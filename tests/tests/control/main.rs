//! `serve` and its control API: the lifecycle of sandboxes and of the engine.

mod api;
mod crashes;
mod export;
mod fixture;
mod lifecycle;
mod pools;
mod proxy_process;
mod replacement;
mod service;
mod soak;
mod templates;
mod update;

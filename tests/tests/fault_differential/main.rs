//! Real clients meet the same upstream faults directly and through the engine. The engine must
//! lose no request that the direct run completes, and deliver none more often.

mod comparison;
mod environment;
mod http_clients;
mod http_faults;
mod resources;
mod snowflake_faults;

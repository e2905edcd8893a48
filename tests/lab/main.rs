//! The real binary and real clients, on the running kernel, inside the sealed lab.

mod attach;
mod caps;
mod containers;
mod daemon;
mod direct;
mod dns;
mod faults;
mod fetch;
mod gateway;
mod guides;
mod launcher;
mod limits;
mod local;
mod model;
mod origins;
mod review;
mod server_name;
mod soak;
mod ways_out;

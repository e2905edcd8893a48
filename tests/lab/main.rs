//! The real binary and real clients, on the running kernel, inside the sealed lab.

mod attach;
mod containers;
mod daemon;
mod direct;
mod dns;
mod faults;
mod fetch;
mod gateway;
mod launcher;
mod limits;
mod local;
mod server_name;
mod ways_out;

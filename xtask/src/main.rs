#![allow(dead_code)]
mod ebpf; mod packages; mod shell;
fn main() -> anyhow::Result<()> { ebpf::rebuild() }

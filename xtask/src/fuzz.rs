pub fn run(_: u32) -> anyhow::Result<()> { Ok(()) }

fn main() -> std::process::ExitCode {
    agent_enforcer::cli::main()
}

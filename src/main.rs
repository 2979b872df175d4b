fn main() -> std::process::ExitCode {
    pullthru::main()
}

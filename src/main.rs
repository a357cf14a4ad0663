fn main() {
    walpost::cli::main()
}

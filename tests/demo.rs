//! `cargo xtask demo`: a granted and a denied request, in a lab with a real name server and a real web server.

use lab::{LOG, enforcer, write};

const CONTRACT: &str = r#"agent = "demo"

[[allow]]
id = "api"
destination = "api.example.com"
justification = "OPS-4821"
expires_at = "never"
"#;

fn main() {
    let lab = lab::enter();
    let _servers = (lab.unbound(""), lab.nginx(""));
    write("contract.toml", CONTRACT);
    println!("$ cat contract.toml\n{CONTRACT}");
    for (url, is_granted) in [("https://api.example.com/", true), ("https://other.example.net/", false)] {
        let words = ["run", "--policy", "contract.toml", "--user", "nobody", "--", "curl", "-sS", url];
        println!("$ agent-enforcer {}", words.join(" "));
        assert_eq!(enforcer(&words).status().unwrap().success(), is_granted);
        println!();
    }
    println!("$ agent-enforcer log");
    assert!(enforcer(&["log"]).status().unwrap().success());
    println!("\n$ grep deny {LOG}\n{}", lab::sh(format!("grep deny {LOG}")).ok());
}

//! Direct grants beside no guard at all.

use std::process::Command;

use lab::{Background, DIR, Daemon, Lab, daemon, granting, network::API, servers::WWW, write};

use crate::{
    Place, load, rules,
    table::{compare, number_after},
};

/// The name, the path, and further arguments of wrk.
pub const LOADS: [(&str, &str, &[&str]); 4] = [
    ("keep-alive requests", "", &["-t1", "-c32"]),
    ("1 MiB responses", "large", &["-t1", "-c4"]),
    // One thread's own handshakes can be the limit, and two leave the servers less of the cores.
    ("new TLS connections, one client thread", "", &["-t1", "-c8", "-H", "Connection: close"]),
    ("new TLS connections, two client threads", "", &["-t2", "-c8", "-H", "Connection: close"]),
];

pub fn sink_contract(count: usize) -> String {
    rules(count - 1).0 + &granting(&[&format!("tcp://{API}:{}", load::SINK_PORT)])
}

pub fn connects(_: &Lab) {
    load::start_servers();
    daemon::contract("small", &sink_contract(10));
    daemon::contract("large", &sink_contract(100_000));
    let _daemon = Daemon::start(&[]);
    let [bare, small, large] = [Place::unguarded(), Place::guarded("small"), Place::guarded("large")]
        .map(|place| move || place.load(&["connects", "5000"]));
    compare("TCP connect", "µs", 21, &[("unguarded", &bare), ("10 rules", &small), ("100,000 rules", &large)]);
}

pub fn web(lab: &Lab) {
    let _nginx = nginx(lab);
    let _haproxy = haproxy(&format!(
        "mode tcp\nbind 127.0.0.1:9443\ntcp-request inspect-delay 5s\ntcp-request content accept if {{ req.ssl_sni -i proxy.example.com }}\ntcp-request content reject if {{ req.ssl_hello_type 1 }}\nserver origin {API}:443"
    ));
    daemon::contract("direct", &granting(&["www.example.com"]));
    let _daemon = Daemon::start(&[]);
    let (bare, guarded) = (Place::unguarded(), Place::guarded("direct"));
    for (name, path, options) in LOADS {
        let rate = |place: &Place, host| wrk(place.command(&[]), host, path, options);
        compare(
            &format!("Direct: {name}"),
            "/s",
            15,
            &[
                ("unguarded", &|| rate(&bare, "www.example.com")),
                ("guarded", &|| rate(&guarded, "www.example.com")),
                ("HAProxy checking SNI", &|| rate(&bare, "proxy.example.com:9443")),
            ],
        );
    }
}

pub fn nginx(lab: &Lab) -> Background {
    write(format!("{WWW}/large"), vec![b'x'; 1 << 20]);
    lab.nginx("access_log off;")
}

/// It listens on port 9443 of proxy.example.com, with a thread for each core.
pub fn haproxy(section: &str) -> Background {
    write("/etc/hosts", "127.0.0.1 localhost proxy.example.com\n");
    let config = format!(
        "global\nmaxconn 4000\nlisten proxy\ntimeout connect 5s\ntimeout client 30s\ntimeout server 30s\n{section}\n"
    );
    listening(Command::new("haproxy").args(["-db", "-q", "-f"]).arg(write(format!("{DIR}/haproxy.cfg"), config)), 9443)
}

pub fn listening(command: &mut Command, port: u16) -> Background {
    let server = Background::start(command);
    lab::eventually("a peer to listen", || std::net::TcpStream::connect(("127.0.0.1", port)).ok());
    server
}

/// Successful requests a second.
pub fn wrk(mut prefix: Command, host: &str, path: &str, options: &[&str]) -> f64 {
    let output = lab::ran(prefix.args(["wrk", "-d1s"]).args(options).arg(format!("https://{host}/{path}"))).ok();
    assert!(
        !output.contains("Non-2xx") && (!output.contains("Socket errors") || output.contains("connect 0,")),
        "{output}"
    );
    number_after(&output, "Requests/sec:")
}

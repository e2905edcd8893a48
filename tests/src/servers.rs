//! Real servers in the world, in the place of the scripted ones.

use std::process::{Command, Stdio};

use crate::{
    Background, DIR, Lab,
    dns::ZONE,
    eventually,
    network::{API, DNS, in_world},
    sh, write,
};

pub const WWW: &str = "/srv/lab/www";

/// Starts `command` in the world, and waits until it listens.
pub fn start_in_world(command: &mut Command, address: &str, port: u16) -> Background {
    let server = in_world(|| Background::start(command.stdin(Stdio::null())));
    eventually(&format!("{command:?} to listen"), || in_world(|| std::net::TcpStream::connect((address, port)).ok()));
    server
}

impl Lab {
    /// Unbound with the lab's zone. `extra` is further lines of its `server:` section.
    pub fn unbound(&self, extra: &str) -> Background {
        self.runtime.block_on(self.dns.stop());
        let mut config = format!(
            "server:\ninterface: {DNS}\nusername: \"\"\nchroot: \"\"\npidfile: \"\"\naccess-control: 0.0.0.0/0 allow\nmodule-config: iterator\nuse-syslog: no\nlogfile: {DIR}/unbound.log\nlocal-zone: . static\n{extra}\n"
        );
        for (name, address) in
            ZONE.iter().flat_map(|(name, addresses)| addresses.iter().map(move |address| (name, address)))
        {
            // A redirect zone answers for every name below it. Other names of the zone then need zones of their own.
            let (name, kind) = name.strip_prefix("*.").map_or((*name, "static"), |parent| (parent, "redirect"));
            let zone = format!("local-zone: {name}. {kind}\n");
            config += if config.contains(&zone) { "" } else { &zone };
            config +=
                &format!("local-data: \"{name}. 60 {} {address}\"\n", if address.contains(':') { "AAAA" } else { "A" });
        }
        start_in_world(
            Command::new("unbound").arg("-d").arg("-c").arg(write(format!("{DIR}/unbound.conf"), config)),
            DNS,
            53,
        )
    }

    /// nginx on 443 and 80, serving `WWW`. `extra` is further lines of its `server` block.
    pub fn nginx(&self, extra: &str) -> Background {
        self.runtime.block_on(self.origin.stop());
        write(
            format!("{DIR}/server.pem"),
            self.pki
                .certificate(&["*.example.com", "neighbour.example.org", "other.example.net", "api.example.gov"])
                .pem()
                + &self.pki.key.serialize_pem(),
        );
        write(format!("{WWW}/index.html"), "hello from the lab\n");
        let config = format!(
            "daemon off; master_process off; user root; pid {DIR}/nginx.pid; error_log {DIR}/nginx-errors.log;
events {{ worker_connections 8192; }}
http {{
    types {{ text/html html; application/json json; }}
    log_format lab '$server_addr $host $request';
    keepalive_requests 100000000;
    server {{
        listen 80 backlog=4096; listen [::]:80; listen 443 ssl http2 backlog=4096; listen [::]:443 ssl http2;
        ssl_certificate {DIR}/server.pem; ssl_certificate_key {DIR}/server.pem; ssl_protocols TLSv1.2 TLSv1.3;
        root {WWW}; access_log {DIR}/nginx.log lab; client_max_body_size 0;
        {extra}
    }}
}}"
        );
        start_in_world(
            Command::new("nginx").args(["-e", "stderr", "-c"]).arg(write(format!("{DIR}/nginx.conf"), config)),
            API,
            443,
        )
    }

    /// A repository with one commit, which nginx serves at /repo.git.
    pub fn git_repository(&self) {
        sh(format!(
            "git init -q -b main {DIR}/source; cd {DIR}/source; echo content > file; git add file
git -c user.name=lab -c user.email=lab@example.com commit -qm first
git clone -q --bare . {WWW}/repo.git; git -C {WWW}/repo.git update-server-info"
        ))
        .ok();
    }
}

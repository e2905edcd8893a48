//! Docker and Podman, with the configuration that the manual gives.

use std::process::{Command, Stdio};

use lab::{
    BINARY, Background, Daemon, Lab, Probe, REPO, daemon::contract, eventually, grant, granting,
    network::add_namespace, probe, sh, write,
};
use serde_json::json;

use crate::PATH;

/// An image of little more than links, to which a container adds the host's /usr.
fn prepare() -> Daemon {
    contract("agent", &(granting(&["api.example.com"]) + &grant("other.example.net", "methods = \"GET\"")));
    sh("mkdir -p image/etc/ssl/certs; cp /etc/ssl/certs/ca-certificates.crt image/etc/ssl/certs; for dir in bin lib lib64; do ln -s usr/$dir image/$dir; done; tar cf image.tar -C image .").ok();
    Daemon::start(&[])
}

fn command(line: &str) -> Command {
    let mut command = Command::new("env");
    command.env("PATH", PATH).args(line.split_whitespace());
    command
}

fn assert_guarded(lab: &Lab, run: &str) {
    let mut probe = Probe::start(
        command(&format!("{run} --rm -i -v /usr:/usr:ro -v /srv/bin:/srv/bin:ro image")).args(probe::COMMAND),
    );
    lab.wire.clear();
    probe.expect(&[
        ("tcp(OTHER)", "EPERM"),
        ("resolve('neighbour.example.org')", "EAI_NONAME"),
        ("socket(AF_PACKET, SOCK_RAW)", "EPERM"),
    ]);
    lab.wire.assert_silent();
    probe.expect(&[("https('api.example.com'), request('https://other.example.net/'), request('https://other.example.net/', 'POST')", r#"[200,200,"method_blocked"]"#)]);
    probe.finish().ok();
    lab::log::await_record(json!({ "phase": "end" }));
    assert_eq!(lab.dns.asked(), ["api.example.com", "other.example.net"]);
}

#[test]
fn docker() {
    lab::test(|lab| {
        let _daemon = prepare();
        let runtime = json!({ "path": BINARY, "runtimeArgs": ["oci-runtime", "--agent", "agent", "--"] });
        write("daemon.json", json!({ "runtimes": { "guarded": runtime }, "storage-driver": "vfs", "data-root": "/srv/docker", "bridge": "none", "iptables": false }).to_string());
        let _engine =
            Background::start(command("dockerd --config-file daemon.json --log-level error").stdin(Stdio::null()));
        eventually("Docker", || (lab::ran(&mut command("docker import image.tar image")).status == 0).then_some(()));
        // A network of its own gives the container Docker's embedded resolver, and NAT.
        lab::ran(&mut command("docker network create --subnet 172.29.0.0/24 agents")).ok();
        sh("sysctl -qw net.ipv4.ip_forward=1; nft 'add table ip lab; add chain ip lab out { type nat hook postrouting priority 100; }; add rule ip lab out oifname eth0 masquerade'").ok();
        assert_guarded(lab, "docker run --runtime guarded --network agents");
    });
}

#[test]
fn podman() {
    lab::test(|lab| {
        let _daemon = prepare();
        add_namespace("container", 1);
        let hook = std::fs::read_to_string(format!("{REPO}/packaging/containers/agent-enforcer.json")).unwrap();
        write("hooks/agent-enforcer.json", hook.replace("/usr/bin/agent-enforcer", BINARY));
        sh("mount -t tmpfs tmpfs /dev/shm").ok();
        let podman = "podman --root /srv/podman --storage-driver vfs --cgroup-manager cgroupfs --events-backend none --runtime runc --hooks-dir /srv/lab/hooks";
        lab::ran(&mut command(&format!("{podman} import image.tar image"))).ok();
        assert_guarded(
            lab,
            &format!(
                "{podman} run --pull never --pids-limit 0 --cgroups no-conmon --ulimit nofile=1024 --ulimit nproc=1024 --annotation agent-enforcer.agent=agent --network ns:/run/netns/container"
            ),
        );
    });
}

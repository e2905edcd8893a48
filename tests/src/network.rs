//! Two network namespaces and a cable: the guarded host, and "the world", which holds every lab host.
//! The addresses look public, but no route leads anywhere else.

use std::{fs::File, os::fd::AsFd};

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::sh;

/// The guarded host's own addresses.
pub const HOST: &str = "93.184.215.1";
pub const HOST6: &str = "2606:2800:215::1";

/// Serves api.example.com and, as a CDN would, neighbour.example.org too.
pub const API: &str = "93.184.216.34";
pub const API6: &str = "2606:2800:220::34";
/// other.example.net.
pub const OTHER: &str = "93.184.216.35";
pub const OTHER6: &str = "2606:2800:220::35";
/// db.internal.example.
pub const PRIVATE: &str = "10.20.0.5";
pub const DNS: &str = "93.184.216.53";
/// A second name server, which no workload is told of.
pub const OTHER_DNS: &str = "93.184.216.54";

/// The world answers on every address of these.
pub const WORLD: [&str; 7] = [
    "93.184.216.0/24",
    "151.101.0.0/16",
    "10.20.0.0/16",
    "2606:2800:220::/48",
    "fd00:20::/32",
    "64:ff9b::5db8:d800/120",
    "2002:5db8:d800::/40",
];

/// TCP and UDP ports that echo.
pub const ECHO_PORTS: [u16; 3] = [7000, 7001, 7002];

pub(crate) fn build() {
    assert_sealed("", &["lo"]);
    let gateway = |prefix: &str| if prefix.contains(':') { "2606:2800:215::2" } else { "93.184.215.2" };
    let routes: String = WORLD.iter().map(|prefix| format!("route add {prefix} via {}\n", gateway(prefix))).collect();
    let locals: String = WORLD.iter().map(|prefix| format!("route add local {prefix} dev lo\n")).collect();
    sh(format!(
        "ip -batch - <<END
netns add world
link add eth0 address 02:00:00:00:00:01 type veth peer name eth0 address 02:00:00:00:00:02 netns world
link set eth0 addrgenmode none
link set lo up
link set eth0 up
address add {HOST}/24 dev eth0
address add {HOST6}/64 dev eth0 nodad
neighbour add 93.184.215.2 lladdr 02:00:00:00:00:02 dev eth0
neighbour add 2606:2800:215::2 lladdr 02:00:00:00:00:02 dev eth0
{routes}END
ip -netns world -batch - <<END
link set lo up
link set eth0 up
address add 93.184.215.2/24 dev eth0
address add 2606:2800:215::2/64 dev eth0 nodad
address add {API6}/128 dev lo nodad
address add {OTHER6}/128 dev lo nodad
neighbour add {HOST} lladdr 02:00:00:00:00:01 dev eth0
neighbour add {HOST6} lladdr 02:00:00:00:00:01 dev eth0
{locals}END"
    ))
    .ok();
    assert_sealed("the host", &["eth0", "lo"]);
    in_world(|| assert_sealed("the world", &["eth0", "lo"]));
    // Any user may ping.
    std::fs::write("/proc/sys/net/ipv4/ping_group_range", "0 2147483647").unwrap();
}

/// Nothing is dialled before this has passed.
fn assert_sealed(name: &str, links: &[&str]) {
    let read = |file| std::fs::read_to_string(format!("/proc/thread-self/net/{file}")).unwrap();
    let devices = read("dev");
    // The kernel puts its tunnel devices, down and unconfigured, in every namespace.
    let is_real = |link: &&str| {
        !["tunl0", "sit0", "gre0", "gretap0", "erspan0", "ip6tnl0", "ip6gre0", "ip_vti0", "ip6_vti0"].contains(link)
    };
    let mut found: Vec<_> =
        devices.lines().filter_map(|line| Some(line.split_once(':')?.0.trim())).filter(is_real).collect();
    found.sort_unstable();
    assert_eq!(found, links, "{name} is not sealed");
    assert!(
        !read("route").lines().any(|route| route.split('\t').nth(7) == Some("00000000")),
        "{name} has a default route"
    );
    assert!(
        !read("ipv6_route").lines().any(|route| route.split(' ').nth(1) == Some("00") && !route.ends_with(" lo")),
        "{name} has a default route"
    );
}

/// Runs `work` in the world's namespace. A socket made there stays there.
pub fn in_world<T>(work: impl FnOnce() -> T) -> T {
    in_namespace("world", work)
}

pub fn in_namespace<T>(name: &str, work: impl FnOnce() -> T) -> T {
    let home = File::open("/proc/thread-self/ns/net").unwrap();
    move_into_link_name_space(
        File::open(format!("/run/netns/{name}")).unwrap().as_fd(),
        Some(LinkNameSpaceType::Network),
    )
    .unwrap();
    let result = work();
    move_into_link_name_space(home.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
    result
}

/// Connects a further namespace to the world, as a container engine would. Returns its address.
pub fn add_namespace(name: &str, number: u8) -> String {
    let (inner, outer) = (format!("172.30.{number}.2"), format!("172.30.{number}.1"));
    let routes: String = WORLD
        .iter()
        .filter(|prefix| !prefix.contains(':'))
        .map(|prefix| format!("route add {prefix} via {outer}\n"))
        .collect();
    sh(format!(
        "ip netns add {name}
ip -netns world -batch - <<END
link add to{number} type veth peer name eth0 netns {name}
address add {outer}/24 dev to{number}
link set to{number} up
END
ip -netns {name} -batch - <<END
link set eth0 addrgenmode none
link set lo up
link set eth0 up
address add {inner}/24 dev eth0
{routes}END"
    ))
    .ok();
    inner
}

//! Granted names that must not get blocked, and clients that a resolver must not upset.

use std::time::Duration;

use hickory_proto::{
    op::ResponseCode,
    rr::{RData, Record, rdata},
};
use lab::{dns::record, eventually, grant, granting, network::*, write};
use serde_json::json;

#[test]
fn a_client_may_keep_an_answer_long_past_its_ttl() {
    lab::test(|lab| {
        lab.dns.set("short.example.com", &[OTHER], 1);
        let mut probe = lab.guard(&granting(&["tcp://short.example.com:7000"]), &[]);
        probe.expect(&[("resolve('short.example.com')", &json!([OTHER]).to_string())]);
        lab.dns.set("short.example.com", &[API], 1);
        std::thread::sleep(Duration::from_secs(30));
        probe.expect(&[
            ("tcp(OTHER)", "ok"),
            ("tcp(API)", "EPERM"),
            ("tcp('short.example.com')", "ok"),
            ("tcp(OTHER)", "ok"),
        ]);
    });
}

#[test]
fn a_rotating_pool_adds_up_and_a_full_map_says_so() {
    lab::test(|lab| {
        let mut pool = (0..).map(|number: u32| format!("151.101.{}.{}", number / 250, number % 250 + 1));
        lab.dns.script(move |response| {
            response.answers =
                pool.by_ref().take(8).map(|address| record(&response.queries[0].name, 0, &address)).collect();
            Some(Duration::ZERO)
        });
        let mut probe = lab.guard(&granting(&["tcp://pool.example.com:7000"]), &["--max-pins", "2000"]);
        probe.expect(&[
            (
                "seen = {address for _ in range(250) for address in resolve('pool.example.com', AF_INET)}\nlen(seen)",
                "2000",
            ),
            ("{tcp(address) for address in sorted(seen)[::7]}", "{'ok'}"),
            ("dig('pool.example.com')", "SERVFAIL 0"),
            ("tcp(min(seen))", "ok"),
        ]);
        probe.finish();
        let log = lab.log();
        assert!(
            log.find(json!({ "event": "dns", "verdict": "deny", "reason": "budget_exceeded" }))["detail"]
                .as_str()
                .unwrap()
                .contains("2000 pins")
        );
    });
}

#[test]
fn a_thousand_clients_resolve_new_names_and_connect_at_once() {
    lab::test(|lab| {
        (0..1000).for_each(|number| {
            lab.dns.set(
                &format!("n{number}.example.com"),
                &[format!("151.101.{}.{}", number / 250, number % 250 + 1)],
                60,
            )
        });
        let mut probe = lab.guard(&granting(&["tcp://*.example.com:7000"]), &[]);
        // Each connects the moment that its answer arrives. Emulation can outlast the resolver's
        // deadline for upstream, and there a client asks again, as libc would.
        let crowd = "
import resource, select
resource.setrlimit(resource.RLIMIT_NOFILE, (4096, 4096))
waiting, streams, poller = {}, [], select.epoll()
def ask(name):
    sock = connect(DNS, 53, SOCK_DGRAM)
    sock.send(question(name))
    waiting[sock.fileno()] = sock, name
    poller.register(sock, select.EPOLLIN)
def arrive(sock, name):
    with sock: reply = sock.recv(512)
    if SLOWNESS > 1 and verdict(reply) == 'SERVFAIL 0': return ask(name)
    assert verdict(reply) == 'NOERROR 1', verdict(reply)
    streams.append(connect(inet_ntoa(reply[-4:]), 7000))
for number in range(1000): ask(f'n{number}.example.com')
while waiting:
    for number, _ in poller.poll(10): arrive(*waiting.pop(number))
sum(echo(stream) == 'ok' for stream in streams)";
        assert_eq!(probe.ask(crowd), 1000);
        probe.finish().ok();
        lab.log().assert_clean();
    });
}

#[test]
fn only_the_chains_addresses_are_pinned_and_a_bad_answer_is_rejected_whole() {
    lab::test(|lab| {
        let zone: [(&str, &[&str]); 6] = [
            ("www.example.com", &["edge.cdn.example"]),
            ("edge.cdn.example", &["pop.cdn.example"]),
            ("pop.cdn.example", &[OTHER]),
            ("mixed.example.com", &["151.101.0.1", PRIVATE]),
            ("cloaked.example.com", &["tracker.example.org"]),
            ("tracker.example.org", &["151.101.0.2"]),
        ];
        zone.into_iter().for_each(|(name, data)| lab.dns.set(name, data, 60));
        for (name, address) in
            [("own", HOST), ("mapped", "::ffff:10.20.0.5"), ("nat64", "64:ff9b::a14:5"), ("loop", "127.0.0.1")]
        {
            lab.dns.set(&format!("{name}.example.com"), &[address], 60);
        }
        // A lying upstream slips in records that nobody asked for.
        lab.dns.script(|response| {
            let stray = record(&"stray.example.com.".parse().unwrap(), 60, "151.101.0.3");
            response.additionals.push(stray.clone());
            response.answers.push(stray);
            Some(Duration::ZERO)
        });
        let contract = format!("deny = [\"tracker.example.org\"]\n{}", granting(&["tcp://*.example.com:7000"]))
            + &grant("tcp://db.internal.example:7001", "private = [\"10.20.0.0/16\"]");
        let mut probe = lab.guard(&contract, &[]);
        probe.expect(&[
            ("dig('www.example.com')", "NOERROR 3"),
            ("resolve('edge.cdn.example')", "EAI_NONAME"),
            (
                "[dig(name + '.example.com') for name in ('mixed', 'cloaked', 'own', 'loop')]",
                &json!(vec!["NXDOMAIN 0"; 4]).to_string(),
            ),
            (
                "[dig(name + '.example.com', 28) for name in ('mapped', 'nat64')]",
                &json!(vec!["NXDOMAIN 0"; 2]).to_string(),
            ),
            ("[attempt(lambda: tcp(f'151.101.0.{last}')) for last in (1, 2, 3)]", &json!(vec!["EPERM"; 3]).to_string()),
            ("tcp(OTHER, 7001)", "EPERM"),
            ("tcp(PRIVATE, 7000)", "EPERM"),
        ]);
        lab.wire.assert_silent();
        probe.expect(&[
            ("tcp(OTHER)", "ok"),
            ("tcp('db.internal.example', 7001)", "ok"),
            ("tcp(PRIVATE, 7000)", "EPERM"),
        ]);
        probe.finish();
        lab.log().find(json!({ "event": "dns", "host": "mixed.example.com", "address": PRIVATE, "reason": "private_address", "process": "python3" }));
        lab.log().find(json!({ "event": "dns", "host": "cloaked.example.com", "reason": "denylist_match", "rule": "tracker.example.org" }));
    });
}

#[test]
fn enforcement_starts_without_upstream_and_follows_resolv_conf_and_hosts() {
    lab::test(|lab| {
        // A lab host with no name server on it.
        write("/etc/resolv.conf", format!("nameserver {OTHER}\n"));
        write(
            "/etc/hosts",
            "151.101.7.7 Listed.Example.com # pinned\n151.101.7.8 ungranted.example.org\n10.20.0.9 inner.example.com\n",
        );
        let mut probe = lab.guard(&granting(&["tcp://*.example.com:7000"]), &[]);
        probe.expect(&[
            ("dig('api.example.com')", "SERVFAIL 0"),
            ("tcp(API)", "EPERM"),
            ("tcp('ungranted.example.org')", "EPERM"),
            ("tcp('inner.example.com')", "EPERM"),
        ]);
        assert!(
            lab.wire.take().iter().all(|packet| (packet.to.to_string(), packet.port) == (OTHER.into(), 53)),
            "no other resolver is tried"
        );
        probe.expect(&[("tcp('listed.example.com')", "ok")]);

        write("/etc/resolv.conf", format!("nameserver {OTHER}\nnameserver {DNS}\n"));
        write("/etc/hosts", "151.101.7.9 listed.example.com\n");
        eventually("the new name server", || (probe.ask("tcp('api.example.com')") == "ok").then_some(()));
        eventually("the new hosts file", || (probe.ask("tcp('listed.example.com')") == "ok").then_some(()));
        probe.expect(&[("tcp('151.101.7.7')", "EPERM")]);
    });
}

#[test]
fn answers_are_what_every_client_expects() {
    lab::test(|lab| {
        lab.dns.set("big.example.com", &(1..=200).map(|last| format!("151.101.1.{last}")).collect::<Vec<_>>(), 60);
        lab.dns.set("medium.example.com", &(1..=50).map(|last| format!("151.101.2.{last}")).collect::<Vec<_>>(), 60);
        lab.dns.script(|response| {
            let query = response.queries[0].clone();
            match query.name.to_ascii().split('.').next().unwrap() {
                "refused" => response.metadata.response_code = ResponseCode::Refused,
                "silent" => return None,
                "text" => {
                    response.answers = vec![Record::from_rdata(
                        query.name,
                        60,
                        RData::TXT(rdata::TXT::try_new([&b"v=1"[..]].into_iter()).unwrap()),
                    )]
                }
                _ => {}
            }
            Some(Duration::ZERO)
        });
        let mut probe = lab.guard(&granting(&["tcp://*.example.com:7000"]), &[]);
        probe.expect(&[
            ("dig('other.example.net')", "NXDOMAIN 0"),
            ("dig('v4only.example.com', 28)", "NOERROR 0"),
            ("dig('text.example.com', 16)", "NOERROR 1"),
            ("dig('refused.example.com')", "SERVFAIL 0"),
            ("dig('silent.example.com')", "SERVFAIL 0"),
            ("dig('medium.example.com')", "truncated"),
            ("dig('medium.example.com', edns=1232)", "NOERROR 50"),
            ("dig('big.example.com', edns=1232)", "truncated"),
            ("dig('big.example.com', over_tcp=True)", "NOERROR 200"),
            ("len(resolve('big.example.com', AF_INET)), tcp('151.101.1.200')", r#"[200,"ok"]"#),
            // The reply comes from whichever server was asked, and keeps the question's letter case.
            ("[dig('api.example.com', server=server) for server in (OTHER_DNS, API6, '::ffff:' + OTHER, '127.0.0.11')]", &json!(vec!["NOERROR 1"; 4]).to_string()),
            ("s = connect(OTHER_DNS, 53, SOCK_DGRAM)\ns.send(question('aPi.ExAmPlE.cOm'))\nb'aPi' in s.recv(512), s.getpeername()", &json!([true, [OTHER_DNS, 53]]).to_string()),
            ("connect(API6, 53).getpeername()[:2], connect('::ffff:' + OTHER, 53).getpeername()[0]", &json!([[API6, 53], format!("::ffff:{OTHER}")]).to_string()),
            ("s.send(b'\\0\\7' + b'\\1' * 20)\nverdict(s.recv(512))", "FORMERR 0"),
            // EDNS version 1 gets BADVERS, whose high bits stand in the OPT record.
            ("s.send(question('api.example.com', edns=512)[:-5] + b'\\1\\0\\0\\0\\0')\nreply = s.recv(512)\nverdict(reply), reply[-6]", r#"["NOERROR 0",1]"#),
            ("tcp('::ffff:' + API)", "ok"),
        ]);
        let pipelined = "s = connect(DNS, 53)\ns.setblocking(True)
s.sendall(b''.join(struct.pack('!H', len(q)) + q for q in (question(name, number=n) for n, name in enumerate(['silent.example.com', 'a.example.com', 'b.example.org']))))
sorted((reply[1], verdict(reply)) for reply in (framed(s), framed(s)))";
        assert_eq!(probe.ask(pipelined), json!([[1, "NOERROR 1"], [2, "NXDOMAIN 0"]]));
        assert!(lab.dns.asked().iter().all(|name| name.ends_with(".example.com") && *name == name.to_lowercase()));
    });
}

#[test]
fn search_lists_reverse_lookups_and_address_sorting_are_no_denials() {
    lab::test(|lab| {
        write(
            "/etc/resolv.conf",
            format!(
                "nameserver {DNS}\nsearch ns.svc.cluster.local svc.cluster.local internal.example\noptions ndots:5\n"
            ),
        );
        let contract =
            granting(&["api.example.com"]) + &grant("tcp://db.internal.example:7000", "private = \"10.20.0.0/16\"");
        let mut probe = lab.guard(&contract, &["--fail-on-denial"]);
        probe.expect(&[
            ("https('api.example.com')", "200"),
            ("len(resolve('api.example.com'))", "2"),
            ("tcp('db')", "ok"),
            ("getnameinfo((API, 0), 0)[0]", API),
            ("attempt(lambda: resolve(gethostname()))", "EAI_NONAME"),
            ("connect(OTHER, 9, SOCK_DGRAM).getsockname()[0]", HOST),
        ]);
        probe.finish().ok();
        lab.log().assert_clean();
        assert_eq!(lab.dns.asked(), ["api.example.com", "db.internal.example"]);
    });
}

#[test]
fn a_workload_cannot_pose_as_an_upstream_on_another_port() {
    lab::test(|lab| {
        write("/etc/resolv.conf", "");
        lab.runtime.block_on(async { lab.dns.listen(([127, 0, 0, 1], 5353).into()) });
        let mut probe = lab.guard(&granting(&["tcp://*.example.com:7000"]), &["--resolver", "127.0.0.1:5353"]);
        probe.expect(&[("tcp('api.example.com')", "ok")]);
        lab.runtime.block_on(lab.dns.stop());
        probe.expect(&[
            ("serve(port=5353, kind=SOCK_DGRAM)", "EPERM"),
            ("serve('::', 5353)", "EPERM"),
            ("serve(port=5354, kind=SOCK_DGRAM)", "5354"),
            ("dig('new.example.com')", "SERVFAIL 0"),
        ]);
    });
}

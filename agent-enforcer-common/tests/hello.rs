//! The ClientHello reader against rustls.

use std::sync::Arc;

use agent_enforcer_common::hello::{Reader, Status};
use bytemuck::Zeroable;
use proptest::{collection::vec, prelude::*, sample::Index, test_runner::RngSeed};
use rustls::{ClientConfig, ClientConnection, RootCertStore, server::Acceptor};

const NAME: &str = "([a-zA-Z][a-zA-Z0-9]{0,30}\\.){1,6}[a-z]{2,8}";

/// With a post-quantum key share, as rustls sends by default.
fn hello(name: &str, sends_name: bool) -> Vec<u8> {
    let mut config = ClientConfig::builder_with_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()))
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(RootCertStore::empty())
        .with_no_client_auth();
    config.enable_sni = sends_name;
    let mut bytes = Vec::new();
    ClientConnection::new(Arc::new(config), name.to_owned().try_into().unwrap())
        .unwrap()
        .write_tls(&mut bytes)
        .unwrap();
    bytes
}

fn pieces<'a>(bytes: &'a [u8], cuts: &[Index]) -> Vec<&'a [u8]> {
    let mut cuts: Vec<_> = cuts.iter().map(|cut| cut.index(bytes.len())).chain([0, bytes.len()]).collect();
    cuts.sort_unstable();
    cuts.dedup();
    cuts.windows(2).map(|pair| &bytes[pair[0]..pair[1]]).collect()
}

fn in_records(hello: &[u8], cuts: &[Index]) -> Vec<u8> {
    pieces(&hello[5..], cuts)
        .into_iter()
        .flat_map(|part| [&hello[..3], &(part.len() as u16).to_be_bytes(), part].concat())
        .collect()
}

fn read(segments: &[&[u8]]) -> (Status, Option<Vec<u8>>) {
    let mut reader = Reader::zeroed();
    segments.iter().for_each(|segment| _ = reader.read(segment));
    (reader.status(), reader.name().map(|name| name.name().into()))
}

/// `None` if rustls takes the bytes for no whole hello.
fn server_reads(mut bytes: &[u8]) -> Option<Option<Vec<u8>>> {
    let mut acceptor = Acceptor::default();
    while !bytes.is_empty() {
        acceptor.read_tls(&mut bytes).ok()?;
    }
    Some(acceptor.accept().ok()??.client_hello().server_name().map(|name| name.trim_end_matches('.').into()))
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn finds_the_name_however_the_hello_is_split(name in NAME, records in vec(any::<Index>(), 0..6), segments in vec(any::<Index>(), 0..40)) {
        let stream = in_records(&hello(&name, true), &records);
        let wanted = Some(name.to_lowercase().into_bytes());
        prop_assert_eq!(server_reads(&stream), Some(wanted.clone()));
        prop_assert_eq!(read(&pieces(&stream, &segments)), (Status::Reading, wanted.clone()));
        prop_assert_eq!(read(&[&stream, b"\x14\x03\x03\0\x01\x01", b"\x17\x03\x03\0\x01x"]), (Status::Done, wanted));
    }

    #[test]
    fn never_passes_a_hello_under_another_name_than_the_server_reads(name in NAME, damage in vec((any::<Index>(), any::<u8>()), 1..4)) {
        let mut stream = hello(&name, true);
        let name_at = stream.windows(name.len()).position(|window| window.eq_ignore_ascii_case(name.as_bytes())).unwrap();
        for (at, byte) in damage {
            let at = if byte % 2 == 0 { at.index(120) } else { name_at - 9 + at.index(9 + name.len()) };
            stream[at] = byte / 2;
        }
        if let ((Status::Reading | Status::Done, ours), Some(Some(theirs))) = (read(&[&stream]), server_reads(&stream)) {
            prop_assert_eq!(ours, Some(theirs));
        }
    }

    #[test]
    fn a_retried_hello_must_keep_its_name(first in NAME, second in NAME, records in vec(any::<Index>(), 0..4)) {
        let retried = |name| read(&[&hello(&first, true), b"\x14\x03\x03\0\x01\x01", &in_records(&hello(name, true), &records)]).0;
        prop_assert_eq!(retried(&first), Status::Done);
        prop_assert_eq!(retried(&second), Status::TwoNames);
    }
}

#[test]
fn refuses_what_has_no_name_or_is_not_tls() {
    assert_eq!(read(&[&hello("example.com", false)]), (Status::NoName, None));
    for stream in
        [&b"GET / HTTP/1.1\r\n"[..], b"SSH-2.0-x\r\n", b"\x17\x03\x03\0\x01x", b"\x16\x03\x01\0\x04\x02\0\0\0"]
    {
        assert_eq!(read(&[stream]), (Status::NotTls, None));
    }
}

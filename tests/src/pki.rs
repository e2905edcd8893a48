//! The lab's certificate authority, which its guarded host trusts.

use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair, KeyUsagePurpose};
use rustls::{
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};

use crate::network::{API, OTHER, PRIVATE};

pub struct Pki {
    pub pem: String,
    issuer: Issuer<'static, KeyPair>,
    pub key: KeyPair,
}

impl std::fmt::Debug for Pki {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Pki")
    }
}

impl Pki {
    pub(crate) fn new() -> Self {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, "lab authority");
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let key = KeyPair::generate().unwrap();
        Self {
            pem: params.self_signed(&key).unwrap().pem(),
            issuer: Issuer::new(params, key),
            key: KeyPair::generate().unwrap(),
        }
    }

    /// untrusted.example.com gets one that signs itself.
    pub fn certificate(&self, names: &[&str]) -> rcgen::Certificate {
        let mut params = CertificateParams::new(names.iter().map(ToString::to_string).collect::<Vec<_>>()).unwrap();
        params.serial_number = Some(fastrand::u64(1..).into());
        params.use_authority_key_identifier_extension = true;
        if names == ["untrusted.example.com"] {
            params.self_signed(&self.key)
        } else {
            params.signed_by(&self.key, &self.issuer)
        }
        .unwrap()
    }
}

/// Like a CDN, it has a certificate for whatever name is asked for.
impl ResolvesServerCert for Pki {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let certificate = hello
            .server_name()
            .map_or_else(|| self.certificate(&[API, OTHER, PRIVATE]), |name| self.certificate(&[name]));
        let key = rustls::pki_types::PrivatePkcs8KeyDer::from(self.key.serialize_der());
        Some(Arc::new(
            CertifiedKey::from_der(
                vec![certificate.into()],
                key.into(),
                &rustls::crypto::aws_lc_rs::default_provider(),
            )
            .unwrap(),
        ))
    }
}

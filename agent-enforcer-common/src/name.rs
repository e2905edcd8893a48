use core::hash::Hasher;

use bytemuck::{Pod, Zeroable};
use siphasher::sip::SipHasher13;

/// A host name in canonical form, padded with zeros.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct NameBuf(pub [u64; 32]);

impl NameBuf {
    pub const CAPACITY: usize = 255;

    /// Bytes past the capacity are dropped; no DNS name is that long.
    pub fn new(name: &str) -> Self {
        let mut buf = Self::zeroed();
        let len = name.len().min(Self::CAPACITY);
        buf.bytes_mut()[..len].copy_from_slice(&name.as_bytes()[..len]);
        buf
    }

    /// The name without its padding.
    pub fn name(&self) -> &[u8] {
        let bytes = bytemuck::bytes_of(self);
        bytes.split(|&byte| byte == 0).next().unwrap_or_default()
    }

    #[inline(always)]
    pub(crate) fn bytes_mut(&mut self) -> &mut [u8; 256] {
        bytemuck::cast_mut(&mut self.0)
    }
}

/// Stands for a name in the maps.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
pub struct NameId(pub u64);

impl NameId {
    /// No name: a literal address, or the pin that sums up all of an address's names.
    pub const NONE: Self = Self(0);
    /// One of several names that share an address; the ClientHello will tell which.
    pub const SEVERAL: Self = Self(1);
}

/// A guard's secret for making `NameId`s, so that a workload cannot search for two names with one id.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct NameKey(pub [u64; 2]);

impl NameKey {
    #[inline(always)]
    pub fn id(&self, name: &NameBuf) -> NameId {
        let mut hasher = SipHasher13::new_with_keys(self.0[0], self.0[1]);
        for word in &name.0 {
            hasher.write_u64(*word);
        }
        NameId(hasher.finish() | 2)
    }
}

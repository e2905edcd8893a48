//! The BPF security module: whether it is active, and by which numbers the kernel knows its hooks.

use std::io::{self, Read};

use rustix::{
    fs::{Mode, OFlags},
    mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen},
};

/// Programs attach even where it is not active, and then never run.
pub fn has_lsm() -> bool {
    let active = || -> io::Result<String> {
        // A mount of our own, which works wherever securityfs is or is not mounted.
        let context = fsopen("securityfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
        fsconfig_create(&context)?;
        let mount = fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?;
        let mut list = String::new();
        std::fs::File::from(rustix::fs::openat(mount, "lsm", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?)
            .read_to_string(&mut list)?;
        Ok(list)
    };
    std::fs::read_to_string("/sys/kernel/security/lsm")
        .or_else(|_| active())
        .is_ok_and(|list| list.trim().split(',').any(|name| name == "bpf"))
}

/// Each security hook with the id of its function among the kernel's types.
pub(super) struct Targets(Vec<(Vec<u8>, u32)>);

impl Targets {
    pub fn find() -> Option<Self> {
        has_lsm().then(|| Self::read(&std::fs::read("/sys/kernel/btf/vmlinux").ok()?))?
    }

    pub fn id_of(&self, hook: &str) -> Option<u32> {
        self.0.iter().find(|(name, _)| name == hook.as_bytes()).map(|&(_, id)| id)
    }

    /// Steps over the types without building them, in a tenth of a parser's time. See the kernel's
    /// Documentation/bpf/btf.rst.
    fn read(btf: &[u8]) -> Option<Self> {
        const FUNCTION: u32 = 12;
        let word = |at: usize| Some(u32::from_ne_bytes(*btf.get(at..)?.first_chunk()?));
        let [header, types_at, types_len, names_at] = [4, 8, 12, 16].map(|at| word(at).map(|word| word as usize));
        let (mut at, names) = (header? + types_at?, btf.get(header? + names_at?..)?);
        let (end, mut id, mut found) = (at + types_len?, 0, Vec::new());
        while at < end {
            let (name, info) = (word(at)?, word(at + 4)?);
            let (kind, members) = (info >> 24 & 0x1f, info as usize & 0xffff);
            id += 1;
            if kind == FUNCTION
                && let Some(hook) = names.get(name as usize..)?.strip_prefix(b"bpf_lsm_")
            {
                found.push((hook.split(|&byte| byte == 0).next()?.to_vec(), id));
            }
            at += 12
                + match kind {
                    2 | 7..=12 | 16 | 18 => 0,
                    1 | 14 | 17 => 4,
                    3 => 12,
                    6 | 13 => 8 * members,
                    4 | 5 | 15 | 19 => 12 * members,
                    _ => return None,
                };
        }
        Some(Self(found))
    }
}

#[cfg(test)]
mod tests {
    use aya_obj::btf::{Btf, BtfKind, BtfType, Func, FuncLinkage};

    use super::*;

    #[test]
    fn finds_the_id_that_a_whole_parser_does() {
        let mut btf = aya_obj::Object::parse(super::super::load::OBJECT).unwrap().btf.unwrap();
        let name = btf.add_string("bpf_lsm_socket_create");
        btf.add_type(BtfType::Func(Func::new(name, 1, FuncLinkage::Global)));
        let bytes = btf.to_bytes();
        let parsed = Btf::parse(&bytes, Default::default()).unwrap();
        let targets = Targets::read(&bytes).unwrap();
        assert_eq!(
            targets.id_of("socket_create"),
            parsed.id_by_type_name_kind("bpf_lsm_socket_create", BtfKind::Func).ok()
        );
        assert!(targets.id_of("socket_create") > Some(100) && targets.id_of("socket").is_none());
    }
}

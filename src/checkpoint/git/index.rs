//! Hashes what a git index stages, to tell a real change from a refresh by `git status`.
//!
//! See <https://git-scm.com/docs/index-format>.

use crate::checkpoint::store::Digest;

/// The hash of each entry's mode, object id, flags and path, without its stat data. `None` if `index`
/// is malformed, or is split or sparse.
pub(crate) fn staged(index: &[u8]) -> Option<Digest> {
    // The file does not say whether its object ids are SHA-1 or SHA-256.
    [20, 32].into_iter().find_map(|id_len| staged_with(index, id_len))
}

fn staged_with(mut rest: &[u8], id_len: usize) -> Option<Digest> {
    const EXTENDED: u8 = 0x40;
    let number = |rest: &mut &[u8]| Some(u32::from_be_bytes(rest.split_off(..4)?.try_into().ok()?));
    (rest.split_off(..4)? == b"DIRC").then_some(())?;
    let (version, count, mut hasher) =
        (number(&mut rest)?, number(&mut rest)?, blake3::Hasher::new());
    for _ in 0..count {
        let start = rest.len();
        let (stat, id_and_flags) = rest.split_off(..40 + id_len + 2)?.split_at(40);
        hasher.update(&stat[24..28]).update(id_and_flags);
        if id_and_flags[id_len] & EXTENDED != 0 {
            hasher.update(rest.split_off(..2)?);
        }
        if version == 4 {
            // A varint says how much of the previous path to drop.
            hasher.update(rest.split_off(..=rest.iter().position(|byte| byte & 0x80 == 0)?)?);
        }
        hasher.update(rest.split_off(..=rest.iter().position(|&byte| byte == 0)?)?);
        if version < 4 {
            let len = start - rest.len();
            rest.split_off(..len.next_multiple_of(8) - len)?;
        }
    }
    while rest.len() > id_len {
        // An extension whose name starts in upper case is only a cache.
        rest.split_off(..4)?[0].is_ascii_uppercase().then_some(())?;
        let len = number(&mut rest)? as usize;
        rest.split_off(..len)?;
    }
    (rest.len() == id_len).then(|| hasher.finalize().into())
}

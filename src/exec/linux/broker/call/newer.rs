//! The newer calls, most of which take their arguments in an extensible structure: `openat2`,
//! `setxattrat`, `removexattrat` and `file_setattr`.

use std::ffi::c_long;

use rustix::fs::{OFlags, ResolveFlags, XattrFlags};
use rustix::io::{Errno, Result};

use super::{Action, Argument, Decoder, follow_of};
use crate::exec::linux::landlock::Abi;
use crate::vfs::{InodeChange, InodeFlags, Intent, OpenLimits, WalkLimits, path};

pub(super) const SYS_SETXATTRAT: c_long = 463;
pub(super) const SYS_REMOVEXATTRAT: c_long = 466;
pub(super) const SYS_FILE_SETATTR: c_long = InodeFlags::SYS_FILE_SETATTR;

impl Decoder<'_> {
    /// Reads a structure of `N` words as the kernel's `copy_struct_from_user` does: any further
    /// bytes must be zero.
    fn extensible<const N: usize>(&self, address: u64, size: u64) -> Result<[u64; N]> {
        if size > 4096 {
            return Err(Errno::TOOBIG);
        }
        let mut bytes = vec![0; size as usize];
        if bytes.len() < N * 8 {
            return Err(Errno::INVAL);
        }
        self.0.read(address, &mut bytes)?;
        let (known, rest) = bytes.split_at(N * 8);
        if rest.iter().any(|&byte| byte != 0) {
            return Err(Errno::TOOBIG);
        }
        Ok(std::array::from_fn(|index| u64::from_ne_bytes(known.as_chunks().0[index])))
    }

    /// Decodes `openat2`, or returns `None` to leave the call to the kernel.
    ///
    /// The seccomp filter sends `openat2` to the broker only if no rule restricts reading and
    /// Landlock refuses every change. Leaving the call to the kernel is therefore safe, even if
    /// another thread rewrites the arguments.
    pub(super) fn openat2(
        &self,
        [dir, path, how, size]: [u64; 4],
    ) -> Result<Option<(Action, Argument)>> {
        const OPENAT2_REGULAR: u64 = 1 << 32;
        // Before Linux 6.2, Landlock allows an `O_RDONLY | O_TRUNC` open to truncate a file, so
        // leaving the call to the kernel is unsafe. `ENOSYS` makes programs fall back to `openat`.
        if !Abi::detect().is_ok_and(Abi::governs_truncation) {
            return Err(Errno::NOSYS);
        }
        let [raw_flags, mode, resolve] = self.extensible(how, size)?;
        let (flags, resolve) =
            (OFlags::from_bits_retain(raw_flags as u32), ResolveFlags::from_bits_retain(resolve));
        let creates = flags.contains(OFlags::CREATE) || flags.contains(OFlags::TMPFILE);
        // Leave an `O_PATH` open to the kernel, because `SECCOMP_IOCTL_NOTIF_ADDFD` cannot pass an
        // `O_PATH` descriptor to the command. Also leave it a read-only open with `RESOLVE_*`
        // flags, which needs no check because no rule restricts reading.
        let only_reads = !creates && Intent::of_open(flags) == Intent::Read;
        if flags.contains(OFlags::PATH) || (only_reads && !resolve.is_empty()) {
            return Ok(None);
        }
        // Have the kernel validate the flags, by calling `openat2` with an empty path. That call
        // fails with `ENOENT` if the flags are valid.
        check_open_how([raw_flags, mode, resolve.bits()])?;
        if resolve.contains(ResolveFlags::CACHED) {
            return Err(Errno::AGAIN);
        }
        let walk = WalkLimits {
            beneath: resolve.contains(ResolveFlags::BENEATH),
            in_root: resolve.contains(ResolveFlags::IN_ROOT),
            no_symlinks: resolve.contains(ResolveFlags::NO_SYMLINKS),
            no_xdev: resolve.contains(ResolveFlags::NO_XDEV),
        };
        let mut text = &*self.text(path)?;
        while let (first @ (b"" | b"." | b".."), rest) = path::split_first(text)
            && (walk.beneath || walk.in_root)
            && text != b"."
        {
            if walk.beneath && first != b"." {
                return Err(Errno::XDEV);
            }
            text = if rest.is_empty() { b"." } else { rest };
        }
        let limits = OpenLimits {
            walk,
            no_magic_links: !resolve.is_empty(),
            only_regular: raw_flags & OPENAT2_REGULAR != 0,
        };
        let argument =
            Argument::Path { dir: dir as i32, path: text.to_vec(), follow: follow_of(flags) };
        Ok(Some((Action::Open { flags, mode: mode as u32, limits }, argument)))
    }

    pub(super) fn newer_change(
        &self,
        call: c_long,
        [dir, path, c, d, e, f]: [u64; 6],
    ) -> Result<(InodeChange, Argument)> {
        let target = |flags: u64| match path {
            0 if flags & libc::AT_EMPTY_PATH as u64 != 0 => Ok(Argument::Descriptor(dir as i32)),
            _ => self.path_with(dir, path, flags),
        };
        let (change, flags) = match call {
            SYS_SETXATTRAT => {
                let [address, size_and_flags] = self.extensible(e, f)?;
                let value = self.xattr_value(address, size_and_flags & u64::from(u32::MAX))?;
                let flags = XattrFlags::from_bits_retain((size_and_flags >> 32) as u32);
                (InodeChange::SetXattr { name: self.0.read_xattr_name(d)?, value, flags }, c)
            }
            SYS_REMOVEXATTRAT => (InodeChange::RemoveXattr { name: self.0.read_xattr_name(d)? }, c),
            _ => (InodeChange::Flags(InodeFlags::FileAttr(self.extensible(c, d)?)), e),
        };
        Ok(match target(flags)? {
            // Unlike the older calls that take `AT_EMPTY_PATH`, these calls refuse an `O_PATH`
            // descriptor.
            Argument::Descriptor(fd @ 0..) => (change, Argument::OpenFile(fd)),
            argument => (change, argument),
        })
    }
}

fn check_open_how(how: [u64; 3]) -> Result<()> {
    use crate::exec::linux::child::sys::syscall;
    // SAFETY: the path is a C string, and `how` is laid out as `struct open_how`. The path is empty
    // and `dirfd` is -1, so nothing can be opened.
    match unsafe { syscall!(SYS_openat2, -1_isize, c"".as_ptr(), how.as_ptr(), size_of_val(&how)) }
    {
        Err(errno) if errno.0 == libc::EINVAL => Err(Errno::INVAL),
        _ => Ok(()),
    }
}

//! Compiles a table of refusals into a seccomp program. See seccomp(2).

use std::ffi::c_int;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::raw::{self, syscall};

/// Fails `call` with `errno` if every test is true.
#[derive(Debug)]
pub(super) struct Rule {
    pub(super) call: u32,
    pub(super) errno: c_int,
    pub(super) when: Vec<Test>,
}

/// Compares the low half of an argument. Every tested argument is an `int` to the kernel, or has
/// its flags there, so setting the high half gets nothing past the filter.
#[derive(Clone, Copy, Debug)]
pub(super) struct Test {
    pub(super) argument: u8,
    pub(super) mask: u32,
    pub(super) value: Value,
    pub(super) equal: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Value {
    Fixed(u32),
    /// The keeper's process id, which is known only when the filter is installed.
    Keeper,
    /// Its negative.
    KeeperGroup,
}

/// `struct sock_filter`.
#[derive(Debug)]
#[repr(C)]
struct Instruction {
    code: u16,
    if_true: u8,
    if_false: u8,
    operand: AtomicU32,
}

const LOAD: u16 = 0x20;
const AND: u16 = 0x54;
const JUMP: u16 = 0x05;
const IF_EQUAL: u16 = 0x15;
const IF_AT_LEAST: u16 = 0x35;
const RETURN: u16 = 0x06;

/// Offsets in `struct seccomp_data`.
const NUMBER: u32 = 0;
const ARCHITECTURE: u32 = 4;
const ARGUMENTS: u32 = 16;

/// `AUDIT_ARCH_X86_64` or `AUDIT_ARCH_AARCH64`.
const NATIVE: u32 = if cfg!(target_arch = "x86_64") { 0xc000_003e } else { 0xc000_00b7 };

/// The first call that came after this filter was written. From here on all seem absent, and that
/// takes in the x32 numbers.
const FIRST_UNKNOWN: u32 = 470;

#[derive(Debug)]
pub(super) struct Filter {
    program: Vec<Instruction>,
    /// The instructions whose operand is filled in at installation.
    blanks: Vec<(usize, Value)>,
}

impl Filter {
    pub(super) fn compile(mut rules: Vec<Rule>) -> Self {
        rules.sort_by_key(|rule| rule.call);
        let mut filter = Self { program: Vec::with_capacity(256), blanks: Vec::new() };
        filter.push(LOAD, ARCHITECTURE);
        filter.branch(IF_EQUAL, NATIVE, 1, 0);
        filter.push(RETURN, libc::SECCOMP_RET_KILL_PROCESS);
        filter.push(LOAD, NUMBER);
        filter.branch(IF_AT_LEAST, FIRST_UNKNOWN, 0, 1);
        filter.push(RETURN, libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32);
        filter.search(&rules.chunk_by(|a, b| a.call == b.call).collect::<Vec<_>>());
        filter
    }

    /// A binary search, because installing a filter runs it once for every call number.
    fn search(&mut self, calls: &[&[Rule]]) {
        if calls.len() > 8 {
            let (low, high) = calls.split_at(calls.len() / 2);
            self.branch(IF_AT_LEAST, high[0][0].call, 0, 1);
            let jump = self.push(JUMP, 0);
            self.search(low);
            self.program[jump].operand = (self.distance_from(jump) as u32).into();
            return self.search(high);
        }
        for rules in calls {
            let check = self.push(IF_EQUAL, rules[0].call);
            rules.iter().for_each(|rule| self.rule(rule));
            if rules.iter().all(|rule| !rule.when.is_empty()) {
                self.push(RETURN, libc::SECCOMP_RET_ALLOW);
            }
            self.program[check].if_false = self.short_distance_from(check);
        }
        self.push(RETURN, libc::SECCOMP_RET_ALLOW);
    }

    fn rule(&mut self, rule: &Rule) {
        let mut exits = Vec::new();
        for test in &rule.when {
            self.push(LOAD, ARGUMENTS + 8 * u32::from(test.argument));
            if test.mask != !0 {
                self.push(AND, test.mask);
            }
            let comparison = self.push(IF_EQUAL, 0);
            match test.value {
                Value::Fixed(value) => self.program[comparison].operand = value.into(),
                blank => self.blanks.push((comparison, blank)),
            }
            exits.push((comparison, test.equal));
        }
        self.push(RETURN, libc::SECCOMP_RET_ERRNO | rule.errno as u32);
        for (comparison, equal) in exits {
            let past = self.short_distance_from(comparison);
            let comparison = &mut self.program[comparison];
            *if equal { &mut comparison.if_false } else { &mut comparison.if_true } = past;
        }
    }

    fn push(&mut self, code: u16, operand: u32) -> usize {
        self.branch(code, operand, 0, 0)
    }

    fn branch(&mut self, code: u16, operand: u32, if_true: u8, if_false: u8) -> usize {
        self.program.push(Instruction { code, if_true, if_false, operand: operand.into() });
        self.program.len() - 1
    }

    /// The offset by which the jump at `index` reaches the next instruction to be pushed.
    fn distance_from(&self, index: usize) -> usize {
        self.program.len() - index - 1
    }

    fn short_distance_from(&self, index: usize) -> u8 {
        self.distance_from(index).try_into().expect("the fixed tables have few rules for one call")
    }

    pub(super) fn set_keeper(&self, keeper: c_int) {
        for (index, value) in &self.blanks {
            let pid = if *value == Value::Keeper { keeper } else { keeper.wrapping_neg() };
            if let Some(instruction) = self.program.get(*index) {
                instruction.operand.store(pid as u32, Relaxed);
            }
        }
    }

    /// Filters the calling thread, which must have set `no_new_privs`.
    pub(super) fn enforce(&self) -> raw::Result {
        let program = libc::sock_fprog {
            len: self.program.len() as u16,
            filter: self.program.as_ptr().cast_mut().cast(),
        };
        // SAFETY: `Instruction` is laid out as `struct sock_filter`, and the kernel only reads.
        unsafe { syscall!(SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, 0, &raw const program) }
            .map(drop)
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub(in crate::exec::linux) const KEEPER: c_int = 4242;

    /// Interprets the filter, for calls that would be unsafe to try for real.
    fn run(filter: &Filter, architecture: u32, call: u32, arguments: &[c_int]) -> u32 {
        filter.set_keeper(KEEPER);
        let (mut next, mut register) = (0, 0);
        loop {
            let Instruction { code, if_true, if_false, operand } = &filter.program[next];
            let operand = operand.load(Relaxed);
            let branch = |taken| usize::from(if taken { *if_true } else { *if_false });
            next += 1;
            match (*code, operand) {
                (LOAD, NUMBER) => register = call,
                (LOAD, ARCHITECTURE) => register = architecture,
                (LOAD, offset) => {
                    let index = (offset - ARGUMENTS) as usize / 8;
                    register = arguments.get(index).map_or(0, |value| *value as u32);
                }
                (AND, mask) => register &= mask,
                (JUMP, offset) => next += offset as usize,
                (IF_EQUAL, value) => next += branch(register == value),
                (IF_AT_LEAST, value) => next += branch(register >= value),
                (RETURN, action) => return action,
                other => panic!("unknown instruction {other:?}"),
            }
        }
    }

    /// The error that the call gets, or 0.
    pub(in crate::exec::linux) fn verdict(
        filter: &Filter,
        call: u32,
        arguments: &[c_int],
    ) -> c_int {
        match run(filter, NATIVE, call, arguments) {
            libc::SECCOMP_RET_ALLOW => 0,
            action => (action ^ libc::SECCOMP_RET_ERRNO) as c_int,
        }
    }

    #[test]
    fn the_search_finds_every_call_and_no_other() {
        let refused = |call: u32| call % 5 == 3;
        let rules = (0..FIRST_UNKNOWN).rev().filter(|call| refused(*call));
        let rules = rules.map(|call| Rule { call, errno: call as c_int, when: Vec::new() });
        let filter = Filter::compile(rules.collect());
        for call in 0..FIRST_UNKNOWN {
            assert_eq!(verdict(&filter, call, &[]), if refused(call) { call as c_int } else { 0 });
        }
    }

    #[test]
    fn foreign_and_unknown_numbers_do_not_pass() {
        const I386: u32 = 0x4000_0003;
        const X32_SOCKET: u32 = 0x4000_0000 + 41;
        let filter = Filter::compile(Vec::new());
        assert_eq!(run(&filter, I386, 1, &[]), libc::SECCOMP_RET_KILL_PROCESS);
        assert_eq!(verdict(&filter, X32_SOCKET, &[]), libc::ENOSYS);
        assert_eq!(verdict(&filter, FIRST_UNKNOWN, &[]), libc::ENOSYS);
    }
}

//! Compiles a table of rules into a seccomp program. See seccomp(2).

use std::ffi::{c_int, c_long};

use super::child::filter::code::{AND, IF_AT_LEAST, IF_EQUAL, JUMP, LOAD, RETURN};
use super::child::filter::{ARCHITECTURE, ARGUMENTS, Filter, Instruction, NATIVE, NUMBER, Value};

/// Applies `action` to the system call `call` if every test in `when` is true. If several rules
/// match a call, the first one decides.
#[derive(Debug)]
pub(super) struct FilterRule {
    call: u32,
    action: FilterAction,
    when: Vec<Test>,
}

impl FilterRule {
    pub(super) fn new(
        call: c_long,
        action: FilterAction,
        when: impl IntoIterator<Item = Test>,
    ) -> Self {
        Self { call: call as u32, action, when: when.into_iter().collect() }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) enum FilterAction {
    Allow,
    /// Fails the call with this `errno`.
    Fail(c_int),
    /// Sends the call to the seccomp listener, which answers it.
    Notify,
}

/// Compares 32 bits of a 64-bit argument. The kernel reads an `int` or flags from the low half
/// only, so a command cannot evade a test by setting the high half. Comparing a pointer takes two
/// tests.
#[derive(Clone, Copy, Debug)]
pub(super) struct Test {
    /// The offset of the 32 bits, in bytes from the start of the first argument.
    pub(super) offset: u8,
    pub(super) mask: u32,
    pub(super) value: Value,
    pub(super) equal: bool,
}

impl Test {
    pub(super) fn high_half(self) -> Self {
        Self { offset: self.offset + 4, ..self }
    }
}

/// The lowest system call number that was unassigned when this filter was written. This number and
/// all higher ones, including those of the x32 ABI, fail with `ENOSYS`.
const FIRST_UNKNOWN: u32 = 470;

/// Compiles `rules` into a seccomp program. A call that no rule matches gets the action `default`.
pub(super) fn compile(mut rules: Vec<FilterRule>, default: FilterAction) -> Filter {
    rules.sort_by_key(|rule| rule.call);
    let mut compiler =
        Compiler { program: Vec::with_capacity(256), placeholders: Vec::new(), default };
    compiler.push(LOAD, ARCHITECTURE);
    compiler.branch(IF_EQUAL, NATIVE, 1, 0);
    compiler.push(RETURN, libc::SECCOMP_RET_KILL_PROCESS);
    compiler.push(LOAD, NUMBER);
    compiler.branch(IF_AT_LEAST, FIRST_UNKNOWN, 0, 1);
    compiler.finish_with(FilterAction::Fail(libc::ENOSYS));
    compiler.search(&rules.chunk_by(|a, b| a.call == b.call).collect::<Vec<_>>());
    Filter { program: compiler.program.into(), placeholders: compiler.placeholders.into() }
}

struct Compiler {
    program: Vec<Instruction>,
    placeholders: Vec<(usize, Value)>,
    default: FilterAction,
}

impl Compiler {
    fn finish_with(&mut self, action: FilterAction) {
        let operand = match action {
            FilterAction::Allow => libc::SECCOMP_RET_ALLOW,
            FilterAction::Fail(errno) => libc::SECCOMP_RET_ERRNO | errno as u32,
            FilterAction::Notify => libc::SECCOMP_RET_USER_NOTIF,
        };
        self.push(RETURN, operand);
    }

    /// Emits a binary search on the call number. A linear search would slow down installing the
    /// filter, because at installation the kernel evaluates the filter once for every call number.
    fn search(&mut self, calls: &[&[FilterRule]]) {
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
                self.finish_with(self.default);
            }
            self.program[check].if_false = self.short_distance_from(check);
        }
        self.finish_with(self.default);
    }

    fn rule(&mut self, rule: &FilterRule) {
        let mut exits = Vec::new();
        for test in &rule.when {
            self.push(LOAD, ARGUMENTS + u32::from(test.offset));
            if test.mask != !0 {
                self.push(AND, test.mask);
            }
            let comparison = self.push(IF_EQUAL, 0);
            match test.value {
                Value::Fixed(value) => self.program[comparison].operand = value.into(),
                placeholder => self.placeholders.push((comparison, placeholder)),
            }
            exits.push((comparison, test.equal));
        }
        self.finish_with(rule.action);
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
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::exec::linux::child::tracer::waits::SystemCall;

    pub(in crate::exec::linux) const KEEPER: c_int = 4242;

    /// Interprets the filter, for calls that would be unsafe to try for real.
    fn run(filter: &Filter, architecture: u32, call: u32, arguments: &[c_int]) -> u32 {
        filter.set_keeper(KEEPER);
        let arguments =
            std::array::from_fn(|at| arguments.get(at).map_or(0, |it| *it as u32 as u64));
        filter.evaluate(architecture, &SystemCall { number: call, arguments }).unwrap()
    }

    /// Returns the errno with which `filter` fails the call, or 0 if it allows the call.
    pub(in crate::exec::linux) fn errno_of(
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
        let rules =
            rules.map(|call| FilterRule::new(call.into(), FilterAction::Fail(call as c_int), []));
        let filter = compile(rules.collect(), FilterAction::Allow);
        for call in 0..FIRST_UNKNOWN {
            assert_eq!(errno_of(&filter, call, &[]), if refused(call) { call as c_int } else { 0 });
        }
    }

    #[test]
    fn foreign_and_unknown_numbers_do_not_pass() {
        const I386: u32 = 0x4000_0003;
        const X32_SOCKET: u32 = 0x4000_0000 + 41;
        let filter = compile(Vec::new(), FilterAction::Allow);
        assert_eq!(run(&filter, I386, 1, &[]), libc::SECCOMP_RET_KILL_PROCESS);
        assert_eq!(errno_of(&filter, X32_SOCKET, &[]), libc::ENOSYS);
        assert_eq!(errno_of(&filter, FIRST_UNKNOWN, &[]), libc::ENOSYS);
    }
}

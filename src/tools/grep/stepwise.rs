//! Runs a regex over one line a byte at a time, so that the search can stop at any point.

use std::ops::Range;

use regex_automata::Input;
use regex_automata::hybrid::dfa::{Cache, DFA};
use regex_automata::nfa::thompson::{NFA, State};

/// How many bytes are searched between two checks for cancellation.
const CHECK_INTERVAL: usize = 256;

pub(super) struct Stepwise {
    nfa: NFA,
    dfa: Option<(Cache, DFA)>,
}

/// The lazy DFA cannot decide a Unicode word boundary next to a byte that is not ASCII.
struct Unsupported;

impl Stepwise {
    pub(super) fn new(nfa: NFA) -> Self {
        let config = DFA::config().unicode_word_boundary(true).cache_capacity(16 << 20);
        let dfa = DFA::builder().configure(config).build_from_nfa(nfa.clone()).ok();
        Self { nfa, dfa: dfa.map(|dfa| (Cache::new(&dfa), dfa)) }
    }

    /// The first offset in `line` at which a match ends. `None` if there is none, or on cancellation.
    pub(super) fn first_match_end(
        &mut self,
        text: &[u8],
        line: Range<usize>,
        should_stop: &dyn Fn() -> bool,
    ) -> Option<usize> {
        let stops_at = |at: usize| at.is_multiple_of(CHECK_INTERVAL) && should_stop();
        self.run_dfa(text, line.clone(), stops_at)
            .unwrap_or_else(|Unsupported| self.run_nfa(text, line, stops_at))
    }

    fn run_dfa(
        &mut self,
        text: &[u8],
        line: Range<usize>,
        stops_at: impl Fn(usize) -> bool,
    ) -> Result<Option<usize>, Unsupported> {
        let (cache, dfa) = self.dfa.as_mut().ok_or(Unsupported)?;
        let input = Input::new(text).range(line.clone());
        let mut state = dfa.start_state_forward(cache, &input).map_err(|_| Unsupported)?;
        // The DFA reports a match one byte late, so it also gets the byte after the line.
        for at in line.start..=line.end {
            let next = match text.get(at) {
                Some(&byte) => dfa.next_state(cache, state, byte),
                None => dfa.next_eoi_state(cache, state),
            };
            state = next.ok().filter(|next| !next.is_quit()).ok_or(Unsupported)?;
            if state.is_match() {
                return Ok(Some(at));
            } else if state.is_dead() || stops_at(at) {
                break;
            }
        }
        Ok(None)
    }

    /// Thompson's simulation: every live state advances by one byte.
    fn run_nfa(
        &self,
        text: &[u8],
        line: Range<usize>,
        stops_at: impl Fn(usize) -> bool,
    ) -> Option<usize> {
        let mut visited_at = vec![usize::MAX; self.nfa.states().len()];
        let (mut live, mut next) = (Vec::new(), Vec::new());
        for at in (line.start..=line.end).take_while(|&at| !stops_at(at)) {
            let byte = text.get(at).copied();
            live.push(self.nfa.start_anchored());
            while let Some(id) = live.pop() {
                if std::mem::replace(&mut visited_at[id.as_usize()], at) == at {
                    continue;
                }
                match self.nfa.state(id) {
                    State::Match { .. } => return Some(at),
                    State::ByteRange { trans } => {
                        next.extend(byte.filter(|&b| trans.matches_byte(b)).map(|_| trans.next));
                    }
                    State::Sparse(ranges) => next.extend(byte.and_then(|b| ranges.matches_byte(b))),
                    State::Dense(table) => next.extend(byte.and_then(|b| table.matches_byte(b))),
                    State::Look { look, next } => {
                        live.extend(
                            self.nfa.look_matcher().matches(*look, text, at).then_some(next),
                        );
                    }
                    State::Union { alternates } => live.extend(alternates.iter()),
                    State::BinaryUnion { alt1, alt2 } => live.extend([alt1, alt2]),
                    State::Capture { next, .. } => live.push(*next),
                    State::Fail => {}
                }
            }
            std::mem::swap(&mut live, &mut next);
        }
        None
    }
}

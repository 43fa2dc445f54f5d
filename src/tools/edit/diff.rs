//! A unified diff of bounded cost and size.

use std::ops::Range;
use std::time::{Duration, Instant};

use memchr::{memchr_iter, memrchr_iter};
use similar::{Algorithm, DiffOp, DiffTag};

const CONTEXT: usize = 4;
/// The most lines that are compared; each costs some tens of bytes.
const MAX_LINES: usize = 500_000;

/// Past its deadline the result is still a true diff, only not the shortest.
pub(super) fn compare(old: &[&[u8]], new: &[&[u8]]) -> Vec<DiffOp> {
    let deadline = Instant::now() + Duration::from_secs(1);
    similar::capture_diff_slices_deadline(Algorithm::Myers, old, new, Some(deadline))
}

/// The hunks from `old` to `new` in at most `room` bytes, and whether any were left out.
pub(super) fn hunks(old: &[u8], new: &[u8], room: usize) -> (String, bool) {
    let (head, tail) = common_ends(old, new);
    let skipped = memchr_iter(b'\n', &old[..head]).count();
    let lines = |text| {
        let lines = <[u8]>::split_inclusive(text, |&byte| byte == b'\n');
        lines.take(MAX_LINES + 1).collect::<Vec<_>>()
    };
    let (old, new) = (lines(&old[head..old.len() - tail]), lines(&new[head..new.len() - tail]));
    let mut diff = String::new();
    if old.len().max(new.len()) > MAX_LINES {
        return (diff, true);
    }
    for hunk in similar::group_diff_ops(compare(&old, &new), CONTEXT) {
        let span = |range: fn(&DiffOp) -> Range<usize>| {
            let start = hunk.iter().map(|step| range(step).start).min().unwrap_or(0);
            let len: usize = hunk.iter().map(|step| range(step).len()).sum();
            // An empty span is named by the line before it.
            format!("{},{len}", skipped + start + usize::from(len > 0))
        };
        diff += &format!("@@ -{} +{} @@\n", span(DiffOp::old_range), span(DiffOp::new_range));
        for (tag, from, to) in hunk.iter().map(DiffOp::as_tag_tuple) {
            let (sign, to) = if tag == DiffTag::Equal { (' ', 0..0) } else { ('-', to) };
            let removed = old[from].iter().map(|line| (sign, line));
            for (sign, line) in removed.chain(new[to].iter().map(|line| ('+', line))) {
                push_line(&mut diff, sign, line);
                if diff.len() > room {
                    diff.truncate(diff.floor_char_boundary(room - 1));
                    return (diff + "\n", true);
                }
            }
        }
    }
    (diff, false)
}

fn push_line(diff: &mut String, sign: char, line: &[u8]) {
    let text = line.strip_suffix(b"\r\n").or(line.strip_suffix(b"\n"));
    diff.push(sign);
    diff.push_str(&String::from_utf8_lossy(text.unwrap_or(line)));
    diff.push_str(if text.is_some() { "\n" } else { "\n\\ No newline at end of file\n" });
}

/// The lengths of the whole lines at the start and at the end that are neither changed nor context.
fn common_ends(old: &[u8], new: &[u8]) -> (usize, usize) {
    // The margin is twice the context, since the comparison may slide a change along equal lines.
    let same = old.iter().zip(new).take_while(|(a, b)| a == b).count();
    let head = memrchr_iter(b'\n', &old[..same]).nth(2 * CONTEXT).map_or(0, |feed| feed + 1);
    let backwards = old[same..].iter().rev().zip(new[same..].iter().rev());
    let same = backwards.take_while(|(a, b)| a == b).count();
    let feed = memchr_iter(b'\n', &old[old.len() - same..]).nth(2 * CONTEXT);
    (head, feed.map_or(0, |feed| same - feed - 1))
}

//! A command's unread output, in bounded memory.
//!
//! A build or a test run says the most at its start and its end, so the middle is what goes.

use std::collections::VecDeque;

/// The most that is kept of one stream, however large a result may be.
const MAX_KEPT: usize = 8 << 20;

/// The start and the end of one stream.
pub(super) struct StreamEnds {
    /// The first `limit / 2` bytes and the last, with nothing between them.
    head: Vec<u8>,
    tail: VecDeque<u8>,
    dropped: u64,
    limit: usize,
}

impl StreamEnds {
    pub(super) fn new(limit: usize) -> Self {
        Self { head: Vec::new(), tail: VecDeque::new(), dropped: 0, limit: limit.min(MAX_KEPT) }
    }

    pub(super) fn push(&mut self, bytes: &[u8]) {
        let (first, rest) = bytes.split_at(bytes.len().min(self.limit / 2 - self.head.len()));
        self.head.extend(first);
        self.tail.extend(rest);
        let excess = self.len().saturating_sub(self.limit);
        self.tail.drain(..excess);
        self.dropped += excess as u64;
    }

    fn len(&self) -> usize {
        self.head.len() + self.tail.len()
    }

    /// Empties the stream into a text of about `room` bytes, and says whether that was cut.
    fn take(&mut self, room: usize, is_open: bool) -> (String, bool) {
        let Self { head: mut bytes, tail, dropped, .. } =
            std::mem::replace(self, Self::new(self.limit));
        bytes.extend(tail);
        // The rest of the last character may still be on its way.
        let unfinished = bytes.utf8_chunks().last().map_or(0, |chunk| chunk.invalid().len());
        let end = bytes.len() - if is_open { unfinished } else { 0 };
        let is_cut = dropped > 0 || end > room;
        self.push(&bytes[end..]);
        if !is_cut {
            return (String::from_utf8_lossy(&bytes[..end]).into_owned(), false);
        }
        // A character is at most four bytes long, so this margin keeps both cuts clear of the gap.
        let half = (room.min(end) / 2).saturating_sub(4);
        let char_start = |at: usize| (at..end.min(at + 4)).find(|&at| bytes[at] & 0xc0 != 0x80);
        let [from, to] = [half, end - half].map(|at| char_start(at).unwrap_or(at));
        let [head, tail] = [&bytes[..from], &bytes[to..end]].map(String::from_utf8_lossy);
        (format!("{head}\n[{} bytes left out]\n{tail}", dropped + (to - from) as u64), true)
    }
}

/// Empties standard output and standard error into one text of about `room` bytes, and says whether
/// that was cut. `is_open` is whether more may follow.
pub(super) fn take_text(
    [out, err]: &mut [StreamEnds; 2],
    room: usize,
    is_open: bool,
) -> (String, bool) {
    // Each stream gets half of the room, and what the other does not need.
    let [out_room, err_room] = [&*err, &*out].map(|other| room - other.len().min(room / 2));
    let (mut text, out_is_cut) = out.take(out_room, is_open);
    let (errors, err_is_cut) = err.take(err_room, is_open);
    if !errors.is_empty() {
        let gap = if text.is_empty() || text.ends_with('\n') { "" } else { "\n" };
        text += &format!("{gap}[stderr]\n{errors}");
    }
    (text, out_is_cut || err_is_cut)
}

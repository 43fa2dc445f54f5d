use beneath::tools::{Edit, Lines};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use crate::{Fixture, utf16};

fn config(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(6), failure_persistence: None, ..Config::default() }
}

fn text(max_pieces: usize) -> impl Strategy<Value = String> {
    let pieces = ["a", "b", " ", "\t", "\n", "\r\n", "\rx", "é", "😀", "\u{a0a}", "$&"];
    prop::collection::vec(prop::sample::select(pieces.to_vec()), 0..max_pieces)
        .prop_map(|pieces| pieces.concat())
}

#[derive(Clone, Copy, Debug)]
enum Stored {
    Plain,
    Marked,
    Utf16(fn(u16) -> [u8; 2]),
}

impl Stored {
    fn any() -> impl Strategy<Value = Self> {
        let (little, big) = (Self::Utf16(u16::to_le_bytes), Self::Utf16(u16::to_be_bytes));
        prop::sample::select(vec![Self::Plain, Self::Marked, little, big])
    }

    fn file(self, text: &str) -> Vec<u8> {
        match self {
            Self::Plain => text.into(),
            Self::Marked => format!("\u{feff}{text}").into(),
            Self::Utf16(order) => utf16(text, order),
        }
    }

    fn part(self, text: &str) -> Vec<u8> {
        self.file(text).split_off(self.file("").len())
    }
}

proptest! {
    #![proptest_config(config(300))]

    #[test]
    fn an_edit_changes_only_the_matched_bytes(
        (before, old, new, after) in (text(20), text(8), text(8), text(20)),
        stored in Stored::any(),
    ) {
        // The brackets occur nowhere else, so the match is unique.
        let old = format!("<{old}>");
        let fixture = Fixture::new(&[]);
        fixture.put("f", stored.file(&format!("{before}{old}{after}")));
        let flat = |text: &str| text.replace("\r\n", "\n");
        fixture.tools.edit("f", &Edit::new().replace(flat(&old), &new)).unwrap();

        let bytes = fixture.bytes("f");
        let middle = bytes
            .strip_prefix(&stored.file(&before)[..])
            .and_then(|rest| rest.strip_suffix(&stored.part(&after)[..]));
        prop_assert!(middle.is_some());
        fixture.put("middle", [&stored.file("")[..], middle.unwrap()].concat());
        prop_assert_eq!(flat(fixture.tools.read("middle", &Lines::all()).unwrap().as_str()), flat(&new));
    }

    #[test]
    fn replacing_text_with_itself_changes_nothing(
        (before, old, after) in (text(10), text(12), text(10)),
    ) {
        let file = format!("{before}<{old}>{after}");
        let fixture = Fixture::new(&[("f", &file)]);
        let flat = format!("<{old}>").replace("\r\n", "\n");
        let edited = fixture.tools.edit("f", &Edit::new().replace(&flat, &flat)).unwrap();
        prop_assert_eq!((fixture.text("f"), edited.diff()), (file, ""));
    }

    #[test]
    fn reads_agree_with_the_lines_of_the_text(
        (text, copies) in (text(60), prop::sample::select(vec![1, 1, 1, 1500])),
        stored in Stored::any(),
        (room, count) in (16..60_usize, 1..9_usize),
    ) {
        let text = text.repeat(copies);
        let (room, count) = (room * copies, count * copies);
        let fixture = Fixture::new(&[]);
        fixture.put("f", stored.file(&text));
        let lines: Vec<_> = text.split_inclusive('\n').collect();
        let read = |room, lines| fixture.tools.clone().max_bytes(room).read("f", &lines).unwrap();

        let tail = read(usize::MAX, Lines::tail(count as u64));
        let passed = lines.len().saturating_sub(count);
        prop_assert_eq!(tail.as_str(), lines[passed..].concat());
        prop_assert_eq!(tail.first_line(), Some(passed as u64 + 1));
        let page = read(usize::MAX, Lines::page(count as u64, 2));
        prop_assert_eq!(page.as_str(), lines.iter().skip(count).take(2).copied().collect::<String>());

        let (mut joined, mut next) = (String::new(), None);
        loop {
            let part = read(room, Lines::head(count as u64).resume(next));
            prop_assert!(stored.part(part.as_str()).len() <= room);
            prop_assert_eq!(part.first_line(), Some(joined.matches('\n').count() as u64 + 1));
            joined += part.as_str();
            next = part.next().cloned();
            if next.is_none() {
                break;
            }
        }
        prop_assert_eq!(joined, text);
    }
}

//! Edits arbitrary files with arbitrary texts, against a plain model of what may change.

#![no_main]

use arbitrary::Arbitrary;
use beneath::Sandbox;
use beneath::tools::{Edit, ErrorKind, Lines, Tools};

#[derive(Arbitrary, Debug)]
struct Case {
    stored: Stored,
    all: bool,
    room: u8,
    new: Vec<Piece>,
    old: Vec<Piece>,
    /// The file is these with the old text in between, so that most cases match.
    gaps: Vec<Vec<Piece>>,
}

#[derive(Arbitrary, Clone, Copy, Debug)]
enum Stored {
    Plain,
    Marked,
    Little,
    Big,
}

#[derive(Arbitrary, Clone, Copy, Debug)]
enum Piece {
    Lf,
    Crlf,
    Cr,
    Space,
    A,
    Char(char),
    /// Malformed in a file, where the encoding has such bytes.
    Byte(u8),
}

impl Stored {
    fn mark(self) -> Vec<u8> {
        if matches!(self, Self::Plain) { Vec::new() } else { self.encode("\u{feff}".as_bytes()) }
    }

    fn encode(self, text: &[u8]) -> Vec<u8> {
        let order = match self {
            Self::Plain | Self::Marked => return text.to_vec(),
            Self::Little => u16::to_le_bytes,
            Self::Big => u16::to_be_bytes,
        };
        str::from_utf8(text).unwrap().encode_utf16().flat_map(order).collect()
    }

    fn decode(self, body: &[u8]) -> Vec<u8> {
        let order = match self {
            Self::Plain | Self::Marked => return body.to_vec(),
            Self::Little => u16::from_le_bytes,
            Self::Big => u16::from_be_bytes,
        };
        let (units, []) = body.as_chunks() else { panic!("half a code unit") };
        String::from_utf16(&units.iter().copied().map(order).collect::<Vec<_>>()).unwrap().into()
    }
}

fn to_bytes(pieces: &[Piece], malformed: bool) -> Vec<u8> {
    let bytes = |piece: &Piece| match *piece {
        Piece::Lf => b"\n".to_vec(),
        Piece::Crlf => b"\r\n".to_vec(),
        Piece::Cr => b"\r".to_vec(),
        Piece::Space => b" ".to_vec(),
        Piece::A => b"a".to_vec(),
        Piece::Char(c) => c.to_string().into(),
        Piece::Byte(byte) if malformed => vec![byte],
        Piece::Byte(byte) => char::from(byte).to_string().into(),
    };
    pieces.iter().flat_map(bytes).collect()
}

/// The bytes without the CR of each CRLF, and where each of them started.
fn flatten(text: &[u8]) -> (Vec<u8>, Vec<usize>) {
    let starts: Vec<_> = (0..=text.len())
        .filter(|&at| !(text[..at].ends_with(b"\r") && text[at..].starts_with(b"\n")))
        .collect();
    (starts[1..].iter().map(|end| text[end - 1]).collect(), starts)
}

/// Takes `new` off the front of `rest`, with either line ending. `lone` says that the file has no
/// endings, so that the text goes in as typed.
fn strip_new<'a>(rest: &'a [u8], new: &[u8], lone: bool) -> Option<&'a [u8]> {
    if lone {
        return rest.strip_prefix(new);
    }
    flatten(new).0.iter().try_fold(rest, |rest, &byte| match rest {
        [b'\r', b'\n', rest @ ..] if byte == b'\n' => Some(rest),
        _ => rest.strip_prefix(&[byte]),
    })
}

libfuzzer_sys::fuzz_target!(|case: Case| {
    let malformed = matches!(case.stored, Stored::Plain | Stored::Marked);
    let (old, new) = (to_bytes(&case.old, false), to_bytes(&case.new, false));
    let gaps: Vec<_> = case.gaps.iter().map(|gap| to_bytes(gap, malformed)).collect();
    let text = gaps.join(&old[..]);
    let file = [case.stored.mark(), case.stored.encode(&text)].concat();

    let tools = Tools::new(Sandbox::memory()).max_bytes(case.room.into());
    tools.write("f", &file).unwrap();
    let _ = tools.read("f", &Lines::tail(2));
    let (old_text, new_text) = (str::from_utf8(&old).unwrap(), str::from_utf8(&new).unwrap());
    let add = if case.all { Edit::replace_all } else { Edit::replace };
    let result = tools.edit("f", &add(Edit::new(), old_text, new_text));
    let after = tools.sandbox().read("f").unwrap();
    assert!(result.is_ok() || after == file, "a failed edit changed the file");

    // Bytes that happen to be a mark make it another encoding than the model's.
    let marks: [&[u8]; 3] = [b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff"];
    if matches!(case.stored, Stored::Plain) && marks.iter().any(|mark| file.starts_with(mark)) {
        return;
    }
    let ((flat, starts), (old, _)) = (flatten(&text), flatten(&old));
    let places: Vec<_> = (0..flat.len()).filter(|&at| flat[at..].starts_with(&old)).collect();
    let edited = match result {
        Ok(edited) => edited,
        Err(error) => {
            let is_utf8 = str::from_utf8(&text).is_ok();
            return match error.kind() {
                ErrorKind::EmptyEdit => assert!(old.is_empty()),
                ErrorKind::NoMatch => assert!(places.is_empty()),
                ErrorKind::ManyMatches => assert!(places.len() > 1 && !case.all),
                ErrorKind::NotText => assert!(text.contains(&0) || !is_utf8),
                ErrorKind::Unencodable => {
                    let after_high_byte =
                        text.windows(2).any(|pair| pair[0] > 0x80 && pair[1] == old[0]);
                    assert!(!is_utf8 && (!new.is_ascii() || after_high_byte));
                }
                _ => panic!("{error}"),
            };
        }
    };
    assert!(case.all || places.len() == 1);
    assert!(edited.diff().len() <= usize::from(case.room).max(16));

    let after = case.stored.decode(after.strip_prefix(&case.stored.mark()[..]).unwrap());
    let (mut rest, mut done, mut replaced) = (&after[..], 0, 0);
    for at in places {
        if at >= done {
            rest = rest.strip_prefix(&text[starts[done]..starts[at]]).expect("a gap changed");
            rest = strip_new(rest, &new, !text.contains(&b'\n')).expect("the new text changed");
            (done, replaced) = (at + old.len(), replaced + 1);
        }
    }
    assert_eq!(rest, &text[starts[done]..], "the end changed");
    assert_eq!(edited.replaced(), replaced);
});

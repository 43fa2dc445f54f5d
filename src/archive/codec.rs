//! The decompressors, each as a reader that goes on through concatenated streams.

use std::io::{self, BufRead, Read};

use bzip2::bufread::BzDecoder;
use flate2::bufread::GzDecoder;
use lzma_rust2::{LzmaReader, XzReader};
use structured_zstd::decoding::errors::{FrameDecoderError, ReadFrameHeaderError};
use structured_zstd::decoding::{
    BlockDecodingStrategy, ContentChecksum, FrameDecoder, MAX_DECODER_WINDOW_SIZE,
};

use super::Limit;
use super::limits::Limits;

#[derive(Clone, Copy)]
pub(super) enum Codec {
    Gzip,
    Zstd,
    Xz,
    Bzip2,
}

type Input<'a> = &'a mut dyn BufRead;

impl Codec {
    pub(super) fn detect(head: &[u8]) -> Option<Self> {
        match head {
            [0x1f, 0x8b, ..] => Some(Self::Gzip),
            // The second is a skippable frame, which pzstd starts with.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Some(Self::Zstd),
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Some(Self::Xz),
            [b'B', b'Z', b'h', b'1'..=b'9', ..] => Some(Self::Bzip2),
            _ => None,
        }
    }

    pub(super) fn decoder(self, input: Input<'_>, limits: Limits) -> Concatenated<'_> {
        let stream = Some(CompressedStream::new(self, input, limits));
        Concatenated { codec: self, limits, stream, is_in_stream: false, whole_streams: 0 }
    }
}

/// Parallel compressors write many streams in a row, and bsdtar pads the last with zeros. The
/// codecs' own multi-stream readers take that padding for damage.
pub(super) struct Concatenated<'a> {
    codec: Codec,
    limits: Limits,
    stream: Option<CompressedStream<'a>>,
    /// Whether the current stream has given any data.
    is_in_stream: bool,
    /// How many streams have given data and passed their checksums.
    whole_streams: u64,
}

/// What the compressor's checksums have shown of the data so far.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Integrity {
    /// Some of it awaits a checksum.
    Unverified,
    /// All of it is right, but more streams may follow, or may be missing.
    Verified,
    /// The input has ended after exactly one stream, so nothing is missing.
    Complete,
}

impl Concatenated<'_> {
    pub(super) fn integrity(&self) -> Integrity {
        match self.stream {
            _ if self.is_in_stream => Integrity::Unverified,
            None if self.whole_streams == 1 => Integrity::Complete,
            _ => Integrity::Verified,
        }
    }
}

impl Read for Concatenated<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(stream) = &mut self.stream {
            match stream.read(buffer) {
                Ok(0) if !buffer.is_empty() => {}
                Err(error) if error.kind() == io::ErrorKind::OutOfMemory => {
                    return Err(self.limits.budget(Limit::WindowSize).exceeded().into());
                }
                result => return result.inspect(|&count| self.is_in_stream |= count > 0),
            }
            self.whole_streams += u64::from(std::mem::take(&mut self.is_in_stream));
            if let Some(input) = self.stream.take().map(CompressedStream::into_input)
                && skip_zeros(input)?
            {
                self.stream = Some(CompressedStream::new(self.codec, input, self.limits));
            }
        }
        Ok(0)
    }
}

/// Gives whether anything follows them.
fn skip_zeros(input: Input<'_>) -> io::Result<bool> {
    loop {
        let available = input.fill_buf()?;
        match available.iter().take_while(|&&byte| byte == 0).count() {
            0 => return Ok(!available.is_empty()),
            zeros => input.consume(zeros),
        }
    }
}

/// One gzip member, zstd frame, or xz or bzip2 stream. A window past the limit is `OutOfMemory`.
enum CompressedStream<'a> {
    Gzip(Box<GzDecoder<Input<'a>>>),
    Zstd(Box<ZstdFrame<'a>>),
    Xz(Box<XzReader<Input<'a>>>),
    Bzip2(BzDecoder<Input<'a>>),
}

impl<'a> CompressedStream<'a> {
    fn new(codec: Codec, input: Input<'a>, limits: Limits) -> Self {
        let window = limits.get(Limit::WindowSize);
        match codec {
            Codec::Gzip => Self::Gzip(Box::new(GzDecoder::new(input))),
            Codec::Zstd => {
                let mut decoder = FrameDecoder::new();
                decoder.set_content_checksum(ContentChecksum::EmitOnly);
                // It fails only for a size outside this range.
                let _ = decoder.set_max_window_size(window.clamp(1 << 10, MAX_DECODER_WINDOW_SIZE));
                Self::Zstd(Box::new(ZstdFrame { input, decoder, state: FrameState::Header }))
            }
            Codec::Xz => {
                let window = u32::try_from(window).unwrap_or(u32::MAX).min(u32::MAX - 15);
                let kib = lzma_rust2::lzma2_get_memory_usage(window);
                Self::Xz(Box::new(XzReader::new_mem_limit(input, false, kib)))
            }
            Codec::Bzip2 => Self::Bzip2(BzDecoder::new(input)),
        }
    }

    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self {
            Self::Gzip(stream) => stream.read(buffer),
            Self::Zstd(stream) => stream.read(buffer),
            Self::Xz(stream) => stream.read(buffer),
            Self::Bzip2(stream) => stream.read(buffer),
        }
    }

    fn into_input(self) -> Input<'a> {
        match self {
            Self::Gzip(stream) => stream.into_inner(),
            Self::Zstd(stream) => stream.input,
            Self::Xz(stream) => stream.into_inner(),
            Self::Bzip2(stream) => stream.into_inner(),
        }
    }
}

/// One frame. The crate's own reader would go on to the next, and take padding for damage.
struct ZstdFrame<'a> {
    input: Input<'a>,
    decoder: FrameDecoder,
    state: FrameState,
}

enum FrameState {
    Header,
    Blocks,
    CutOff,
}

impl ZstdFrame<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if let FrameState::Header = self.state {
            self.read_header()?;
            self.state = FrameState::Blocks;
        }
        while self.decoder.can_collect() == 0 && !self.decoder.is_finished() {
            self.decode_block()?;
        }
        match (self.decoder.read(buffer)?, &self.state) {
            (0, FrameState::CutOff) => Err(io::ErrorKind::UnexpectedEof.into()),
            (0, _) if !self.checksum_matches() => Err(io::Error::other("wrong zstd checksum")),
            (read, _) => Ok(read),
        }
    }

    fn read_header(&mut self) -> io::Result<()> {
        use FrameDecoderError::{ReadFrameHeaderError as Header, WindowSizeTooBig};
        match self.decoder.init(&mut self.input) {
            Ok(()) => Ok(()),
            Err(Header(ReadFrameHeaderError::SkipFrame { length, .. })) => {
                let skipped = io::copy(&mut self.input.take(length.into()), &mut io::sink())?;
                if skipped < length.into() {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
                Ok(())
            }
            Err(WindowSizeTooBig { .. }) => Err(io::ErrorKind::OutOfMemory.into()),
            Err(error) => Err(io::Error::other(error)),
        }
    }

    fn decode_block(&mut self) -> io::Result<()> {
        /// The header of an empty last block, and room for a checksum.
        const END_OF_FRAME: &[u8] = &[1, 0, 0, 0, 0, 0, 0];
        let one = || BlockDecodingStrategy::UptoBlocks(1);
        let Err(error) = self.decoder.decode_blocks(&mut self.input, one()) else { return Ok(()) };
        if !is_unexpected_eof(&error) {
            return Err(io::Error::other(error));
        }
        // The decoder holds back a window of output until the frame ends. Ending the frame releases
        // it, so that the error comes at the entry that was cut and not megabytes before.
        self.state = FrameState::CutOff;
        self.decoder.decode_blocks(END_OF_FRAME, one()).map(drop).map_err(io::Error::other)
    }

    fn checksum_matches(&self) -> bool {
        let stated = self.decoder.get_checksum_from_data();
        stated.is_none() || stated == self.decoder.get_calculated_checksum()
    }
}

fn is_unexpected_eof(error: &(dyn std::error::Error + 'static)) -> bool {
    std::iter::successors(Some(error), |error| error.source())
        .filter_map(|error| error.downcast_ref::<io::Error>())
        .any(|error| error.kind() == io::ErrorKind::UnexpectedEof)
}

/// A zip entry's LZMA data, which decodes to `len` bytes. See section 5.8.8 of PKWARE's APPNOTE.
pub(super) fn zip_lzma(input: Input<'_>, len: u64, limits: Limits) -> io::Result<impl Read> {
    let mut header = [0; 9];
    input.read_exact(&mut header)?;
    let [_, _, 5, 0, properties, dictionary @ ..] = header else {
        return Err(io::Error::other("the LZMA header is malformed"));
    };
    // No match can reach further back than the start of the entry.
    let window = u32::from_le_bytes(dictionary).min(len.try_into().unwrap_or(u32::MAX));
    limits.budget(Limit::WindowSize).spend(window.into())?;
    LzmaReader::new_with_props(input, len, properties, window, None)
}

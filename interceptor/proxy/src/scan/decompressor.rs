//! One interface to the decompression libraries, each with a bounded window.

use brotli_decompressor::{
    Allocator, BrotliDecoderErrorCode, BrotliDecompressStream, BrotliResult, BrotliState,
    StandardAlloc,
};
use flate2::{Decompress, FlushDecompress, Status};
use zstd_safe::zstd_sys::ZSTD_ErrorCode;
use zstd_safe::{DCtx, DParameter, InBuffer, OutBuffer};

use super::{Compression, DecodeError};

const GZIP_WINDOW_BITS: u8 = 15;
/// 8 MiB, the maximum for the `zstd` content coding (RFC 9659).
const ZSTD_WINDOW_BITS: u32 = 23;
const ZSTD_BLOCK_HEADER_BYTES: usize = 3;
/// The default window of brotli's encoder, and the decoder's slack. The decoder can fill its whole
/// window in one call, so this bounds a step's time as well as memory.
const MAX_BROTLI_ALLOCATION_BYTES: usize = (4 << 20) + 4096;

const CORRUPT: DecodeError = DecodeError("the compressed data is corrupt");

/// The state of one compressed stream: a gzip member, a zstd frame, or a whole body.
pub(super) enum Decompressor {
    Flate(Decompress),
    Brotli(Box<BrotliState<BoundedAllocator, StandardAlloc, StandardAlloc>>),
    Zstd(ZstdFrame),
}

impl Decompressor {
    /// Returns the decompressor for a stream of `compression` that starts with `first_byte`.
    pub fn new(compression: Compression, first_byte: u8) -> Self {
        match compression {
            Compression::Gzip => Self::Flate(Decompress::new_gzip(GZIP_WINDOW_BITS)),
            // Some peers omit the zlib wrapper that `deflate` requires.
            Compression::Deflate => Self::Flate(Decompress::new(first_byte & 0x8f == 0x08)),
            Compression::Brotli => Self::Brotli(Box::new(BrotliState::new_strict(
                BoundedAllocator,
                StandardAlloc::default(),
                StandardAlloc::default(),
            ))),
            Compression::Zstd => Self::Zstd(ZstdFrame::new()),
        }
    }

    /// Advances `input`, and writes to the capacity of `output`, which must be empty. Returns
    /// whether the stream has ended.
    pub fn decompress(
        &mut self,
        input: &mut &[u8],
        output: &mut Vec<u8>,
    ) -> Result<bool, DecodeError> {
        match self {
            Self::Flate(stream) => decompress_flate(stream, input, output),
            Self::Brotli(state) => decompress_brotli(state, input, output),
            Self::Zstd(frame) => frame.decompress(input, output),
        }
    }

    /// Returns how many of the last consumed bytes may hold text that has not been output yet.
    pub fn undecoded_bytes(&self) -> u64 {
        match self {
            Self::Flate(_) | Self::Brotli(_) => 0,
            Self::Zstd(frame) => frame.undecoded_bytes,
        }
    }
}

fn decompress_flate(
    stream: &mut Decompress,
    input: &mut &[u8],
    output: &mut Vec<u8>,
) -> Result<bool, DecodeError> {
    let previous_total_in = stream.total_in();
    let status = stream.decompress_vec(input, output, FlushDecompress::None);
    *input = &input[(stream.total_in() - previous_total_in) as usize..];
    match status {
        Ok(Status::StreamEnd) => Ok(true),
        Ok(Status::Ok) => Ok(false),
        Ok(Status::BufError) if input.is_empty() => Ok(false),
        _ => Err(CORRUPT),
    }
}

fn decompress_brotli(
    state: &mut BrotliState<BoundedAllocator, StandardAlloc, StandardAlloc>,
    input: &mut &[u8],
    output: &mut Vec<u8>,
) -> Result<bool, DecodeError> {
    output.resize(output.capacity(), 0);
    let (mut consumed_bytes, mut written_bytes) = (0, 0);
    let result = BrotliDecompressStream(
        &mut input.len(),
        &mut consumed_bytes,
        input,
        &mut output.len(),
        &mut written_bytes,
        output,
        &mut 0,
        state,
    );
    output.truncate(written_bytes);
    if matches!(result, BrotliResult::ResultFailure) {
        return Err(match state.error_code {
            BrotliDecoderErrorCode::BROTLI_DECODER_ERROR_ALLOC_RING_BUFFER_1
            | BrotliDecoderErrorCode::BROTLI_DECODER_ERROR_ALLOC_RING_BUFFER_2 => {
                DecodeError("the brotli window is over the limit of 4 MiB (lgwin 22)")
            }
            _ => CORRUPT,
        });
    }
    *input = &input[consumed_bytes..];
    Ok(matches!(result, BrotliResult::ResultSuccess))
}

/// Fails an allocation over the limit. The window grows with the output, so a short stream that
/// declares a large window is still decoded.
pub(super) struct BoundedAllocator;

impl Allocator<u8> for BoundedAllocator {
    type AllocatedMemory = <StandardAlloc as Allocator<u8>>::AllocatedMemory;

    fn alloc_cell(&mut self, length: usize) -> Self::AllocatedMemory {
        match length {
            ..=MAX_BROTLI_ALLOCATION_BYTES => StandardAlloc::default().alloc_cell(length),
            _ => Self::AllocatedMemory::default(),
        }
    }

    fn free_cell(&mut self, _: Self::AllocatedMemory) {}
}

/// zstd outputs nothing for a block until it has all of it, and a partial block can hold a secret
/// as plain literals. So this tracks where the last decoded block ends.
pub(super) struct ZstdFrame {
    context: DCtx<'static>,
    /// The library's hint: the rest of the current block, and the header of the next one.
    expected_bytes: usize,
    undecoded_bytes: u64,
}

impl ZstdFrame {
    fn new() -> Self {
        let mut context = DCtx::create();
        (context.set_parameter(DParameter::WindowLogMax(ZSTD_WINDOW_BITS)))
            .expect("the window is in the library's range");
        Self {
            context,
            expected_bytes: 1,
            undecoded_bytes: 0,
        }
    }

    fn decompress(&mut self, input: &mut &[u8], output: &mut Vec<u8>) -> Result<bool, DecodeError> {
        // No step reads into the content of the next block.
        let step = match self.expected_bytes {
            bytes @ ..=ZSTD_BLOCK_HEADER_BYTES => bytes,
            bytes => bytes - ZSTD_BLOCK_HEADER_BYTES,
        };
        let mut source = InBuffer::around(&input[..step.min(input.len())]);
        let result = (self.context).decompress_stream(&mut OutBuffer::around(output), &mut source);
        self.expected_bytes = result.map_err(|code| {
            if code.wrapping_neg()
                == ZSTD_ErrorCode::ZSTD_error_frameParameter_windowTooLarge as usize
            {
                return DecodeError("the zstd window is over the limit of 8 MiB");
            }
            CORRUPT
        })?;
        self.undecoded_bytes = match output.is_empty() {
            true => self.undecoded_bytes + source.pos() as u64,
            false => 0,
        };
        *input = &input[source.pos()..];
        Ok(self.expected_bytes == 0)
    }
}

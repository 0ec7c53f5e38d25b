//! Prost's codec with small buffers. tonic's own begin at 8 KiB for each direction of each call, and every node keeps
//! several calls open.

use std::marker::PhantomData;

use prost::Message;
use tonic::Status;
use tonic::codec::{BufferSettings, Codec, EncodeBuf, Encoder};
use tonic_prost::{ProstCodec, ProstDecoder};

/// Small enough for the allocator's fastest path. A buffer grows to fit its message.
const FIRST_BYTES: usize = 512;
/// Messages that are ready together are sent together, up to this. A stream keeps the largest buffer that it has needed.
const GATHERED_BYTES: usize = 2 * 1024;

fn settings() -> BufferSettings {
    BufferSettings::new(FIRST_BYTES, GATHERED_BYTES)
}

pub struct Frugal<Sent, Received>(PhantomData<(Sent, Received)>);

impl<Sent, Received> Default for Frugal<Sent, Received> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

impl<Sent: Message + 'static, Received: Message + Default + 'static> Codec for Frugal<Sent, Received> {
    type Encode = Sent;
    type Decode = Received;
    type Encoder = Self;
    type Decoder = ProstDecoder<Received>;

    fn encoder(&mut self) -> Self {
        Self::default()
    }

    fn decoder(&mut self) -> Self::Decoder {
        ProstCodec::<Sent, Received>::raw_decoder(settings())
    }
}

impl<Sent: Message, Received> Encoder for Frugal<Sent, Received> {
    type Item = Sent;
    type Error = Status;

    fn encode(&mut self, message: Sent, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        buffer.reserve(message.encoded_len());
        message.encode(buffer).map_err(|error| Status::internal(error.to_string()))
    }

    fn buffer_settings(&self) -> BufferSettings {
        settings()
    }
}

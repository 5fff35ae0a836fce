//! Encodes a reply as a list of buffers, in which a large value is not copied.
//!
//! Protobuf's fields may come in any order. So a message is encoded without its large value, which then follows
//! as a field of its own.

use bytes::Bytes;
use prost::{
    Message,
    encoding::{WireType, encode_key, encode_varint, encoded_len_varint, key_len},
};
use smallvec::SmallVec;

use super::PREFIX_BYTES;
use crate::runtime::attach_permit;

/// Room for the keys and lengths of a nested message and of its shared value.
const FIELD_HEADER_BYTES: usize = 12;

/// The buffers of one message, with its prefix, in the order in which they are sent.
pub type EncodedMessage = SmallVec<Bytes, 2>;

pub struct MessageEncoder {
    copied: Vec<u8>,
    /// Each value, with the offset in `copied` at which it belongs.
    shared_values: Vec<(usize, Bytes)>,
}

impl MessageEncoder {
    /// `copied_bytes` is the expected size of the message without its shared values.
    pub fn with_capacity(copied_bytes: usize) -> Self {
        let mut copied = Vec::with_capacity(PREFIX_BYTES + copied_bytes + FIELD_HEADER_BYTES);
        copied.extend([0; PREFIX_BYTES]);
        Self {
            copied,
            shared_values: Vec::new(),
        }
    }

    /// Copies the fields of `message`.
    pub fn push_fields(&mut self, message: &impl Message) {
        message.encode_raw(&mut self.copied);
    }

    /// Adds `value` as the field `number`, without copying it. An empty value is left out, as in proto3.
    pub fn push_shared_value(&mut self, number: u32, value: Bytes) {
        if !value.is_empty() {
            self.push_field_header(number, value.len());
            self.shared_values.push((self.copied.len(), value));
        }
    }

    /// Adds the field `number`: `message`, with `value` as its field `value_number`.
    pub fn push_nested_message(
        &mut self,
        number: u32,
        message: &impl Message,
        (value_number, value): (u32, Bytes),
    ) {
        let value_field_bytes = match value.len() {
            0 => 0,
            length => key_len(value_number) + encoded_len_varint(length as u64) + length,
        };
        self.push_field_header(number, message.encoded_len() + value_field_bytes);
        self.push_fields(message);
        self.push_shared_value(value_number, value);
    }

    /// The result holds `permit` until the copied bytes have been sent.
    pub fn finish_message(mut self, permit: impl Send + 'static) -> EncodedMessage {
        let shared_bytes: usize = self.shared_values.iter().map(|(_, it)| it.len()).sum();
        let length = self.copied.len() - PREFIX_BYTES + shared_bytes;
        self.copied[1..PREFIX_BYTES].copy_from_slice(&(length as u32).to_be_bytes());

        let mut copied = attach_permit(self.copied, permit);
        let (mut buffers, mut start) = (EncodedMessage::new(), 0);
        for (offset, value) in self.shared_values {
            buffers.push(copied.slice(..offset - start));
            // Holds `copied`, and so the permit, for the RPC's own state while its client reads the value.
            buffers.push(attach_permit(value, copied.clone()));
            (copied, start) = (copied.slice(offset - start..), offset);
        }
        buffers.extend((!copied.is_empty()).then_some(copied));
        buffers
    }

    fn push_field_header(&mut self, number: u32, length: usize) {
        encode_key(number, WireType::LengthDelimited, &mut self.copied);
        encode_varint(length as u64, &mut self.copied);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proto::{GetManyResponse, GetResponse};

    #[test]
    fn bounded_memory_shared_values_are_not_copied_and_decode_as_their_fields() {
        let values = ["first", "", "last"].map(Bytes::from);
        let result = GetResponse {
            found: true,
            version: 7,
            ..GetResponse::default()
        };
        let mut encoder = MessageEncoder::with_capacity(0);
        for value in &values {
            encoder.push_nested_message(1, &result, (2, value.clone()));
        }
        let buffers = encoder.finish_message(());
        assert_eq!(buffers[1].as_ptr(), values[0].as_ptr());

        let encoded = buffers.concat();
        let (prefix, message) = encoded.split_at(PREFIX_BYTES);
        assert_eq!(prefix, [0, 0, 0, 0, message.len() as u8]);
        let expected = values.map(|value| GetResponse {
            value,
            ..result.clone()
        });
        assert_eq!(GetManyResponse::decode(message).unwrap().results, expected);
    }
}

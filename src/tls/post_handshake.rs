//! Reads the handshake messages that a TLS 1.3 server sends after the handshake.

use rustls::InvalidMessage;

pub const KEY_UPDATE: u8 = 24;
const NEW_SESSION_TICKET: u8 = 4;
/// rustls's own limit.
const MAX_MESSAGE: usize = 0xffff;

#[derive(Debug, PartialEq, Eq)]
pub enum Message {
    Ticket(Vec<u8>),
    KeyUpdate { reply_requested: bool },
}

#[derive(Default)]
pub struct Reader {
    /// The start of a message that continues in the next record.
    partial: Vec<u8>,
}

impl Reader {
    /// The messages that end in this record.
    pub fn read(&mut self, record: &[u8]) -> Result<Vec<Message>, InvalidMessage> {
        let input = [&self.partial, record].concat();
        let (mut rest, mut messages) = (input.as_slice(), Vec::new());
        while let &[kind, a, b, c, ref after_header @ ..] = rest {
            let length = u32::from_be_bytes([0, a, b, c]) as usize;
            if length > MAX_MESSAGE {
                return Err(InvalidMessage::HandshakePayloadTooLarge);
            }
            let Some((body, after_message)) = after_header.split_at_checked(length) else { break };
            rest = after_message;
            messages.push(match (kind, body) {
                (NEW_SESSION_TICKET, _) => Message::Ticket(body.to_vec()),
                // Whatever followed it in this record would be under the old key.
                (KEY_UPDATE, &[requested @ 0..=1]) if rest.is_empty() => {
                    Message::KeyUpdate { reply_requested: requested == 1 }
                }
                _ => return Err(InvalidMessage::UnexpectedMessage("after the handshake")),
            });
        }
        self.partial = rest.to_vec();
        Ok(messages)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_may_hold_several_messages_and_a_message_may_span_records() {
        let bytes = [4, 0, 0, 2, 7, 7, 4, 0, 0, 1, 8, 24, 0, 0, 1, 1];
        for size in 1..=bytes.len() {
            let mut reader = Reader::default();
            let messages: Vec<_> = bytes.chunks(size).flat_map(|record| reader.read(record).unwrap()).collect();
            assert_eq!(
                messages,
                [Message::Ticket(vec![7, 7]), Message::Ticket(vec![8]), Message::KeyUpdate { reply_requested: true }]
            );
        }
        Reader::default().read(&[24, 0, 0, 1, 0, 4]).unwrap_err();
    }
}

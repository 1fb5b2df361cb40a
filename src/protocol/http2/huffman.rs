//! Decodes HPACK's Huffman code (RFC 7541, appendix B) from 300 bytes of tables. A call usually
//! finds the CPU's caches cold, and the published decoders walk through tens of kilobytes.
//!
//! The code is canonical: sorted by length and then by symbol, the codes count upwards.

use httlib_huffman::encoder::table::ENCODE_TABLE;

const SHORTEST: usize = 5;
const LONGEST: usize = 30;

static CODE: Code = Code::new();

/// Appends what `input` stands for. `None` if it holds the end-of-string symbol or wrong padding.
pub fn decode(input: &[u8], output: &mut Vec<u8>) -> Option<()> {
    let mut input = input.iter();
    // The next `held` bits, from the top down.
    let (mut bits, mut held) = (0_u64, 0);
    loop {
        while held < LONGEST
            && let Some(&byte) = input.next()
        {
            held += 8;
            bits |= u64::from(byte) << (64 - held);
        }
        if held < 8 && bits.leading_ones() as usize == held {
            return Some(());
        }
        let (symbol, length) = CODE.leading_symbol(bits)?;
        output.push(symbol);
        held = held.checked_sub(length)?;
        bits <<= length;
    }
}

struct Code {
    /// How many codes there are of each length.
    counts: [u8; LONGEST + 1],
    /// In the order of their codes.
    symbols: [u8; 256],
}

impl Code {
    const fn new() -> Self {
        let mut code = Self { counts: [0; LONGEST + 1], symbols: [0; 256] };
        let mut symbol = 0;
        while symbol < 256 {
            let (mut other, mut rank) = (0, 0);
            while other < 256 {
                // A longer code is also a larger number.
                rank += (ENCODE_TABLE[other].1 < ENCODE_TABLE[symbol].1) as usize;
                other += 1;
            }
            code.symbols[rank] = symbol as u8;
            code.counts[ENCODE_TABLE[symbol].0 as usize] += 1;
            symbol += 1;
        }
        code
    }

    /// The symbol that `bits` start with, and its length.
    fn leading_symbol(&self, bits: u64) -> Option<(u8, usize)> {
        let (mut first_code, mut first_rank) = (0, 0);
        for length in SHORTEST..=LONGEST {
            let (offset, count) = ((bits >> (64 - length)) as usize - first_code, usize::from(self.counts[length]));
            if offset < count {
                return Some((self.symbols[first_rank + offset], length));
            }
            first_code = (first_code + count) << 1;
            first_rank += count;
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::protocol::tests::seeded;

    fn decoded(input: &[u8]) -> Option<Vec<u8>> {
        let mut output = Vec::new();
        decode(input, &mut output).map(|()| output)
    }

    fn encoded(text: &[u8]) -> Vec<u8> {
        let mut output = Vec::new();
        httlib_huffman::encode(text, &mut output).unwrap();
        output
    }

    #[test]
    fn every_pair_of_bytes_comes_back() {
        for pair in (0..=u16::MAX).map(u16::to_be_bytes) {
            assert_eq!(decoded(&encoded(&pair)).unwrap(), pair);
        }
    }

    #[test]
    fn padding_is_up_to_seven_ones() {
        assert_eq!(decoded(&[]).unwrap(), b"");
        assert_eq!(decoded(&[0b0001_1111]).unwrap(), b"a");
        assert_eq!(decoded(&[0b0001_1110]), None);
        assert_eq!(decoded(&[0b1111_1000, 0xff]), None, "`&`, then eight ones");
        assert_eq!(decoded(&[0xff, 0xff, 0xff, 0xfc, 0x1f]), None, "end-of-string, then more");
    }

    proptest! {
        #![proptest_config(seeded(4096))]

        #[test]
        fn only_the_encoding_of_a_text_decodes_to_it(bytes in vec(any::<u8>(), 0..40)) {
            prop_assert_eq!(&decoded(&encoded(&bytes)).unwrap(), &bytes);
            if let Some(text) = decoded(&bytes) {
                prop_assert_eq!(encoded(&text), bytes);
            }
        }
    }
}
